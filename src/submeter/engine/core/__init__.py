"""Scheduling and the step loop. This package uses no tensors and no HTTP types."""
