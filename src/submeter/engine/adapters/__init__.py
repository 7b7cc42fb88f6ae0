"""LoRA and T-Few adapters: their files, and the cache of those that a worker has loaded."""
