"""`/v1/responses`."""

import contextlib
from typing import Any

import msgspec
from fastapi import APIRouter, Response
from starlette.types import Message, Send

from submeter.api.items import ItemPage, list_items
from submeter.api.parts import unsupported
from submeter.api.responses.request import ResponseRequest
from submeter.api.responses.writer import ResponseWriter
from submeter.api.services import Anyone, Server
from submeter.api.streaming import send_stream, send_whole
from submeter.core.items import Item, fold
from submeter.core.requests import Object
from submeter.gateway.call import Call
from submeter.gateway.conversations import bounded
from submeter.gateway.pipeline import Pipeline
from submeter.store.responses import StoredResponse

router = APIRouter(prefix="/v1/responses", tags=["v1"])


async def create_response(pipeline: Pipeline, call: Call, asked: ResponseRequest, send: Send) -> None:
    asked.check()
    tenant, kept, new = call.caller.tenant, pipeline.conversations, asked.items()
    talk, previous, stored = asked.conversation_id, asked.previous_response_id, asked.store is not False

    async def keep(response: Object, output: list[Item]) -> None:
        if talk and response["incomplete_details"] != {"reason": "content_filter"}:  # As in chat, it leaves no trace.
            await kept.store.change(tenant.id, talk, [*new, *output])
        if stored:
            body = msgspec.json.encode(response)
            await kept.responses.add(tenant.id, StoredResponse(response["id"], previous, talk, new, output, body))

    async def deliver(message: Message) -> None:
        """The next turn may come as soon as the reply ends, so the conversation is freed before that."""
        if "body" in message and not message.get("more_body"):
            await stack.aclose()
        await send(message)

    async with contextlib.AsyncExitStack() as stack:
        if talk is not None:
            route = pipeline.access.route(call.caller, asked.model, "chat")
            history = await stack.enter_async_context(kept.resume(call, route, talk))
        else:
            history = [] if previous is None else await kept.responses.history(tenant.id, previous)
        request = asked.chat(bounded(fold([*history, *new]), "input"))
        if stored:
            await kept.responses.check_room(tenant, len(msgspec.json.encode(asked)))
        writer = ResponseWriter(call, asked, keep)
        if asked.stream:
            await send_stream(call, pipeline.generate(call, request), writer, deliver)
        else:
            await send_whole(call, await writer.whole(await pipeline.whole(call, request)), deliver)


@router.get("/{name}")
async def get_response(name: str, server: Server, caller: Anyone, stream: bool = False) -> Response:
    if stream:
        raise unsupported("stream", "A stored response comes whole. Remove it.")
    body = await server.pipeline.conversations.responses.body(caller.tenant.id, name)
    return Response(body, media_type="application/json")


@router.delete("/{name}")
async def delete_response(name: str, server: Server, caller: Anyone) -> dict[str, Any]:
    """Responses that went on from it can still be read, and can no longer be continued."""
    await server.pipeline.conversations.responses.delete(caller.tenant.id, name)
    return {"id": name, "object": "response", "deleted": True}


@router.get("/{name}/input_items")
async def list_input_items(name: str, server: Server, caller: Anyone, page: ItemPage) -> dict[str, Any]:
    """Its own input, after that and the output of the responses that it went on from."""
    return list_items(await server.pipeline.conversations.responses.input(caller.tenant.id, name), page)
