"""`/v1/conversations`."""

from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import BaseModel, Field

from submeter.api.items import ItemPage, list_items, position, read_items, show_item
from submeter.api.services import Anyone, Counted, Server
from submeter.store.conversations import Conversation
from submeter.store.paging import Page

router = APIRouter(prefix="/v1/conversations", tags=["v1"])
Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] | None, Field(max_length=16)
]
_Items = Annotated[list[dict[str, Any]], Field(max_length=1000)]


class Labels(BaseModel, extra="forbid"):
    metadata: Metadata = None


class Opening(Labels):
    items: _Items | None = None


class Addition(BaseModel, extra="forbid"):
    items: _Items


@router.post("")
async def create_conversation(server: Server, caller: Counted, opening: Opening | None = None) -> dict[str, Any]:
    """Pass its `id` as `conversation` to chat or responses, and send only the new turn."""
    opening = opening or Opening()
    said = read_items(opening.items or [], "items")
    return _show(await server.pipeline.conversations.store.create(caller.tenant, opening.metadata or {}, said))


@router.get("/{name}")
async def get_conversation(name: str, server: Server, caller: Anyone) -> dict[str, Any]:
    return _show(await server.pipeline.conversations.store.get(caller.tenant.id, name))


@router.post("/{name}")
async def update_conversation(name: str, labels: Labels, server: Server, caller: Anyone) -> dict[str, Any]:
    await server.pipeline.conversations.store.change(caller.tenant.id, name, [], metadata=labels.metadata or {})
    return await get_conversation(name, server, caller)


@router.delete("/{name}")
async def delete_conversation(name: str, server: Server, caller: Anyone) -> dict[str, Any]:
    await server.pipeline.conversations.store.delete(caller.tenant.id, name)
    return {"id": name, "object": "conversation.deleted", "deleted": True}


@router.post("/{name}/items")
async def add_items(name: str, addition: Addition, server: Server, caller: Counted) -> dict[str, Any]:
    items = read_items(addition.items, "items")
    await server.pipeline.conversations.store.add(caller.tenant, name, items)
    return list_items(items, Page(len(items), newest_first=False))


@router.get("/{name}/items")
async def get_items(name: str, server: Server, caller: Anyone, page: ItemPage) -> dict[str, Any]:
    conversation = await server.pipeline.conversations.store.get(caller.tenant.id, name)
    return list_items(list(conversation.items.values()), page)


@router.get("/{name}/items/{item}")
async def get_item(name: str, item: str, server: Server, caller: Anyone) -> dict[str, Any]:
    items = list((await server.pipeline.conversations.store.get(caller.tenant.id, name)).items.values())
    return show_item(items[position(items, item)])


@router.delete("/{name}/items/{item}")
async def delete_item(name: str, item: str, server: Server, caller: Anyone) -> dict[str, Any]:
    store = server.pipeline.conversations.store
    conversation = await store.get(caller.tenant.id, name)
    await store.remove(name, list(conversation.items)[position(list(conversation.items.values()), item)])
    return _show(conversation)


def _show(conversation: Conversation) -> dict[str, Any]:
    created = int(conversation.created_at)
    return {"id": conversation.id, "object": "conversation", "created_at": created, "metadata": conversation.metadata}
