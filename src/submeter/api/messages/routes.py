"""`/v1/messages`."""

from starlette.types import Send

from submeter.api.messages.request import MessageRequest, Prompt
from submeter.api.messages.writer import MessageWriter
from submeter.api.streaming import send_stream, send_whole
from submeter.core.requests import ChatRequest
from submeter.gateway.access import Route
from submeter.gateway.call import Call
from submeter.gateway.pipeline import Pipeline


async def create_message(pipeline: Pipeline, call: Call, asked: MessageRequest, send: Send) -> None:
    request, writer = asked.generation(), MessageWriter(call, asked)
    _think_only_if_asked(request, pipeline.access.route(call.caller, asked.model, "chat"))
    if asked.stream:
        await send_stream(call, pipeline.generate(call, request), writer, send)
    else:
        await send_whole(call, writer.whole(await pipeline.whole(call, request)), send)


async def count_tokens(pipeline: Pipeline, call: Call, asked: Prompt, send: Send) -> None:
    route = pipeline.access.route(call.caller, asked.model, "chat")
    _think_only_if_asked(request := asked.chat(), route)
    await send_whole(call, {"input_tokens": await pipeline.pools[route.cluster.id].tokenize(request)}, send)


def _think_only_if_asked(request: ChatRequest, route: Route) -> None:
    """Unseen thinking would use up `max_tokens`. An unknown server may refuse the setting."""
    if request.chat_template_kwargs is None and route.model.engine in ("builtin", "vllm", "llama.cpp"):
        request.chat_template_kwargs = {"enable_thinking": False}
