"""How much GPU memory a replica or a trainer of a model needs."""

import glob
import math
import re
import sys
from pathlib import Path
from typing import NamedTuple

from submeter.core.records import Facts, Model
from submeter.core.resources import Need
from submeter.core.worker import ADAPTER_MEMORY_FRACTION, CACHE_TOKENS_PER_REQUEST, CUDA_CONTEXT_GB, MAX_GPU_SEQUENCES
from submeter.runtime.gpus.resources import (
    UNLIMITED_GB,
    VLLM_DEFAULT_UTILIZATION,
    VLLM_UNKNOWN_MINIMUM_GB,
    GpuLease,
    GpuRequest,
)

VLLM_SLOTS = 64
_GIB = 2**30
_REFERENCE_PARAMETERS, _REFERENCE_WORKING_GB, _REFERENCE_KV_VALUES = 8e9, 2, 65_536
"""Those of Llama 3.1 8B. The last two grow with the square root of the first."""
_MINIMUM_TOKENS, _SUFFICIENT_TOKENS = 4096, 32_768
_GGUF_MARGIN_FACTOR, _GGUF_MARGIN_GB = 1.25, 2
"""For llama.cpp's cache, working memory and CUDA context."""
_GGUF_SHARD_INDEX = re.compile(r"-\d{5}(?=-of-\d{5}\.gguf$)")
_VLLM_MAX_FRACTION = VLLM_DEFAULT_UTILIZATION + 0.02
"""vLLM's default utilization, and its CUDA context."""
_UTILIZATION_FLAG = re.compile(r"--(?:gpu|device)[-_]memory[-_]util\w*[= ](\d*\.?\d+)")
_MAX_MODEL_LEN_FLAG = re.compile(r"--max[-_]model[-_]len[= ](\d+(?:\.\d+)?)([kKmM]?)(?!\S)")
_LENGTH_MULTIPLIERS = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


class _Estimate(NamedTuple):
    minimum_gb: float
    sufficient_gb: float
    preferred_gb: float
    max_fraction: float | None = None


def build_gpu_request(model: Model, need: Need | None, lease: GpuLease) -> GpuRequest | None:
    """None if it uses no GPU. A dedicated replica has a `need`."""
    uses_torch = lease.for_training or not model.managed
    device_type, _, device_index = model.device.partition(":")
    uses_gpu = device_type in ("auto", "cuda")
    gpu_count = need.gpus if need else int(uses_gpu) if uses_torch else model.gpus
    if not gpu_count:
        return None
    if not uses_gpu:
        estimate = _Estimate(0, 0, 0)
    elif lease.for_training:
        estimate = _estimate_training(model)
    else:
        estimate = _estimate_serving(model, gpu_count, dedicated=bool(need))
    return GpuRequest(
        model_name=model.name,
        **estimate._asdict(),
        gpu_count=gpu_count,
        device_index=int(device_index) if device_index and not need else None,
        needs_torch=uses_torch and not need,
        prefers_idle_gpu=model.kind == "chat" or model.managed,
        dedicated=bool(need),
        exclusive=bool(need) and lease.exclusive,
    )


def parse_vllm_utilization(model: Model) -> float | None:
    """The operator's own `--gpu-memory-utilization`. As in vLLM, the last one counts."""
    values = _UTILIZATION_FLAG.findall(" ".join((*(model.command or ()), *(model.arguments or ()))))
    return min(float(values[-1]), 1) if values else None


def _parse_vllm_context_tokens(model: Model) -> int | None:
    """The last `--max-model-len` in `arguments`, which overrides `context_tokens`. None if it is absent or `auto`."""
    matches = _MAX_MODEL_LEN_FLAG.findall(" ".join(model.arguments or ()))
    if not matches:
        return None
    number, suffix = matches[-1]
    return int(min(float(number) * _LENGTH_MULTIPLIERS[suffix], sys.maxsize))


def _estimate_serving(model: Model, gpu_count: int, *, dedicated: bool) -> _Estimate:
    if model.engine == "vllm" and (utilization := parse_vllm_utilization(model)):
        return _Estimate(UNLIMITED_GB, UNLIMITED_GB, UNLIMITED_GB, utilization)
    if model.gpu_memory_gb and not dedicated:
        return _Estimate(*[model.gpu_memory_gb] * 3)
    if model.engine == "vllm":
        estimate = _estimate_vllm(model, gpu_count)
    elif model.engine == "llama.cpp" and (weights_gb := _read_gguf_size_gb(model.source)):
        estimate = _Estimate(0, _GGUF_MARGIN_FACTOR * weights_gb / gpu_count + _GGUF_MARGIN_GB, UNLIMITED_GB)
    elif model.managed:  # Its size is unknown, and it cannot be held to a budget.
        estimate = _Estimate(0, 2, UNLIMITED_GB)
    elif not (model.facts and model.facts.parameters):
        estimate = _Estimate(2, 4, UNLIMITED_GB)
    elif model.kind == "embedding":
        overhead_gb, weights_gb = _estimate_overhead_gb(model.facts), 4 * model.facts.parameters / _GIB
        minimum_weights_gb = weights_gb if model.precision == "exact" else weights_gb / 2
        estimate = _Estimate(overhead_gb + minimum_weights_gb, *[overhead_gb + weights_gb] * 2)
    else:
        estimate = _estimate_builtin_chat(model, model.facts)
    return estimate._replace(minimum_gb=min(estimate.minimum_gb, model.gpu_memory_gb or UNLIMITED_GB))


