"""A runtime and its reconciler, without the rest of a server."""

import asyncio
import contextlib
import os
import secrets
from functools import partial

import aiohttp
import msgspec

from submeter.control.config import apply_config
from submeter.control.draft import Draft
from submeter.control.reconciler import Reconciler
from submeter.core.catalog import Catalog
from submeter.core.records import Cluster, Facts
from submeter.core.requests import ChatRequest
from submeter.core.status import ClusterStatus, Pulse, State
from submeter.gateway.link import Link
from submeter.runtime.machine import Machine
from submeter.runtime.opening import open_runtime
from submeter.runtime.workers import Workers
from tests.support.site import HELLO, eventually

FACTS = Facts(architecture="llama", parameters=1, context_tokens=4096, license=None, revision=None)
"""With these, a model that a stand-in plays takes adapters."""


async def said(address, adapter, link=None):
    """Through a link of its own, unless one is given."""
    request = ChatRequest(model="base", messages=HELLO, max_tokens=2, temperature=0, adapter=adapter)
    async with contextlib.AsyncExitStack() as stack:
        if not link:
            stack.push_async_callback((link := Link(address)).close)
        return "".join([piece.text async for chunk in link.stream(request) for piece in chunk.pieces])


class Installation:
    """What its leaders share."""

    def __init__(self, cache_dir, ray_address=None, **environment):
        self.environment = os.environ | environment
        self.workers = Workers(cache_dir, self.environment, Machine(self.environment))
        self.ray_address, self.id = ray_address, secrets.token_hex(4)
        self.catalog, self.published, self.pulse = Catalog(), b"{}", Pulse()
        self.facts = {}

    def configure(self, **config):
        draft = Draft(self.catalog, self.facts, 0)
        apply_config(draft, {"shapes": [{"name": "default"}], **config}, prune=True)
        self.catalog.apply(draft.changes)

    @contextlib.asynccontextmanager
    async def leader(self):
        async with (
            aiohttp.ClientSession() as session,
            open_runtime(self.workers, session, self.ray_address, self.id, partial(asyncio.sleep, 0)) as runtime,
        ):
            leader = Leader(self, runtime, session)
            try:
                leader.reconciler.reconcile()
                yield leader
            finally:
                await leader.reconciler.close()


class Leader:
    def __init__(self, installation, runtime, session):
        self.installation, self.runtime, self.session, self.seen = installation, runtime, session, []
        inherited = msgspec.json.decode(installation.published, type=dict[str, ClusterStatus])
        observers = [lambda cluster, status: self.seen.append((cluster.name, status))]
        self.reconciler = Reconciler(
            installation.catalog, runtime, observers, inherited, lambda _: installation.pulse, lambda: 0
        )

    def configure(self, **config):
        self.installation.configure(**config)
        self.reconciler.reconcile()

    def status(self, name):
        return self.reconciler.status(self.installation.catalog.search(Cluster, name))

    async def ready(self, name, count=1):
        def enough():
            status = self.status(name)
            assert not status.count(State.FAILED), status.reason
            return status.in_service == count and status.replicas

        return await eventually(enough)

    def die(self):
        self.installation.published = msgspec.json.encode(self.reconciler.statuses())
        self.runtime.let_go()
