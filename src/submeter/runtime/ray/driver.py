"""The leader's Ray driver: `python -m submeter.runtime.ray.driver ADDRESS NAMESPACE`.

Ray ends a driver's whole process when it loses the head or its own node, so a gateway keeps it at arm's length.
It holds no state that matters, and exits when standard input closes.
"""

import asyncio
import logging
import os
import sys
from typing import Any, BinaryIO

import msgspec
import ray
from ray._private.state import available_resources_per_node
from ray.exceptions import ActorDiedError, ActorUnschedulableError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from submeter.core.errors import SubmeterError, Unavailable
from submeter.core.status import MachineStatus
from submeter.runtime.gpus.resources import Gpu
from submeter.runtime.ray.actor import BerthActor
from submeter.runtime.ray.gpus import probe_node
from submeter.runtime.ray.wire import NodeStatus, Question, Reply

_GB = 2**30
_PROBE_TIMEOUT_S = 60


class _Missing(Exception):
    pass


class Driver:
    def __init__(self) -> None:
        self._kind: Any = ray.remote(BerthActor)
        self._probe: Any = ray.remote(probe_node)
        self._handles: dict[str, Any] = {}

    async def create(self, name: str, size: list[float], node_id: str | None, *arguments: Any) -> None:
        cpus, gpus, memory_gb = size
        options = self._kind.options(
            name=name,
            lifetime="detached",
            get_if_exists=True,
            num_cpus=cpus,
            num_gpus=gpus,
            memory=int(memory_gb * _GB) or None,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False) if node_id else "DEFAULT",
        )
        self._handles[name] = await asyncio.to_thread(options.remote, *arguments)

    async def exists(self, name: str) -> bool:
        self._handles.pop(name, None)
        try:
            await self._handle(name)
        except _Missing:
            return False
        return True

    async def call(self, name: str, method: str, *arguments: Any) -> Any:
        return await getattr(await self._handle(name), method).remote(*arguments)

    async def kill(self, name: str) -> None:
        if await self.exists(name):
            await asyncio.to_thread(ray.kill, self._handles.pop(name))

    async def names(self) -> Any:
        return await asyncio.to_thread(ray.util.list_named_actors)

    async def nodes(self) -> list[NodeStatus]:
        nodes, free = await asyncio.gather(*map(asyncio.to_thread, (ray.nodes, available_resources_per_node)))
        return [_status(node, free.get(node["NodeID"], {})) for node in nodes]

    async def read_gpus(self, node_id: str, gpu_count: int) -> list[Gpu]:
        """A node that does not answer has none to offer."""
        strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
        probe = self._probe.options(num_cpus=0, max_retries=0, scheduling_strategy=strategy)
        try:
            async with asyncio.timeout(_PROBE_TIMEOUT_S):
                return list(await (await asyncio.to_thread(probe.remote, node_id, gpu_count)))
        except (RayError, TimeoutError) as error:
            print(f"Cannot read the GPUs of the Ray node {node_id}: {error!r}", file=sys.stderr)
            return []

    async def _handle(self, name: str) -> Any:
        if name not in self._handles:
            try:
                self._handles[name] = await asyncio.to_thread(ray.get_actor, name)
            except ValueError:
                raise _Missing from None
        return self._handles[name]


def _status(node: dict[str, Any], free: dict[str, float]) -> NodeStatus:
    """A node that was given no name has its address for one."""
    sizes = [
        round(resources.get(kind, 0) / unit, 6)
        for resources in (node["Resources"], free if node["Alive"] else {})
        for kind, unit in (("CPU", 1), ("GPU", 1), ("memory", _GB))
    ]
    return NodeStatus(node["NodeID"], MachineStatus(node["NodeName"], node["Alive"], *sizes))


async def _answer(driver: Driver, question: Question) -> Reply:
    number = question.number
    try:
        return Reply(number, await getattr(driver, question.method)(*question.arguments))
    except RayTaskError as error:
        if isinstance(error.cause, Unavailable):
            return Reply(number, trouble="unavailable", message=error.cause.message)
        if isinstance(error.cause, SubmeterError):
            return Reply(number, trouble="refused", message=error.cause.message)
        return Reply(number, trouble="fault", message=repr(error.cause))
    except (_Missing, ActorDiedError, ActorUnschedulableError) as error:
        return Reply(
            number, trouble="fault" if getattr(error, "actor_init_failed", False) else "gone", message=str(error)
        )
    except (RayError, OSError) as error:
        return Reply(number, trouble="silent", message=repr(error))
    except Exception as error:
        return Reply(number, trouble="fault", message=repr(error))


async def _serve(address: str, namespace: str, output: BinaryIO) -> None:
    def send(reply: Reply) -> None:
        output.write(msgspec.json.encode(reply) + b"\n")
        output.flush()

    async def respond(line: bytes) -> None:
        send(await _answer(await connecting, msgspec.json.decode(line, type=Question)))

    async def connect() -> Driver:
        try:
            await asyncio.to_thread(
                ray.init, address, namespace=namespace, log_to_driver=False, logging_level=logging.ERROR
            )
        except Exception as error:
            send(Reply(0, trouble="fault", message=" ".join(str(error.__cause__ or error).split())))
            os._exit(1)
        send(Reply(0))
        return Driver()

    questions = asyncio.StreamReader(limit=2**26)
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(questions), sys.stdin)
    async with asyncio.TaskGroup() as tasks:
        connecting = tasks.create_task(connect())
        async for line in questions:
            tasks.create_task(respond(line))
        os._exit(0)  # A call into Ray may never return.


def main(address: str, namespace: str) -> None:
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Ray prints.
    asyncio.run(_serve(address, namespace, output))


if __name__ == "__main__":
    main(*sys.argv[1:])
