"""HTTP: translation only."""
