"""A long mixed load under faults. `make soak` runs it."""
