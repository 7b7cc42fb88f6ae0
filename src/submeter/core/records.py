"""What is stored: a spec, and what the server adds to it."""

import hashlib
import secrets
from typing import Any, ClassVar, Literal

from pydantic import AwareDatetime, BaseModel, Field

from submeter.core.engines import MANAGED
from submeter.core.specs import (
    ClusterSpec,
    CustomModelSpec,
    EndpointSpec,
    KeySpec,
    LimitRequestSpec,
    ModelSpec,
    ShapeSpec,
    Sizing,
    Spec,
    TenantSpec,
)
from submeter.core.worker import Method


class Record(Spec):
    noun: ClassVar[str]
    spec: ClassVar[type[Spec]]

    id: str
    """Never reused, so a new record inherits nothing from a deleted one of the same name."""
    created_at: AwareDatetime
    applied: dict[str, Any] | None = None
    """The fields that a config file gave when one was last applied."""

    @property
    def owner(self) -> str | None:
        """The tenant among whose records the name is unique; None for the operator."""
        return None

    def needs(self) -> list["Reference"]:
        """The records that must exist for as long as this one does."""
        return []

    def written(self) -> dict[str, Any]:
        return self.model_dump(mode="json", include=set(self.spec.model_fields))


type Reference = tuple[type[Record], str, str | None]
"""A kind, a name and an owner."""


class Tenant(TenantSpec, Record):
    noun = "tenant"
    spec = TenantSpec


class Belonging(Record):
    """It goes when its tenant does."""

    tenant: str

    @property
    def owner(self) -> str:
        return self.tenant


class Key(KeySpec, Belonging):
    noun = "key"
    spec = KeySpec

    digest: str


class LimitRequest(LimitRequestSpec, Belonging):
    noun = "limit-request"
    spec = LimitRequestSpec

    state: Literal["pending", "approved", "declined"] = "pending"
    note: str | None = None


class Shape(ShapeSpec, Record):
    noun = "shape"
    spec = ShapeSpec


class Facts(BaseModel, frozen=True):
    """What a model's own files say."""

    architecture: str
    parameters: int | None
    context_tokens: int
    license: str | None
    revision: str | None
    dimensions: int | None = None
    kv_values_per_token: int | None = None
    embedding_parameters: int | None = None


class Model(ModelSpec, Record):
    noun = "model"
    spec = ModelSpec

    facts: Facts | None = None
    """Only of a model that the built-in engine can read, and so can train."""

    def summary(self) -> dict[str, Any]:
        """What tenants may know of it."""
        facts = self.facts.model_dump() if self.facts else {}
        return {
            "kind": self.kind,
            "version": self.version,
            "architecture": facts.get("architecture"),
            "parameters": facts.get("parameters"),
            "context_tokens": self.context_tokens or facts.get("context_tokens"),
            "dimensions": facts.get("dimensions"),
            "license": self.license or facts.get("license"),
            **self.model_dump(mode="json", include={"deprecated", "successor", "prices"}),
        }

    def needs(self) -> list[Reference]:
        shapes: list[Reference] = [(Shape, size.shape, None) for size in (self.hosting, self.fine_tuning) if size]
        return [*shapes, (Model, self.successor, None)] if self.successor else shapes

    @property
    def revision(self) -> str | None:
        return self.facts.revision if self.facts else None

    @property
    def edition(self) -> tuple[object, ...]:
        """Changes whenever its answers may."""
        program = (self.engine, self.command, self.arguments) if self.managed else ()
        return self.id, self.version, self.source, self.url, self.precision, self.context_tokens, *program

    @property
    def managed(self) -> bool:
        return self.engine in MANAGED

    @property
    def tunable(self) -> bool:
        return bool(self.fine_tuning and self.kind == "chat" and self.facts)

    @property
    def served_methods(self) -> tuple[Method, ...]:
        """Those whose custom models its replicas can apply. vLLM sets memory aside for them, so only if it must."""
        if self.engine == "builtin":
            return "lora", "t-few"
        return ("lora",) if self.tunable else ()


class CustomModel(CustomModelSpec, Record):
    noun = "custom-model"
    spec = CustomModelSpec

    tenant: str | None
    base_model: str
    base_source: str
    base_version: str
    method: Method
    file_id: str
    job: str | None = None
    metrics: dict[str, float] = Field(default={})

    @property
    def owner(self) -> str | None:
        return self.tenant

    def fits(self, base: Model) -> bool:
        return (self.base_model, self.base_source, self.base_version) == (base.name, base.source, base.version)

    def needs(self) -> list[Reference]:
        return [(Model, self.base_model, None)]


class Cluster(ClusterSpec, Record):
    noun = "cluster"
    spec = ClusterSpec

    temporary: bool = False
    """It was made for fine-tuning jobs that named no cluster, and goes when they are done."""

    @property
    def owner(self) -> str | None:
        return self.tenant

    def needs(self) -> list[Reference]:
        model: Reference = Model, self.model, None
        return [model, (Tenant, self.tenant, None)] if self.tenant else [model]

    def bounds(self, model: Model) -> tuple[int, int]:
        """The fewest and the most replicas that it may have."""
        if not (self.throughput and (chunk := model.chunk_tokens_per_s)):
            return self.replicas, self.replicas
        return -(-self.throughput.min // chunk), -(-self.throughput.max // chunk)

    def sizing(self, model: Model) -> Sizing | None:
        return model.fine_tuning if self.type == "fine_tuning" else model.hosting


class Endpoint(EndpointSpec, Record):
    noun = "endpoint"
    spec = EndpointSpec

    @property
    def takes_batches(self) -> bool:
        return bool(getattr(self, "async"))

    @property
    def owner(self) -> str | None:
        return self.tenant

    def needs(self) -> list[Reference]:
        return [(Cluster, self.cluster, self.tenant)]


CONFIGURED: tuple[type[Record], ...] = (Tenant, Shape, Model, Cluster, Endpoint)
"""The kinds that a config file holds, each after those that it needs."""
BELONGINGS: tuple[type[Record], ...] = (Key, LimitRequest, CustomModel)
KINDS: dict[str, type[Record]] = {kind.noun: kind for kind in (*CONFIGURED, *BELONGINGS)}
OPERATOR = "operator"
"""The operator's own calls are metered under this name, which no tenant may take."""


def new_secret() -> str:
    return "sk-" + secrets.token_hex(24)


def digest(secret: str) -> str:
    """Keys are long and random, so a fast hash protects them as well as a slow one."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
