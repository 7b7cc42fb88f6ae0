"""`--workers`, on SQLite."""

import asyncio
import os
import signal

import psutil

from tests.support.site import as_command, config_for, eventually, remote
from tests.support.upstream import words


async def test_workers_share_the_allowance_are_replaced_and_end_with_the_server(tmp_path, upstream):
    async with as_command(tmp_path, config_for(remote(upstream)), "--workers", "2") as site:

        async def sibling(other_than=None):
            listed = (await site.operator.ok("GET", "/admin/gateways"))["data"]
            assert [each["pid"] for each in listed if each["leader"]] == [site.process.pid]
            return next((each["pid"] for each in listed if each["pid"] not in (site.process.pid, other_than)), None)

        first = await eventually(sibling)
        team, gate = await site.tenant(daily_tokens=1000), asyncio.Event()
        upstream.script = lambda body: [gate, *words(body)]
        calls = [asyncio.create_task(team.chat(max_tokens=40)) for _ in range(200)]
        await eventually(lambda: sum(call.done() for call in calls) + upstream.open == 200)
        gate.set()
        assert sorted(answer.status for answer in await asyncio.gather(*calls)) == [200] * 25 + [429] * 175
        assert await team.quota() == (1000, 0)

        os.kill(first, signal.SIGKILL)
        await eventually(lambda: not psutil.pid_exists(first))
        second = psutil.Process(await eventually(lambda: sibling(first)))
        site.process.kill()
        await eventually(lambda: not second.is_running() or second.status() == psutil.STATUS_ZOMBIE)