def _read_gguf_size_gb(source: str) -> float:
    """The size of all shards of a local file. 0 if `source` is on the hub, or cannot be read on this machine."""
    path = Path(source)
    shard_pattern = _GGUF_SHARD_INDEX.sub("-?????", glob.escape(path.name))
    try:
        return sum(shard.stat().st_size for shard in path.parent.glob(shard_pattern)) / _GIB if path.is_file() else 0
    except OSError:
        return 0


def _estimate_builtin_chat(model: Model, facts: Facts) -> _Estimate:
    """`auto` starts in int8 if it passes the load-time check, and is sure to start only with room for bfloat16."""
    value_bytes, fallback_bytes = {"auto": (1, 2), "bfloat16": (2, 2), "exact": (4, 4)}[model.precision]
    context_tokens = model.context_tokens or facts.context_tokens
    minimum_tokens = model.kv_cache_tokens or min(context_tokens, _MINIMUM_TOKENS)
    sufficient_tokens = model.kv_cache_tokens or min(MAX_GPU_SEQUENCES * context_tokens, _SUFFICIENT_TOKENS)
    batch_tokens = MAX_GPU_SEQUENCES * min(context_tokens, CACHE_TOKENS_PER_REQUEST)
    preferred_tokens = model.kv_cache_tokens or max(batch_tokens, context_tokens)
    # Facts from an earlier release lack the cache's size. Without grouped queries it is four times the estimate.
    margin = 1 if facts.kv_values_per_token else 4
    return _Estimate(
        _estimate_decoder_gb(facts, value_bytes, minimum_tokens),
        _estimate_decoder_gb(facts, fallback_bytes, margin * sufficient_tokens),
        _estimate_decoder_gb(facts, value_bytes, margin * preferred_tokens),
    )


def _estimate_vllm(model: Model, gpu_count: int) -> _Estimate:
    """vLLM does not start without cache for one whole context. A model of unknown size gets vLLM's own default."""
    if not (model.facts and model.facts.kv_values_per_token):
        return _Estimate(VLLM_UNKNOWN_MINIMUM_GB, UNLIMITED_GB, UNLIMITED_GB, _VLLM_MAX_FRACTION)
    context_tokens = _parse_vllm_context_tokens(model) or model.context_tokens or model.facts.context_tokens
    batch_tokens = (model.slots or VLLM_SLOTS) * min(context_tokens, CACHE_TOKENS_PER_REQUEST)
    minimum_gb = _estimate_decoder_gb(model.facts, 2, context_tokens, gpu_count)
    sufficient_gb = minimum_gb + _estimate_overhead_gb(model.facts)
    preferred_gb = _estimate_decoder_gb(model.facts, 2, context_tokens + batch_tokens, gpu_count)
    return _Estimate(minimum_gb, sufficient_gb, preferred_gb, _VLLM_MAX_FRACTION)


def _estimate_training(model: Model) -> _Estimate:
    """With less memory the trainer recomputes more activations."""
    if not (model.facts and model.facts.parameters):
        return _Estimate(2, 4, UNLIMITED_GB)
    weights_gb = model.facts.parameters * (4 if model.precision == "exact" else 2) / _GIB
    overhead_gb = _estimate_overhead_gb(model.facts)
    sufficient_gb = max(weights_gb + 2 * overhead_gb, model.gpu_memory_gb or 0)
    return _Estimate(weights_gb + overhead_gb, sufficient_gb, weights_gb + 6 * overhead_gb)


def _estimate_decoder_gb(facts: Facts, value_bytes: int, token_count: int, gpu_count: int = 1) -> float:
    """On each GPU, with `value_bytes` for each weight and each cached value."""
    parameters = facts.parameters or 0
    kv_values = facts.kv_values_per_token or _REFERENCE_KV_VALUES * math.sqrt(parameters / _REFERENCE_PARAMETERS)
    data_bytes = value_bytes * (parameters + kv_values * token_count)
    if value_bytes == 1:  # The embedding table stays in bfloat16, at worst beside an int8 copy for a tied head.
        data_bytes += 2 * (facts.embedding_parameters or parameters / 16)
    return (data_bytes / gpu_count / _GIB + _estimate_overhead_gb(facts)) / (1 - ADAPTER_MEMORY_FRACTION)


def _estimate_overhead_gb(facts: Facts) -> float:
    """The CUDA context and the working memory of a step."""
    return CUDA_CONTEXT_GB + max(_REFERENCE_WORKING_GB * math.sqrt((facts.parameters or 0) / _REFERENCE_PARAMETERS), 1)
