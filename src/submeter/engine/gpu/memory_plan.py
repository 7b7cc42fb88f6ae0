"""Divides a replica's GPU memory among weights, working memory, adapters and the key/value cache."""

from submeter.core.errors import InvalidRequest
from submeter.core.worker import ADAPTER_MEMORY_FRACTION, CACHE_TOKENS_PER_REQUEST, MAX_GPU_SEQUENCES, WorkerSpec
from submeter.engine.core.block_pool import BLOCK_SIZE, count_blocks
from submeter.engine.core.model_runner import RunnerLimits
from submeter.engine.gpu.memory import GIB
from submeter.engine.models.config import ModelConfig

STEP_TOKENS = 2048
STEP_SEQUENCES = MAX_GPU_SEQUENCES
_MIN_CONCURRENCY = 16
_MAX_ADAPTER_PAGES = 128


def plan_memory(
    spec: WorkerSpec, config: ModelConfig, memory_bytes: int, *, weight_bytes: int, block_bytes: int, page_bytes: int
) -> RunnerLimits:
    """Gives the cache `kv_cache_tokens`, or else all that is left. Raises if that is less than one request needs."""
    context_tokens = min(spec.context_tokens or config.context_tokens, config.context_tokens)
    min_tokens = spec.kv_cache_tokens or min(context_tokens, CACHE_TOKENS_PER_REQUEST)
    min_blocks, working_bytes = count_blocks(min_tokens), _estimate_working_bytes(config, context_tokens)
    spare_bytes = memory_bytes - weight_bytes - working_bytes - min_blocks * block_bytes
    adapter_bytes = int(min(ADAPTER_MEMORY_FRACTION * memory_bytes, spare_bytes / 2))
    adapter_pages = min(max(adapter_bytes // page_bytes, 1), _MAX_ADAPTER_PAGES)
    other_bytes = working_bytes + adapter_pages * page_bytes
    if (affordable_blocks := (memory_bytes - weight_bytes - other_bytes) // block_bytes) < min_blocks:
        raise InvalidRequest(
            f"The model does not fit in the {memory_bytes / GIB:.1f} GiB of GPU memory that this replica can use: the "
            f"weights need {weight_bytes / GIB:.1f} GiB, a cache of {min_tokens:,} tokens "
            f"{min_blocks * block_bytes / GIB:.1f} GiB, and adapters and working memory {other_bytes / GIB:.1f} GiB. "
            "Raise `gpu_memory_gb`, lower `kv_cache_tokens`, or use a larger GPU.",
            code="out_of_gpu_memory",
        )
    block_count = min_blocks if spec.kv_cache_tokens else affordable_blocks
    return RunnerLimits(
        block_count=block_count,
        context_tokens=min(context_tokens, block_count * BLOCK_SIZE),
        step_tokens=STEP_TOKENS,
        step_sequences=STEP_SEQUENCES,
        adapter_pages=adapter_pages,
        concurrency=min(max(block_count * BLOCK_SIZE // CACHE_TOKENS_PER_REQUEST, _MIN_CONCURRENCY), STEP_SEQUENCES),
    )


def _estimate_working_bytes(config: ModelConfig, context_tokens: int) -> int:
    """An upper bound on the largest step's activations, the sampler's copies of the logits and the rotary table."""
    row_bytes = 24 * config.hidden_size + 10 * config.intermediate_size + 8 * sum(config.projection_parts["qkv_proj"])
    logit_bytes = 4 * STEP_SEQUENCES * config.vocab_size
    return STEP_TOKENS * row_bytes + 4 * logit_bytes + 4 * context_tokens * config.head_dim + GIB // 8
