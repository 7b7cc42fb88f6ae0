"""The rules that span records. They are checked on a finished draft, since a file may break them on its way."""

from collections import defaultdict

from submeter.control.limits import check_limits, commitment, unit_of
from submeter.core.catalog import Catalog, Change
from submeter.core.errors import Conflict, InvalidRequest
from submeter.core.records import (
    CONFIGURED,
    Cluster,
    CustomModel,
    Endpoint,
    Key,
    LimitRequest,
    Model,
    Record,
    Reference,
)
from submeter.core.specs import MAX_REPLICAS

MAX_ENDPOINTS_PER_CLUSTER = 50
MAX_KEYWORD_CHARACTERS_PER_TENANT = 2_000_000


def check(before: Catalog, catalog: Catalog, changes: list[Change]) -> None:
    if all(isinstance(change.record, Key | LimitRequest) for change in changes):
        return
    deleted = {(type(each.record), each.record.name, each.record.owner) for each in changes if not each.after}
    kinds: list[type[Record]] = [*CONFIGURED, CustomModel]
    for kind in kinds:
        for record in catalog.all(kind):
            _check_needs(catalog, record, deleted)
    for change in changes:
        _check_change(catalog, change)
    served: dict[str, list[Endpoint]] = defaultdict(list)
    for endpoint in catalog.all(Endpoint):
        served[catalog.cluster_of(endpoint).id].append(endpoint)
        _check_endpoint(catalog, endpoint, deleted)
    for cluster in catalog.all(Cluster):
        _check_cluster(cluster, model := catalog.get(Model, cluster.model))
        _check_stack(catalog, cluster, model, served[cluster.id], deleted)
    check_limits(before, catalog, {change.after.owner for change in changes if isinstance(change.after, Cluster)})


def check_proposal(catalog: Catalog, cluster: Cluster) -> None:
    _check_cluster(cluster, catalog.get(Model, cluster.model))
    _check_change(catalog, Change(None, cluster))


def _check_cluster(cluster: Cluster, model: Model) -> None:
    if cluster.tenant and cluster.type == "hosting" and not model.hosting:
        message = f"`{model.name}` offers no dedicated hosting, which `{cluster.name}` needs."
        raise Conflict(f"{message} The operator can set the model's `hosting`.", param="model")
    if cluster.type == "fine_tuning" and not (model.fine_tuning and model.kind == "chat"):
        raise Conflict(f"`{model.name}` offers no fine-tuning, which `{cluster.name}` needs.", param="model")
    if cluster.throughput and not model.chunk_tokens_per_s:
        message = f"`throughput` needs the `chunk_tokens_per_s` of `{model.name}`. `submeter bench --save` measures it."
        raise InvalidRequest(message, param="throughput")
    if cluster.bounds(model)[1] > MAX_REPLICAS:
        raise InvalidRequest(f"A cluster may have {MAX_REPLICAS:,} chunks. Lower `max`.", param="throughput")


def _check_needs(catalog: Catalog, record: Record, deleted: set[Reference]) -> None:
    for need in record.needs():
        if not catalog.find(*need):
            raise _lacks(record, need, deleted)


def _lacks(record: Record, need: Reference, deleted: set[Reference]) -> Conflict | InvalidRequest:
    it, (kind, name, _) = f"The {record.noun} `{record.name}`" + f" of {record.owner}" * bool(record.owner), need
    if need in deleted:
        return Conflict(f"{it} uses the {kind.noun} `{name}`. Delete that first.")
    remedy = "Name one from `submeter models list`" if kind is Model and record.owner else "Create that first"
    return InvalidRequest(f"{it} needs the {kind.noun} `{name}`. {remedy}.", param=kind.noun)


