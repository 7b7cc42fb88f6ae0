"""The engines, the settings that each takes, and the command lines of those that Submeter starts."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

Engine = Literal["builtin", "vllm", "llama.cpp", "command", "remote"]
MANAGED: tuple[Engine, ...] = ("vllm", "llama.cpp", "command")
SETTINGS: dict[str, tuple[Engine, ...]] = {
    **dict.fromkeys(("precision", "device", "kv_cache_tokens"), ("builtin",)),
    **dict.fromkeys(("command", "slots", "gpus", "start_timeout_s"), MANAGED),
    "gpu_memory_gb": ("builtin", *MANAGED),
    "prefix_reuse": ("builtin", "vllm", "llama.cpp"),
    "arguments": ("vllm", "llama.cpp"),
    "api_key_env": ("remote", "command"),
    "url": ("remote",),
}
"""The fields of a model that only some engines take."""

MAX_LOADED_LORAS = 32
"""On one vLLM replica."""
PLACEHOLDERS = ("host", "port", "source", "name", "threads", "gpus", "slots", "context_tokens", "gpu_memory_fraction")
_PLACEHOLDER = re.compile(r"\{([a-z_]+)\}")
_OURS = {"--host", "--port", "--uds", "--api-key", "--api-key-file", "--served-model-name", "--max-num-seqs"}


def _listed(words: object) -> object:
    if isinstance(words, str):
        raise ValueError("no shell reads it, so write a list, such as [my-server, --port, '{port}']")
    if isinstance(words, list) and any(isinstance(word, dict | bool) for word in words):
        raise ValueError("each item is text, so put quotes around one such as '{port}' or 'true'")
    return words


_Word = Annotated[str, Field(pattern=r"^[^\x00]*$", max_length=100_000, coerce_numbers_to_str=True)]
Words = Annotated[tuple[_Word, ...], Field(max_length=500), BeforeValidator(_listed)]


def check_words(engine: Engine, command: Sequence[str], arguments: Sequence[str], *, sized: bool) -> None:
    used = {name for word in (*command, *arguments) for name in _PLACEHOLDER.findall(word)}
    if unknown := used - set(PLACEHOLDERS):
        raise ValueError(f"`{{{min(unknown)}}}` is not a placeholder; use {', '.join(PLACEHOLDERS)}")
    if engine == "command" and "port" not in used:
        raise ValueError("`engine: command` needs a `command` that holds `{port}`")
    if "context_tokens" in used and not sized:
        raise ValueError("`{context_tokens}` needs the model's `context_tokens`")
    if taken := _OURS & {word.partition("=")[0].replace("_", "-") for word in arguments}:
        instead = " and set `slots`" * (min(taken) == "--max-num-seqs")
        raise ValueError(f"Submeter sets `{min(taken)}`, so take it out of `arguments`{instead}")


def fill(words: Sequence[str], values: Mapping[str, object]) -> list[str]:
    """Other braces stay, since arguments may be JSON."""
    return [_PLACEHOLDER.sub(lambda found: str(values[found[1]]), word) for word in words]
