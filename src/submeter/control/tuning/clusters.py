"""Which cluster a job runs on."""

import secrets

from submeter.control.draft import Draft
from submeter.control.tuning.models import check_tenant
from submeter.core.catalog import missing
from submeter.core.errors import Conflict
from submeter.core.records import Cluster, Model


def choose_cluster(
    draft: Draft, tenant_id: str, owner: str | None, model: Model, name: str | None, queued: list[str]
) -> Cluster:
    """With no name, the owner's least busy one for the model, or a temporary one. `queued` has an id for each job."""
    check_tenant(draft.catalog, tenant_id)
    owned = [each for each in draft.catalog.owned(Cluster, owner) if name in (None, each.name)]
    fitting = [each for each in owned if (each.type, each.model) == ("fine_tuning", model.name)]
    if fitting:
        return min(fitting, key=lambda each: queued.count(each.id))
    if name is None:
        fields = {"name": f"tuning-{secrets.token_hex(3)}", "type": "fine_tuning", "model": model.name, "tenant": owner}
        return draft.create(Cluster, fields, temporary=True)
    if owned:
        raise Conflict(
            f"`{name}` is not a fine-tuning cluster for `{model.name}`. Name one that is, or none.", param="cluster"
        )
    raise missing(Cluster, name)
