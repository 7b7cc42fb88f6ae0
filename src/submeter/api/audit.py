"""`/admin/audit`, and the entries for changes that are not to records."""

import logging
from functools import partial
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Query
from starlette.types import Message, Scope, Send

from submeter.api.services import Manager, Server, Services
from submeter.api.views import tenant_id_for
from submeter.core.errors import Unavailable
from submeter.core.records import KINDS, Tenant
from submeter.gateway.access import Caller
from submeter.store.audit import Deed, read_deeds, write_deeds

UNAUDITED = frozenset(
    {
        # Records are audited in the transaction that changes them.
        *(f"{verb}_{noun.replace('-', '_')}" for verb in ("create", "update", "delete") for noun in KINDS),
        *("apply", "request_limit", "decide_limit_request", "import_custom_model"),
        # These change nothing, or are steps of a talk with a model.
        *("estimate_cluster", "convert_rows", "create_conversation", "update_conversation", "add_items"),
    }
)
"""Any other route that takes a write is audited by its name: `cancel_batch` is the action `cancel` on a `batch`."""
_KINDS = {"job": "tuning-job", "item": "conversation-item"}
_FACTS = {
    "upload": ("filename", "purpose", "bytes"),
    "create": ("endpoint", "input_file_id", "model", "training_file", "cluster"),
    "purge": ("deleted",),
}
"""What is kept of an answer. The rest may be a prompt."""

log = logging.getLogger(__name__)
router = APIRouter(prefix="/admin", tags=["audit"])


@router.get("/audit")
async def list_audit(
    server: Server,
    caller: Manager,
    tenant: str | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    after: Annotated[int | None, Query(ge=0, le=2**62)] = None,
) -> dict[str, Any]:
    """Changes, newest first. To go on, give the last `id` as `after`."""
    found = await read_deeds(server.database, tenant_id_for(server.catalog, caller, tenant), after, limit + 1)
    return {"data": found[:limit], "has_more": len(found) > limit}


def audited(server: Services, scope: Scope, send: Send) -> Send:
    """Holds back a successful answer until its entry is stored."""
    held: list[Message] = []

    async def sending(message: Message) -> None:
        if held:
            deed = _deed(server, scope, held[0], message)
            try:
                await server.database.write(partial(write_deeds, deeds=[deed]))
            except Unavailable:  # The change has been made, and an error would say that it has not.
                log.error("The audit log missed this: %s", deed)
            await send(held.pop())
        elif message["type"] == "http.response.start" and _changed(scope, message["status"]):
            held.append(message)
            return
        await send(message)

    return sending


def _changed(scope: Scope, status: int) -> bool:
    if status >= 300 or (name := scope["route"].name.replace(" ", "_")) in UNAUDITED:
        return False
    return name != "run_prompt" or status == 202


def _deed(server: Services, scope: Scope, start: Message, body: Message) -> Deed:
    caller: Caller = scope["caller"]
    whole = (b"content-type", b"application/json") in start["headers"] and not body.get("more_body")
    answer = msgspec.json.decode(body["body"]) if whole and body.get("body", b"").startswith(b"{") else {}
    action, _, kind = scope["route"].name.partition("_")
    if (action, kind) == ("run", "prompt"):
        action, kind, answer = "create", "batch", answer["batch"]
    given = scope["path_params"]
    name = "/".join(map(str, given.values())) or str(answer.get("id", ""))
    tenant = server.catalog.find(Tenant, given.get("tenant", ""))
    whose = (tenant.id, tenant.name) if tenant else (caller.tenant.id, caller.owner)
    fields = {fact: [None, answer[fact]] for fact in _FACTS.get(action, ()) if answer.get(fact) is not None}
    return Deed(server.clock(), str(caller), action, _KINDS.get(kind, kind.replace("_", "-")), name, *whose, fields)
