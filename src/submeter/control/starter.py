"""What a server brings up when it is given no config."""

import hmac
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from submeter.control.config import apply_config
from submeter.control.draft import Draft
from submeter.core.records import Cluster, Endpoint, Key, Model, Record, Shape, Tenant, digest
from submeter.core.specs import DEFAULT_SHAPE
from submeter.runtime.gpus.resources import Gpu

STARTER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TENANT = "starter"
ENDPOINT = "chat"


class _GpuModel(NamedTuple):
    source: str
    min_free_gb: float
    """It fits in bfloat16 beside the embedding model."""
    min_free_gb_on_one_gpu: float = 0
    """Without a second GPU, a smaller model is better unless this one leaves room for the tenant's fine-tuning job."""


_GPU_MODELS = (
    _GpuModel("Qwen/Qwen2.5-14B-Instruct", 38, 120),
    _GpuModel("Qwen/Qwen3-4B-Instruct-2507", 14),
    _GpuModel("Qwen/Qwen2.5-1.5B-Instruct", 7.6),
)
"""Best first. All are ungated and under Apache 2.0. None writes reasoning, which would use up `default_max_tokens`."""


def choose_starter_model(gpus: Sequence[Gpu]) -> str:
    free_gb = [gpu.total_gb - gpu.used_gb for gpu in gpus if gpu.runs_kernels]
    for model in _GPU_MODELS:
        fitting = [each for each in free_gb if each >= model.min_free_gb]
        if len(fitting) > 1 or (fitting and fitting[0] >= model.min_free_gb_on_one_gpu):
            return model.source
    return STARTER_MODEL


def starter_key(operator_key: str) -> str:
    """Derived from the operator's, so that it can be shown at every start without being stored."""
    return "sk-" + hmac.new(operator_key.encode(), TENANT.encode(), "sha256").hexdigest()[:48]


def set_up(
    draft: Draft,
    shape: dict[str, Any] | None,
    config: dict[str, Any] | None,
    model: str | None,
    operator_key: str,
    gpus: Sequence[Gpu] = (),
) -> None:
    """What a server does to the records as it starts."""
    if shape and not draft.catalog.find(Shape, DEFAULT_SHAPE):
        draft.create(Shape, {"name": DEFAULT_SHAPE, **shape})
    if config is not None:
        apply_config(draft, config)
    elif model or draft.catalog.revision == 0:
        apply_starter(draft, model or choose_starter_model(gpus), operator_key)


def apply_starter(draft: Draft, source: str, operator_key: str) -> None:
    """Only the choice of model counts as applied. A later file would otherwise reset each field that it leaves out."""

    def refiled(kind: type[Record], **fields: str) -> list[dict[str, Any]]:
        record = draft.catalog.find(kind, fields["name"])
        return [((record and record.applied) or {}) | fields]

    def add(kind: type[Record], /, **fields: Any) -> None:
        if not draft.catalog.find(kind, fields["name"]):
            draft.create(kind, fields)

    first = draft.catalog.revision == 0
    name = re.sub(r"[^a-z0-9.]+", "-", source.rstrip("/").rpartition("/")[2].lower()).strip("-.") or "model"
    models, clusters = refiled(Model, name=name, source=source), refiled(Cluster, name=ENDPOINT, model=name)
    apply_config(draft, {"models": models, "clusters": clusters})
    add(Model, name="minilm", source=EMBEDDING_MODEL, kind="embedding")
    add(Cluster, name="embed", model="minilm")
    for each in (ENDPOINT, "embed"):
        add(Endpoint, name=each, cluster=each, shared=True)
    if first:
        add(Tenant, name=TENANT, limits={"units": 4})
        draft.create(Key, {"name": TENANT, "role": "manager"}, tenant=TENANT, digest=digest(starter_key(operator_key)))
