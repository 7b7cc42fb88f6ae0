"""`/v1/batches`."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field

from submeter.api.connection import cache_headers
from submeter.api.conversations import Labels
from submeter.api.listing import listed
from submeter.api.services import Anyone, Counted, Server
from submeter.core.jobs import Batch, Totals
from submeter.store.paging import Page

router = APIRouter(prefix="/v1/batches", tags=["v1"])


class Expiry(BaseModel, extra="forbid"):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(ge=3600, le=2_592_000)


class Order(Labels):
    input_file_id: str = Field(min_length=1, max_length=200)
    endpoint: Literal["/v1/chat/completions", "/v1/completions", "/v1/embeddings"]
    completion_window: Literal["24h", "168h"] = "24h"
    output_expires_after: Expiry | None = None


@router.post("")
async def create_batch(order: Order, request: Request, server: Server, caller: Counted) -> dict[str, Any]:
    """The answer has a `warning` if the batch may not fit in its window."""
    batch = server.batches.draft(
        caller, cache_headers(request.scope), order.endpoint, order.input_file_id, order.completion_window
    )
    batch.metadata = order.metadata
    batch.output_lifetime_s = order.output_expires_after.seconds if order.output_expires_after else None
    return show_batch(await server.batches.from_file(caller, batch))


@router.get("")
async def list_batches(
    server: Server, caller: Anyone, after: str | None = None, limit: Annotated[int, Query(ge=1, le=100)] = 20
) -> dict[str, Any]:
    page = Page(limit, after)
    return listed(page, list(map(show_batch, await server.batches.store.of_tenant(caller.tenant.id, page))))


@router.get("/{batch_id}")
async def get_batch(batch_id: str, server: Server, caller: Anyone) -> dict[str, Any]:
    """A paused batch has a `reason`."""
    return show_batch(await server.batches.store.get(caller.tenant.id, batch_id))


@router.post("/{batch_id}/cancel")
async def cancel_batch(batch_id: str, server: Server, caller: Anyone) -> dict[str, Any]:
    return show_batch(await server.batches.cancel(caller.tenant.id, batch_id))


def show_batch(batch: Batch) -> dict[str, Any]:
    totals = batch.totals or Totals()
    plain = ("id", "endpoint", "input_file_id", "completion_window", "status", "created_at", "expires_at", "metadata")
    optional = ("output_file_id", "error_file_id", "warning", "reason")
    return {
        "object": "batch",
        **{name: getattr(batch, name) for name in plain},
        **{name: value for name in optional if (value := getattr(batch, name))},
        **{f"{status}_at": moment for status, moment in batch.reached.items()},
        **({"errors": {"object": "list", "data": batch.errors}} if batch.errors else {}),
        "request_counts": {"total": batch.lines, "completed": totals.completed, "failed": totals.failed},
        "usage": {
            "input_tokens": totals.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens": totals.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": totals.prompt_tokens + totals.completion_tokens,
        },
    }
