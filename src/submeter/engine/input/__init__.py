"""Converts a request to token ids, sampling parameters and grammars."""
