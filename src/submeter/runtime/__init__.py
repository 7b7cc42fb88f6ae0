"""Where replicas run, and how each engine is launched."""
