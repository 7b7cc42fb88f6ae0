"""How `llama-server` is started."""

from pathlib import Path
from typing import Any

from submeter.runtime.recipe import HOST, Recipe, flags

_CONTEXT_TOKENS = {"chat": 8192, "embedding": 2048}
"""Each slot's cache is allocated at the start, so a model's whole context is too much for a default."""
_SAMPLING_DEFAULTS = {
    "temp": 1,
    "top-k": 0,
    "top-p": 1,
    "min-p": 0,
    "repeat-penalty": 1,
    "xtc-probability": 0,
    "mirostat": 0,
}
"""OpenAI's. Without its flag, each would come from the GGUF file's metadata or from llama.cpp's own default."""


class LlamaCpp(Recipe):
    report_path = "/props"

    @property
    def served_name(self) -> str:
        return self.model.name

    def command(self) -> list[str]:
        model = self.model
        context = model.context_tokens or _CONTEXT_TOKENS[model.kind]
        options: dict[str, object] = {
            "host": HOST,
            "port": self.port,
            **_weights(model.source),
            "alias": model.name,
            "threads": len(self.share.cores),
            "parallel": self.slots,
            "ctx-size": self.slots * context,
            "no-context-shift": True,
            "no-webui": True,
            "no-slots": True,
            **_SAMPLING_DEFAULTS,
        }
        if not (self.dedicated and model.prefix_reuse):  # It has no salt, so any caller could reuse any prefix.
            options |= {"no-cache-prompt": True, "cache-ram": 0}
        if model.kind == "embedding":  # An encoder takes each text in one step.
            options |= {"embeddings": True, "batch-size": context, "ubatch-size": context}
        return [*(self.filled(model.command) or ["llama-server"]), *flags(options), *self.filled(model.arguments)]

    def environment(self, secret: str) -> dict[str, str]:
        return {"LLAMA_API_KEY": secret}

    def capacity(self, report: Any) -> tuple[int, int | None]:
        return report["total_slots"], report["default_generation_settings"]["n_ctx"]


def _weights(source: str) -> dict[str, object]:
    """A file, `owner/repo[:quantization]`, or `owner/repo/file.gguf`."""
    parts = source.split("/", 2)
    if Path(source).is_absolute() or len(parts) == 1:
        return {"model": source}
    # With a projector, it would fetch whatever URL a tenant gives as an image.
    return {"hf-repo": "/".join(parts[:2]), "hf-file": parts[2] if parts[2:] else None, "no-mmproj": True}
