"""An OpenAI-compatible server that answers at once, streamed or not as it is asked. Argument: PORT."""

import json
import re
import sys

import uvicorn

HEAD = {"id": "chatcmpl-1", "created": 1, "model": "model"}
USAGE = {"prompt_tokens": 9, "completion_tokens": 1, "total_tokens": 10}
SAID = {"role": "assistant", "content": "Hello"}
WHOLE = HEAD | {"object": "chat.completion", "usage": USAGE}
WHOLE = json.dumps(WHOLE | {"choices": [{"index": 0, "message": SAID, "finish_reason": "stop"}]}).encode()
CHUNKS = [
    {"choices": [{"index": 0, "delta": SAID, "finish_reason": None}]},
    {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]},
    {"choices": [], "usage": USAGE},
]
EVENTS = [json.dumps(HEAD | {"object": "chat.completion.chunk"} | chunk) for chunk in CHUNKS]
STREAM = "".join(f"data: {event}\n\n" for event in [*EVENTS, "[DONE]"]).encode()
LONG, LONG_CHUNKS = "Go on at length.", 256
WORD = HEAD | {"object": "chat.completion.chunk", "choices": [{"index": 0, "delta": {"content": " word"}}]}
WORD = f"data: {json.dumps(WORD)}\n\n".encode()
COUNTED = re.compile(rb"Say (\d+) words")
VECTOR = json.dumps([(place - 192) / 2171 for place in range(384)]).encode()


def vectors(body):
    items = (b'{"index": %d, "embedding": %s}' % (index, VECTOR) for index in range(len(json.loads(body)["input"])))
    return b'{"data": [%s], "usage": {"prompt_tokens": 9}}' % b",".join(items)


async def long_stream(send, chunks):
    """Each chunk is a write of its own."""
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
    for _ in range(chunks - 1):
        await send({"type": "http.response.body", "body": WORD, "more_body": True})
    await send({"type": "http.response.body", "body": STREAM})


async def app(scope, receive, send):
    body, more = b"", True
    while more:
        message = await receive()
        body, more = body + message.get("body", b""), message.get("more_body")
    streamed = b'"stream":true' in body.replace(b" ", b"")
    if (counted := COUNTED.search(body)) or LONG.encode() in body:
        await long_stream(send, int(counted[1]) if counted else LONG_CHUNKS)
        return
    kind, answer = (b"text/event-stream", STREAM) if streamed else (b"application/json", WHOLE)
    if scope["path"] == "/v1/embeddings":
        answer = vectors(body)
    headers = [(b"content-type", kind), (b"content-length", b"%d" % len(answer))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": answer})


if __name__ == "__main__":
    uvicorn.run(app, port=int(sys.argv[1]), lifespan="off", access_log=False, timeout_keep_alive=600)
