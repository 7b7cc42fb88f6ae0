"""What the server and a built-in worker process say to each other, as one JSON line each.

`python -m submeter.engine describe KIND SOURCE` prints `ModelFacts` or `Failed`, and exits.
`python -m submeter.engine inspect FOLDER SOURCE REVISION` prints an adapter's `AdapterFacts` or `Failed`, and exits.
`python -m submeter.engine serve` reads a `WorkerSpec` from standard input and prints `Ready` or `Failed`.
It exits when standard input closes, so it cannot outlive the server. On SIGTERM it first finishes its replies.
"""

from typing import Literal

from msgspec import Struct

ADAPTER_CONFIG, ADAPTER_WEIGHTS = ADAPTER_FILES = "adapter_config.json", "adapter_model.safetensors"
Method = Literal["lora", "t-few"]
Precision = Literal["auto", "bfloat16", "exact"]

# The server's estimate of a GPU budget and the worker's use of it share these.
CACHE_TOKENS_PER_REQUEST = 2560
"""A default key/value cache holds this many tokens for each concurrent request."""
MAX_GPU_SEQUENCES = 256
ADAPTER_MEMORY_FRACTION = 0.08
CUDA_CONTEXT_GB = 1
"""The part of a budget that torch's allocator does not see: the CUDA context, loaded kernels and graphs."""


class WorkerSpec(Struct, frozen=True, kw_only=True):
    source: str
    kind: Literal["chat", "embedding"] = "chat"
    revision: str | None
    secret: str
    """The bearer token that every call to the worker must carry."""
    cache_dir: str
    """Where prepared weights and compiled kernels are kept between runs."""
    precision: Precision = "auto"
    device: str = "auto"
    context_tokens: int | None = None
    kv_cache_tokens: int | None = None
    prefix_reuse: bool = True
    memory_gb: float = 0
    """What was set aside for it, if anything."""
    gpu_memory_gb: float = 0
    """Its budget on its GPU, in GiB, including the CUDA context. 0 takes most of the free memory."""


class ModelFacts(Struct, frozen=True, tag=True):
    architecture: str
    parameters: int | None
    context_tokens: int
    license: str | None
    revision: str | None
    """The hub commit that was described. Workers load this one, so a restart never changes the weights."""
    dimensions: int | None = None
    kv_values_per_token: int | None = None
    """The keys and values that one token adds to the cache, over all layers."""
    embedding_parameters: int | None = None


class AdapterFacts(Struct, frozen=True, tag=True):
    method: Method


class Ready(Struct, frozen=True, tag=True):
    port: int
    context_tokens: int
    """The longest sequence that this worker takes: less than the model's own if its cache is smaller."""
    concurrency: int
    """How many replies at once keep this worker's device busy."""
    precision: str = ""
    """The arithmetic in use: `int8`, `bfloat16` or `float32`."""
    fallback_reason: str = ""
    """Why a slower arithmetic or implementation than the default is in use. Empty if none is."""


class Failed(Struct, frozen=True, tag=True):
    reason: str
