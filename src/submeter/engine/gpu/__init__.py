"""The GPU runner, and the plain torch operations that are its reference and fallback."""
