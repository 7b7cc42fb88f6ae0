"""Batches, as a client makes and awaits them."""

import json

from tests.support.site import eventually

CHAT = "/v1/chat/completions"


def line(custom_id, text="Hello", url=CHAT, **fields):
    body = {"model": "chat", "messages": [{"role": "user", "content": text}], "max_tokens": 10, **fields}
    return json.dumps({"custom_id": str(custom_id), "method": "POST", "url": url, "body": body}, ensure_ascii=False)


async def submit(user, lines, endpoint=CHAT, window="24h"):
    data = lines if isinstance(lines, bytes) else "\n".join(lines).encode()
    file = await user.sdk.files.create(file=("in.jsonl", data), purpose="batch")
    return await user.sdk.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window=window)


async def reaches(user, batch, check):
    async def reached():
        state = json.loads((await user.call("GET", f"/v1/batches/{batch.id}")).text)
        return (check(state) if callable(check) else state["status"] == check) and state

    return await eventually(reached)


async def results(user, batch, status="completed"):
    """The output file's lines and the error file's."""
    state = await reaches(user, batch, status)

    async def read(kind):
        text = (await user.call("GET", f"/v1/files/{state[kind]}/content")).text if kind in state else ""
        return [json.loads(each) for each in text.split("\n")[:-1]]

    return await read("output_file_id"), await read("error_file_id")
