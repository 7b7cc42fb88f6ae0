"""The keyword filter."""
