"""OpenVINO GenAI's continuous batching behind /v1/completions, since it ships no server. Arguments: GGUF PORT.

Run it from an environment that has openvino-genai and aiohttp, and not openvino-telemetry.
It sends only the usage and decodes no text, which favours it.
"""

import asyncio
import importlib.util
import itertools
import json
import sys

import numpy as np
from aiohttp import web


def main(gguf, port):
    if importlib.util.find_spec("openvino_telemetry"):
        raise SystemExit("Uninstall openvino-telemetry first.")
    import openvino
    import openvino_genai as genai

    scheduling = genai.SchedulerConfig()
    scheduling.enable_prefix_caching, scheduling.cache_size = False, 4
    pipeline = genai.ContinuousBatchingPipeline(gguf, scheduling, "CPU")
    numbers, arrived, running = itertools.count(), asyncio.Queue(), {}

    async def steps():
        while True:
            while not running or not arrived.empty():
                body, done = await arrived.get()
                settings = genai.GenerationConfig(max_new_tokens=body["max_tokens"], ignore_eos=True)
                prompt = openvino.Tensor(np.array([body["prompt"]], np.int64))
                running[done] = pipeline.add_request(next(numbers), prompt, settings)
            await asyncio.to_thread(pipeline.step)
            for done, handle in list(running.items()):
                if handle.get_status() != genai.GenerationStatus.RUNNING:
                    done.set_result(len(running.pop(done).read_all()[0].generated_ids))

    async def complete(request):
        body, done = await request.json(), asyncio.Future()
        arrived.put_nowait((body, done))
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": await done}
        return web.Response(text=f"data: {json.dumps({'choices': [], 'usage': usage})}\n\n")

    async def health(_):
        return web.json_response({})

    async def background(_):
        task = asyncio.create_task(steps())
        yield
        task.cancel()

    app = web.Application()
    app.add_routes([web.post("/v1/completions", complete), web.get("/health", health)])
    app.cleanup_ctx.append(background)
    web.run_app(app, host="127.0.0.1", port=int(port))


if __name__ == "__main__":
    main(*sys.argv[1:])
