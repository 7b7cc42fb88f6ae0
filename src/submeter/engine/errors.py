"""The engine's own error types."""

from submeter.core.errors import InvalidRequest


class UnsupportedModel(InvalidRequest):
    def __init__(self, feature: str) -> None:
        super().__init__(
            f"The built-in engine does not implement {feature}. "
            "To serve it, add the line `engine: vllm` to the model, or give a GGUF of it with `engine: llama.cpp`.",
            code="unsupported_model",
        )


class GenerationError(Exception):
    """Fails one request, with a message for its client."""
