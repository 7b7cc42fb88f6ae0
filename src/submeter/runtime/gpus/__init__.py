"""Which GPUs a replica runs on, and how much of their memory it gets. Memory is in GiB throughout."""
