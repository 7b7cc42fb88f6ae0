"""What the leader posts for the other gateways: clusters at once, and machines and logs every few seconds."""

import asyncio
import contextlib
import platform
from collections.abc import Mapping
from functools import partial

import msgspec

from submeter.control.board import Post
from submeter.control.fleet import Fleet
from submeter.control.reconciler import Reconciler
from submeter.core.errors import Unavailable
from submeter.core.fleet import Topic
from submeter.core.status import ClusterStatus
from submeter.runtime.interface import Runtime
from submeter.store.gateways import check_leads


class Bulletin:
    def __init__(self, fleet: Fleet, inherited: Mapping[str, ClusterStatus], *, local: bool) -> None:
        self._fleet, self._host = fleet, platform.node() if local else None
        self._posted: dict[Topic, dict[str, bytes]] = {Topic.CLUSTER: dict.fromkeys(inherited, b"")}
        self._changed = asyncio.Event()

    def observe(self, *_: object) -> None:
        self._changed.set()

    async def keep_posting(self, reconciler: Reconciler) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            try:
                await self.post_clusters(reconciler)
            except Unavailable:
                self._changed.set()
                await self._fleet.next_beat()

    async def post_clusters(self, reconciler: Reconciler) -> None:
        statuses = reconciler.statuses()
        ended = dict.fromkeys(self._posted[Topic.CLUSTER], ClusterStatus())
        posts = {name: Post(status, self._fleet.store.me, self._host) for name, status in (ended | statuses).items()}
        await self._post(Topic.CLUSTER, {name: msgspec.json.encode(post) for name, post in posts.items()})
        self._posted[Topic.CLUSTER] = {name: self._posted[Topic.CLUSTER][name] for name in statuses}

    async def post_details(self, reconciler: Reconciler, runtime: Runtime) -> None:
        await self._post(Topic.LOG, {name: text.encode(errors="replace") for name, text in reconciler.logs().items()})
        with contextlib.suppress(Unavailable):
            await self._post(Topic.MACHINES, {"": msgspec.json.encode(await runtime.machines())})

    async def _post(self, topic: Topic, bodies: dict[str, bytes]) -> None:
        known = self._posted.get(topic, {})
        if changed := {name: body for name, body in bodies.items() if body != known.get(name)}:
            self._posted[topic] = known | dict.fromkeys(changed, b"")  # It may land although it fails.
            leads = partial(check_leads, gateway=self._fleet.store.me)
            await self._fleet.notices.post(topic, changed, quiet=topic != Topic.CLUSTER, check=leads)
        self._posted[topic] = bodies
