"""How `vllm serve` is started. `gateway/loras.py` loads its adapters."""

import json
from pathlib import Path
from typing import Any

from submeter.core.engines import MAX_LOADED_LORAS
from submeter.core.errors import InvalidRequest
from submeter.core.worker import ADAPTER_CONFIG
from submeter.runtime.gpus.estimates import VLLM_SLOTS, parse_vllm_utilization
from submeter.runtime.recipe import HOST, Recipe, flags

MAX_RANK = 64
_PEFT_DEFAULT_RANK_AND_ALPHA = 8
_LORAS = {"enable-lora": True, "max-lora-rank": MAX_RANK, "max-loras": 8, "max-cpu-loras": MAX_LOADED_LORAS}


class Vllm(Recipe):
    usual_slots = VLLM_SLOTS
    report_path = "/v1/models"

    @property
    def served_name(self) -> str:
        return self.model.name

    def command(self) -> list[str]:
        model, chats = self.model, self.model.kind == "chat"
        options: dict[str, object] = {
            "host": HOST,
            "port": self.port,
            "served-model-name": model.name,
            "revision": model.revision,
            "tokenizer-revision": model.revision,
            "max-model-len": model.context_tokens,
            "max-num-seqs": self.slots,
            "tensor-parallel-size": len(self.share.gpus) or 1,
            "gpu-memory-utilization": None if parse_vllm_utilization(model) else self.gpu_memory_fraction,
            # Ignores the sampling defaults in generation_config.json. Its end-of-sequence ids still apply.
            "generation-config": "vllm",
            "runner": None if chats else "pooling",
            "scheduling-policy": "priority",
            "no-enable-prefix-caching": not (chats and model.prefix_reuse),  # Embedding calls carry no salt.
            "enable-prompt-tokens-details": True,
            "allowed-media-domains": "none.invalid",  # Or a tenant's `image_url` could reach this machine's network.
            "disable-uvicorn-access-log": True,
            **(_LORAS if model.served_methods else {}),
        }
        program = self.filled(model.command) or ["vllm"]
        return [*program, "serve", model.source, *flags(options), *self.filled(model.arguments)]

    def environment(self, secret: str) -> dict[str, str]:
        return {
            "VLLM_API_KEY": secret,
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": HOST,
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": str(int(bool(self.model.served_methods))),
        }

    def capacity(self, report: Any) -> tuple[int, int | None]:
        return self.slots, report["data"][0]["max_model_len"]


def check_adapter(folder: Path) -> None:
    """Of a LoRA that the built-in engine would take."""
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    for pattern_key, key in (("rank_pattern", "r"), ("alpha_pattern", "lora_alpha")):
        pattern, expected = config.get(pattern_key), config.get(key, _PEFT_DEFAULT_RANK_AND_ALPHA)
        if isinstance(pattern, dict) and any(value != expected for value in pattern.values()):
            raise InvalidRequest(
                f"This base model runs on vLLM, which ignores `{pattern_key}` and would apply `{key}: {expected}` to "
                f"every module. Train it without `{pattern_key}`.",
                param="config",
            )
    if config.get("r") not in range(1, MAX_RANK + 1):
        raise InvalidRequest(
            f"This base model runs on vLLM, where a LoRA's rank is at most {MAX_RANK}. Train it with a lower `r`.",
            param="config",
        )
