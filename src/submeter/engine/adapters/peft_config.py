"""Reads `adapter_config.json`, and refuses any setting that is not on an allow-list."""

import json
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import regex

from submeter.core.errors import InvalidRequest
from submeter.core.nesting import check_nesting
from submeter.core.worker import ADAPTER_CONFIG

PeftConfig = dict[str, Any]

RESAVE_ADVICE = "Send the two files that PEFT's `save_pretrained` writes."
PROJECTIONS_ONLY_ADVICE = "Train only the attention and MLP projections, or merge the adapter into its base model."
# Settings that are applied here, that the tensors imply, or that matter only in training.
_ALLOWED_KEYS = re.compile(
    r"""(?x) auto_mapping | base_model_name_or_path | (exclude|feedforward|target)_modules | inference_mode
    | init_(ia3|lora)_weights | layers_(pattern|to_transform) | lora_(alpha|dropout) | megatron_core | eva_config
    | peft_(type|version) | qalora_group_size | r | (alpha|rank)_pattern | revision | task_type | use_rslora"""
)
_ALLOWED_INITIALIZATIONS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
"""The values of `init_lora_weights` that leave the base model's weights unchanged."""
_MAX_PATTERNS = 4096
_MAX_PATTERN_CHARACTERS = 500
_PATTERN_TIMEOUT_S = 5


class InvalidAdapter(InvalidRequest):
    def __init__(self, cause: str, advice: str = "Check that it was made for this base model.") -> None:
        super().__init__(f"This adapter cannot be served: {cause}. {advice}", code="invalid_adapter")


def read_peft_config(directory: Path) -> PeftConfig:
    try:
        check_nesting(data := (directory / ADAPTER_CONFIG).read_bytes())
        config = json.loads(data)
    except (OSError, ValueError, RecursionError):
        raise InvalidAdapter(f"its {ADAPTER_CONFIG} is missing or is not JSON", RESAVE_ADVICE) from None
    except InvalidRequest:
        cause = f"its {ADAPTER_CONFIG} is nested too deeply or has too many parts"
        raise InvalidAdapter(cause, RESAVE_ADVICE) from None
    if not isinstance(config, dict) or config.get("peft_type") not in ("LORA", "IA3"):
        raise InvalidAdapter("its `peft_type` is neither LORA nor IA3", "Train it with one of those.")
    for key, value in config.items():
        _validate_setting(key, value)
    return config


def resolve_lora_alphas(config: PeftConfig, modules: Iterable[str]) -> dict[str, float]:
    """Returns each module's alpha. As in PEFT, the first key of `alpha_pattern` that matches its name applies.

    The keys are regular expressions from a tenant, so their matching time is bounded.
    """
    alphas = dict.fromkeys(modules, float(config.get("lora_alpha", 8)))
    unmatched, deadline = set(alphas), time.monotonic() + _PATTERN_TIMEOUT_S
    for key, alpha in (config.get("alpha_pattern") or {}).items():
        if time.monotonic() >= deadline:
            cause = f"its `alpha_pattern` is too slow to match (the timeout is {_PATTERN_TIMEOUT_S} seconds)"
            raise InvalidAdapter(cause, "Use fewer keys, and module names as keys.")
        try:
            pattern = regex.compile(rf"(.*\.)?({key})$")
            for module in list(unmatched):
                # A plain module name cannot backtrack, and EVA writes one for each module.
                timeout = None if _is_plain_name(key) else max(deadline - time.monotonic(), 1e-6)
                if pattern.match(module, timeout=timeout, concurrent=timeout is not None):
                    alphas[module] = alpha
                    unmatched.remove(module)
        except (regex.error, RecursionError, TimeoutError):
            cause = f"the `alpha_pattern` key `{key[:100]}` is not a valid regular expression, or is too slow to match"
            raise InvalidAdapter(cause, "Use module names as keys.") from None
    return alphas


def _validate_setting(key: str, value: Any) -> None:
    setting = f"`{key[:100]}: {str(value)[:100]}`"
    if key == "init_lora_weights" and value and str(value).lower() not in _ALLOWED_INITIALIZATIONS:
        raise InvalidAdapter(
            f"{setting} is not an initialization that is known to leave the base model's weights unchanged",
            "Convert it to a plain LoRA, by passing `path_initial_model_for_weight_conversion` to `save_pretrained`.",
        )
    if key == "modules_to_save" and value:
        cause = f"{setting} replaces whole modules of the base model, which all of a replica's adapters share"
        raise InvalidAdapter(cause, PROJECTIONS_ONLY_ADVICE)
    if key == "lora_alpha" and not _is_valid_alpha(value):
        raise InvalidAdapter(f"{setting} is not a number below 1,000,000", RESAVE_ADVICE)
    if key == "alpha_pattern" and value and not _is_valid_alpha_pattern(value):
        raise InvalidAdapter(
            f"{setting} must map at most {_MAX_PATTERNS:,} keys to numbers below 1,000,000",
            f"A key has at most {_MAX_PATTERN_CHARACTERS} characters, and no `{{n}}` repetition.",
        )
    if not _ALLOWED_KEYS.fullmatch(key) and value and value != "none":
        raise InvalidAdapter(f"{setting} is not implemented", "Train it without that setting.")


def _is_valid_alpha(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e6


def _is_valid_alpha_pattern(pattern: object) -> bool:
    """Nested counted repetitions take exponential memory to compile."""
    return (
        isinstance(pattern, dict)
        and len(pattern) <= _MAX_PATTERNS
        and all(len(key) <= _MAX_PATTERN_CHARACTERS and "{" not in key for key in pattern)
        and all(map(_is_valid_alpha, pattern.values()))
    )


def _is_plain_name(key: str) -> bool:
    return key.replace(".", "_").isidentifier()
