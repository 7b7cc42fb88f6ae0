"""A scriptable OpenAI-compatible server, which stands in for a model."""

import asyncio
import contextlib
import json
import socket

from aiohttp import web


def delta(content=None, finish=None, index=0, usage=None, **more):
    fields = ({} if content is None else {"content": content}) | more
    return {"choices": [{"index": index, "delta": fields, "finish_reason": finish}]} | (
        {"usage": usage} if usage else {}
    )


def usage(prompt, completion):
    return {"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": completion}}


HANG, DROP = object(), object()


def words(body, count=None):
    """One word for each token allowed, or `count` of them."""
    count, choices = body["max_tokens"] if count is None else count, body.get("n", 1)
    yield delta(role="assistant")
    for index in range(choices):
        yield from (delta(" w", index=index) for _ in range(count))
        yield delta(finish="length" if count == body.get("max_tokens") else "stop", index=index)
    yield usage(7, count * choices)
    yield "[DONE]"


def says(*texts):
    return lambda body: [*map(delta, texts), delta(finish="stop"), usage(7, len(texts)), "[DONE]"]


def refuses(status, message, **more):
    return web.json_response({"error": {"message": message, **more}}, status=status)


class Upstream:
    """`script` maps a request's body to a response, or to events. An `asyncio.Event` among them is waited for."""

    def __init__(self):
        self.script = words
        self.bodies, self.headers = [], []
        self.open = 0
        self.health, self.checks = 200, 0

    @contextlib.asynccontextmanager
    async def running(self, port=0):
        app = web.Application(client_max_size=2**27)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/{route:.+}", self._answer)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await runner.setup()
        listener = socket.create_server(("127.0.0.1", port))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await web.SockSite(runner, listener, backlog=1024).start()
        self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}/v1"
        try:
            yield self
        finally:
            await runner.cleanup()

    async def _models(self, _):
        self.checks += 1
        return web.json_response({"data": []}, status=self.health)

    async def _answer(self, request):
        self.bodies.append(body := await request.json())
        self.headers.append(request.headers)
        events = self.script(body)
        if events is HANG:
            await asyncio.Event().wait()
        if isinstance(events, web.Response):
            return events
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        self.open += 1
        try:
            await response.prepare(request)
            for event in events:
                if event is DROP:
                    request.transport.close()
                elif event is HANG or isinstance(event, asyncio.Event):
                    await (asyncio.Event() if event is HANG else event).wait()
                else:
                    await response.write(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode())
        except ConnectionError:
            pass
        finally:
            self.open -= 1
        return response
