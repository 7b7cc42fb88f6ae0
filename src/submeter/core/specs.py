"""The fields that people write. The config file, the admin API and the CLI all take these."""

import secrets
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import AwareDatetime, Field, create_model, model_validator

from submeter.core.engines import SETTINGS, Engine, Words, check_words
from submeter.core.fields import (
    WHOLE,
    Amount,
    BaseUrl,
    ModelKind,
    ModelName,
    Name,
    Part,
    Positive,
    Role,
    Text,
    Whole,
    Zone,
)
from submeter.core.keywords import KeywordList
from submeter.core.worker import Method, Precision

MIN_TTL_S, MAX_TTL_S = 3600, 604_800
MAX_REPLICAS = 1000
DEFAULT_SHAPE = "default"
Units = Annotated[int, Field(ge=0, le=10**9), WHOLE]


class Spec(Part):
    name: Name


class TenantSpec(Spec):
    """A team. It owns keys, and never sees another tenant's."""

    daily_tokens: Annotated[int, Field(ge=0, le=10**15), WHOLE] | None = Field(
        default=20_000, description="Tokens it may generate each day on shared endpoints; null for no limit."
    )
    timezone: Zone = Field(default="UTC", description="Where its day starts.")
    weight: float = Field(
        default=1, ge=0.001, le=10**6, description="Its share of a busy cluster, relative to other tenants."
    )
    requests_per_minute: Positive = Field(default=6000, description="Across all its keys.")
    storage_mb: Whole = Field(
        default=10_000, ge=0, le=10**9, description="For its files, batches, conversations and custom models."
    )
    limits: dict[Name, Units] = Field(default={}, description="Dedicated units by limit name, such as {units: 2}.")
    groups: dict[Text, Role] = Field(
        default={},
        max_length=100,
        description="Who may sign in by OIDC: each group's role, such as {ml-leads: manager}.",
    )


class Increase(Part):
    """A tenant's request for a higher limit."""

    limit: Name = Field(description="The limit's name.")
    units: Annotated[int, Field(ge=1, le=10**9), WHOLE] = Field(description="What the limit should become.")
    reason: Text | None = Field(default=None, description="For the operator.")


class LimitRequestSpec(Increase, Spec):
    """The server names it, so that what the operator approves is what they read."""


class KeySpec(Spec):
    """A tenant's API key."""

    name: Name = Field(default_factory=lambda: f"key-{secrets.token_hex(4)}")
    role: Role = Field(default="user", description="A user calls models. A manager also runs the tenant's keys.")
    expires_at: AwareDatetime | None = Field(default=None, description="For example 2030-01-31T00:00Z; null for never.")


class ShapeSpec(Spec):
    """What one dedicated unit is, and costs."""

    cpus: Whole = Field(default=1, ge=1, le=4096, description="Cores.")
    gpus: Whole = Field(default=0, ge=0, le=64, description="GPUs.")
    memory_gb: float = Field(default=0, ge=0, le=10**6, description="Memory that is set aside.")
    limit: Name = Field(default="units", description="The tenant's limit that it counts against.")
    product: Text | None = Field(default=None, description="What bills call it; by default, its name.")
    multiplier: Positive = Field(default=1, description="How many times a unit is counted and priced.")
    price_per_hour: Amount = Field(default=Decimal(0), description="Of each counted unit.")
    minimum_hours: Amount = Field(default=Decimal(0), description="The counted unit-hours that a cluster commits to.")


class Sizing(Part):
    shape: Name = DEFAULT_SHAPE
    units: Whole = Field(default=1, ge=1, le=4096)


class TuningSizing(Sizing):
    methods: Annotated[tuple[Method, ...], Field(min_length=1)] = ("lora", "t-few")
    stackable: tuple[Method, ...] = ("lora", "t-few")


class Prices(Part):
    """Of a million tokens on a shared endpoint."""

    input: Amount = Decimal(0)
    output: Amount = Decimal(0)
    batch_input: Amount | None = None
    batch_output: Amount | None = None
    cache_hit: Amount = Decimal(0)

    def of(self, *, hit: bool, batch: bool) -> tuple[Decimal, Decimal]:
        """For input and for output."""
        if hit:
            return self.cache_hit, self.cache_hit
        first, second = (self.batch_input, self.batch_output) if batch else (None, None)
        return self.input if first is None else first, self.output if second is None else second


