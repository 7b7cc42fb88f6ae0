"""Batches: checked when they are created, and run at low priority."""
