"""Trains adapters, in a process of its own. `core/tuning.py` describes how the server talks to it."""