def _check_change(catalog: Catalog, change: Change) -> None:
    """What holds when it is written, and may stop holding through no fault of its owner's."""
    old, new = change.before, change.after
    if isinstance(new, Model) and (heir := catalog.find(Model, new.successor or "")) and heir.kind != new.kind:
        raise InvalidRequest(f"`{new.name}` needs a `successor` of its own kind, {new.kind}.", param="successor")
    if isinstance(new, Endpoint) and new.tenant and not old and catalog.endpoint_for(new.tenant, new.name) is new:
        taken = catalog.find(Endpoint, new.name)
        if taken and taken.shared:
            raise Conflict(f"`{new.name}` is a shared endpoint's name. Choose another.", param="name")
    if isinstance(new, Endpoint) and new.tenant and new.keywords:
        size = sum(len(each.keywords or "") for each in catalog.all(Endpoint) if each.tenant == new.tenant)
        if size > MAX_KEYWORD_CHARACTERS_PER_TENANT:
            raise Conflict("A tenant's keyword lists may have two million characters in all.", param="keywords")
    if isinstance(new, Endpoint) and new.cache != getattr(old, "cache", None):
        _check_embedder(catalog, new, set())
    if isinstance(new, Cluster) and new.tenant:
        if isinstance(old, Cluster) and old.model != new.model:
            raise InvalidRequest("A tenant's cluster keeps its `model`. Create another.", param="model")
        if commitment(new, unit_of(catalog, new)[0]) and not new.bounds(catalog.get(Model, new.model))[0]:
            raise Conflict("This shape has a minimum commitment, so its clusters cannot go to zero. Delete it instead.")
    if isinstance(new, Cluster) and new.throughput and new.throughput != getattr(old, "throughput", None):
        model = catalog.get(Model, new.model)
        if (chunk := model.chunk_tokens_per_s) and (new.throughput.min % chunk or new.throughput.max % chunk):
            low, high = (chunks * chunk for chunks in new.bounds(model))
            message = f"`throughput` goes in whole chunks of {chunk} tokens/s. Try {{min: {low}, max: {high}}}."
            raise InvalidRequest(message, param="throughput")


def _check_endpoint(catalog: Catalog, endpoint: Endpoint, deleted: set[Reference]) -> None:
    cluster, it = catalog.cluster_of(endpoint), f"The endpoint `{endpoint.name}`"
    if cluster.type != "hosting":
        raise Conflict(f"{it} needs a hosting cluster, and `{cluster.name}` is for fine-tuning.", param="cluster")
    if endpoint.shared and endpoint.tenant:
        raise Conflict(f"{it} is on a tenant's cluster. Only the operator's can be shared.", param="shared")
    if endpoint.cache and catalog.get(Model, cluster.model).kind != "chat":
        raise InvalidRequest(f"{it} serves embeddings, and a `cache` holds chat replies. Remove it.", param="cache")
    if not endpoint.tenant:  # A tenant's cache must not tie the operator's hands. It goes on as exact-only.
        _check_embedder(catalog, endpoint, deleted)


def _check_embedder(catalog: Catalog, endpoint: Endpoint, deleted: set[Reference]) -> None:
    it = f"The endpoint `{endpoint.name}`"
    if name := endpoint.cache and endpoint.cache.embedding_endpoint:
        if not (embedder := catalog.endpoint_for(endpoint.tenant, name)):
            raise _lacks(endpoint, (Endpoint, name, None), deleted)
        if catalog.get(Model, catalog.cluster_of(embedder).model).kind != "embedding":
            message = f"{it} has the `embedding_endpoint` `{name}`, which serves a chat model. Name one that embeds."
            raise InvalidRequest(message, param="cache")


def _check_stack(
    catalog: Catalog, cluster: Cluster, base: Model, endpoints: list[Endpoint], deleted: set[Reference]
) -> None:
    if len(endpoints) > MAX_ENDPOINTS_PER_CLUSTER:
        message = f"`{cluster.name}` may have {MAX_ENDPOINTS_PER_CLUSTER} endpoints. Delete one, or add a cluster."
        raise Conflict(message, code="too_many_endpoints", param="cluster")
    served = {endpoint.model or base.name: endpoint for endpoint in endpoints}
    for name, endpoint in served.items():
        if name == base.name:
            continue
        custom = catalog.find(CustomModel, name, cluster.tenant)
        if (need := (CustomModel, name, cluster.tenant)) in deleted:
            raise _lacks(endpoint, need, deleted)
        if not custom or not custom.fits(base):
            raise Conflict(
                f"The endpoint `{endpoint.name}` serves `{name}`, but its cluster runs version {base.version} of "
                f"`{base.name}`. They must match: name that model, or a custom model made from that version.",
                code="base_model_mismatch",
                param="model",
            )
        if custom.method not in base.served_methods:
            engines = "`engine: builtin`" + ", or `engine: vllm` with `fine_tuning`" * (custom.method == "lora")
            raise Conflict(
                f"The endpoint `{endpoint.name}` serves `{name}`, which was made with {custom.method}. `{base.name}` "
                f"runs on {base.engine}, which cannot apply that. The base model needs {engines}.",
                code="method_not_served",
                param="model",
            )
        if len(served) > 1 and custom.method not in (base.fine_tuning.stackable if base.fine_tuning else ()):
            raise Conflict(
                f"`{name}` was made with {custom.method}, which is not stackable on `{base.name}`, so the endpoints of "
                f"`{cluster.name}` must all be aliases of one model. Give it a cluster of its own.",
                code="not_stackable",
                param="model",
            )
