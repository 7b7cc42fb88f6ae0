"""Serve language models to many teams from your own machines."""
