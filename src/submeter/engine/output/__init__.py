"""Converts sampled tokens to text, reasoning and tool calls. None of it runs on the model thread."""