NOT_OFFERED = {"remote": ("hosting", "fine_tuning"), "llama.cpp": ("fine_tuning",), "command": ("fine_tuning",)}
"""The fields that are null by default, by engine. These cannot train. And a dedicated cluster's tokens are neither
capped nor priced, so on a remote model they would be at the operator's expense."""


class ModelSpec(Spec):
    """A base model."""

    name: ModelName
    source: Text = Field(
        description="A hub id, or an absolute folder or GGUF file; for a remote model, its name there."
    )
    kind: ModelKind = Field(default="chat", description="chat or embedding.")
    engine: Engine = Field(default="builtin", description="What runs it: builtin, vllm, llama.cpp, command or remote.")
    version: Text = Field(default="1", coerce_numbers_to_str=True, description="Change it to load the source afresh.")
    context_tokens: Positive | None = Field(
        default=None, description="Prompt plus reply; by default, what its files say. Remote: shown, and not enforced."
    )
    license: Text | None = Field(default=None, description="By default, what its model card says.")
    deprecated: bool = Field(default=False, description="It keeps serving, and says so.")
    successor: ModelName | None = Field(default=None, description="The model to move to.")
    prices: Prices | None = Field(default=None, description="Per million tokens, such as {input: 0.1, output: 0.4}.")
    hosting: Sizing | None = Field(
        default=Sizing(), description="A dedicated replica's {shape, units}; null for none, as on a remote model."
    )
    fine_tuning: TuningSizing | None = Field(
        default=TuningSizing(), description="A fine-tuning cluster, with its methods; null for none."
    )
    chunk_tokens_per_s: Positive | None = Field(default=None, description="What one replica sustains.")
    matryoshka: bool = Field(default=False, description="Embedding: whether its vectors are trained to be shortened.")
    url: BaseUrl | None = Field(default=None, description="Remote: the base URL, with /v1.")
    api_key_env: Text | None = Field(
        default=None, description="Remote: the server's variable that holds the key. Command: where it gets its own."
    )
    command: Words | None = Field(
        default=None, description="Managed: the program, as a list. For `engine: command`, with its arguments."
    )
    arguments: Words | None = Field(default=None, description="vLLM and llama.cpp: a list of further arguments.")
    slots: Annotated[int, Field(ge=1, le=4096), WHOLE] | None = Field(
        default=None, description="Managed: the replies that a replica runs at once; 64 on vLLM, otherwise 4."
    )
    gpus: Whole = Field(default=1, ge=0, le=64, description="Managed: the GPUs of a replica that is not dedicated.")
    start_timeout_s: Positive = Field(default=3600, description="Managed: how long it may take to download and load.")
    gpu_memory_gb: float | None = Field(
        default=None, ge=0.5, le=10**5, description="A replica's budget on each GPU, in GiB; by default, from its size."
    )
    precision: Precision = Field(
        default="auto", description="Built-in: auto is the fastest that is accurate; bfloat16 on a GPU; exact, float32."
    )
    device: str = Field(
        default="auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$", description="Built-in: cpu, cuda[:N] or mps."
    )
    kv_cache_tokens: Positive | None = Field(
        default=None, description="Built-in: the size of each replica's key/value cache."
    )
    prefix_reuse: bool = Field(default=True, description="Whether a tenant's repeated prefixes are computed once.")

    @model_validator(mode="before")
    @classmethod
    def _with_engine_defaults(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        if given.get("engine") == "vllm" and isinstance(tuning := given.get("fine_tuning", {}), dict):
            return given | {"fine_tuning": {"methods": ["lora"]} | tuning}  # It cannot serve T-Few.
        return dict.fromkeys(NOT_OFFERED.get(str(given.get("engine")), ())) | given

    @model_validator(mode="after")
    def _fits_engine(self) -> Self:
        if self.engine == "remote" and not self.url:
            raise ValueError("a remote model needs a `url`")
        for name, engines in SETTINGS.items():
            if self.engine not in engines and getattr(self, name) != ModelSpec.model_fields[name].default:
                raise ValueError(f"`{name}` needs " + " or ".join(f"`engine: {engine}`" for engine in engines))
        if self.engine == "builtin" and self.source.lower().endswith((".gguf", "-gguf")):
            raise ValueError("the built-in engine does not read GGUF; add `engine: llama.cpp`")
        check_words(self.engine, self.command or (), self.arguments or (), sized=bool(self.context_tokens))
        return self


class CustomModelSpec(Spec):
    """An adapter on one version of a base model. It never changes."""

    name: Annotated[str, Field(max_length=300)]


class Throughput(Part):
    """In tokens per second."""

    min: Whole = Field(default=0, ge=0, le=2**40)
    max: Whole = Field(ge=1, le=2**40)
    scale_down_s: float = Field(default=300, ge=1, le=86_400)

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError("`min` is above `max`")
        return self


class ClusterSpec(Spec):
    """Capacity for one base model."""

    model: ModelName = Field(description="The base model that it runs.")
    type: Literal["hosting", "fine_tuning"] = Field(default="hosting", description="hosting or fine_tuning.")
    tenant: Name | None = Field(default=None, description="Whose it is. With none, it is the operator's.")
    replicas: Whole = Field(default=1, ge=0, le=MAX_REPLICAS, description="How many copies of the model run.")
    throughput: Throughput | None = Field(default=None, description="In place of replicas: {min, max} in tokens/s.")
    concurrency: Positive | None = Field(
        default=None, description="Replies that a replica works on at once; by default, what its engine reports."
    )


class CacheSpec(Part):
    """An endpoint's response cache."""

    mode: Literal["standard", "semantic", "both"]
    default: Literal["standard", "semantic"] | None = Field(default=None, description="For `both`; else standard.")
    ttl_s: Whole = Field(default=4000, ge=MIN_TTL_S, le=MAX_TTL_S)
    embedding_endpoint: ModelName | None = None
    threshold: float | None = Field(default=None, ge=0, description="By default 0.75, or 0.9 without `verify`.")
    dimensions: Positive | None = None
    metric: Literal["cosine", "dot_product", "euclidean"] = "cosine"
    verify: bool = True
    conversational: bool = False

    @model_validator(mode="after")
    def _fits_mode(self) -> Self:
        if self.mode != "standard" and not self.embedding_endpoint:
            raise ValueError(f"`mode: {self.mode}` needs an `embedding_endpoint`")
        if self.default and self.mode not in (self.default, "both"):
            raise ValueError(f"`default: {self.default}` needs `mode: both`")
        if (self.threshold or 0) > 1 and self.metric != "dot_product":
            raise ValueError(f"a {self.metric} score is at most 1, so `threshold` cannot be more")
        return self


_SWITCH: Any = {"async": (bool, Field(default=True, description="Whether it accepts new batches."))}
_WithAsync: Any = create_model("WithAsync", __base__=Spec, **_SWITCH)
"""A class body cannot name a field after a keyword."""


class EndpointSpec(_WithAsync, Spec):  # type: ignore[misc]
    """The name that a client puts in `model`."""

    name: ModelName
    cluster: Name = Field(description="The cluster that answers.")
    model: Text | None = Field(default=None, description="A custom model; by default, the cluster's own.")
    tenant: Name | None = Field(default=None, description="Needed only where several tenants' clusters have that name.")
    shared: bool = Field(default=False, description="Whether every tenant may call it, under its daily allowance.")
    default_max_tokens: Positive | None = Field(default=None, description="For requests that give none; 128 if shared.")
    cache: CacheSpec | None = Field(default=None, description="The response cache, such as {mode: standard}.")
    keywords: KeywordList | None = Field(
        default=None, description="Words and phrases to block in prompts and replies, separated by commas."
    )
    max_inputs: Whole = Field(default=96, ge=1, le=2048, description="The most texts in one embeddings call.")
