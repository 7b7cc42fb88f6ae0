"""Wires the parts into a server, and runs it."""

import asyncio
import contextlib
import platform
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import Any

import aiohttp
import filelock
import uvicorn

from submeter.api.application import Application
from submeter.api.services import Services
from submeter.console.site import build_console
from submeter.control.board import Board
from submeter.control.chores import every
from submeter.control.fleet import Fleet
from submeter.control.leader import SWEEP_S, Leader
from submeter.control.presence import Presence
from submeter.control.registry import Registry
from submeter.control.starter import set_up
from submeter.control.tuning.jobs import TuningJobs
from submeter.control.tuning.models import CustomModels
from submeter.core.catalog import Catalog
from submeter.core.errors import Conflict
from submeter.core.fleet import Topic
from submeter.core.records import Shape
from submeter.core.specs import DEFAULT_SHAPE
from submeter.gateway.access import Access
from submeter.gateway.cache.responses import ResponseCache
from submeter.gateway.conversations import Conversations
from submeter.gateway.metrics import Metrics
from submeter.gateway.pipeline import Pipeline
from submeter.gateway.pool import Pools
from submeter.gateway.quota import Quota
from submeter.gateway.rates import Rates
from submeter.gateway.sharing import Sharing
from submeter.jobs.batches.queue import Batches
from submeter.jobs.queries import Queries
from submeter.jobs.uploads import Uploads
from submeter.runtime.machine import Machine
from submeter.runtime.opening import open_runtime
from submeter.runtime.workers import Workers
from submeter.settings import Settings
from submeter.store.batches import BatchStore
from submeter.store.conversations import ConversationStore
from submeter.store.database import Database
from submeter.store.demands import DemandStore
from submeter.store.files import FileStore
from submeter.store.gateways import GatewayStore
from submeter.store.holdings import HoldingStore
from submeter.store.ledger import Ledger
from submeter.store.notices import NoticeStore
from submeter.store.pairing import pair
from submeter.store.records import RecordStore
from submeter.store.replies import ReplyStore
from submeter.store.responses import ResponseStore
from submeter.store.tuning import TuningStore

SHUTDOWN_GRACE_S = 20
KEEP_ALIVE_S = 75
"""Longer than clients and proxies keep an idle connection, so that it is they who close it."""


@contextlib.asynccontextmanager
async def running(
    settings: Settings,
    config: dict[str, Any] | None = None,
    model: str | None = None,
    clock: Callable[[], float] = time.time,
) -> AsyncIterator[Services]:
    """Everything but HTTP. An empty database with no config gets the starter."""
    async with contextlib.AsyncExitStack() as stack:
        enter, first, me = stack.enter_async_context, not settings.worker, secrets.token_hex(8)
        if first:
            stack.enter_context(data_folder(settings))

        # What is stored.
        database = stack.enter_context(contextlib.closing(Database(settings.database_url)))
        gateways = GatewayStore(database, me, f"{platform.node()}:{settings.data_dir}")
        files = FileStore(database, settings.files_url, settings.data_dir / "scratch" / str(settings.worker), clock)
        installation = await pair(database, files)
        if first:
            await gateways.clear_seat(every=database.local)
        ledger, jobs, demands = Ledger(database, me, clock), TuningStore(database), DemandStore(database, clock)
        replies = ReplyStore(database, settings.response_cache_bytes, clock)
        histories, responses = ConversationStore(database, me, clock), ResponseStore(database, clock)

        # A request's path.
        catalog, pools, rates = Catalog(), Pools(settings.public_environment), Rates()
        access, metrics = Access(catalog, settings.operator_key(), clock), Metrics(settings, clock)
        cache, conversations = ResponseCache(replies, access, pools), Conversations(histories, responses)
        pipeline = Pipeline(access, rates, conversations, cache, Quota(ledger, metrics), pools, files)
        stack.push_async_callback(pools.close)

        # The other gateways.
        alone = database.local and settings.workers == 1
        fleet = Fleet(gateways, NoticeStore(database, clock), alone=alone, standing=first)
        bars = {"HF_HUB_DISABLE_PROGRESS_BARS": "1"} if settings.json_logs else {}  # They would break the log's lines.
        workers = Workers(settings.cache_dir, bars | settings.public_environment, Machine(settings.environment))
        registry = Registry(catalog, RecordStore(database), workers.describe, fleet.spread, clock)
        board, sharing = Board(catalog, fleet, pools.publish), Sharing(catalog, pools, rates, clock)
        registry.observers.append(board.refresh)
        fleet.listeners |= {Topic.CLUSTER: board.hear, Topic.PURGE: lambda tenant_id, _: replies.forget(tenant_id)}

        # Jobs, and what the leader does.
        uploads = Uploads(files, clock)
        batches = Batches(BatchStore(database, me), files, pipeline, registry.catch_up, clock)
        session = await enter(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)))
        runtime = partial(open_runtime, workers, session, settings.ray_address, installation, fleet.may_act)
        models = CustomModels(registry, files, jobs, clock)
        tuning = TuningJobs(jobs, models, registry, fleet, workers, clock)
        sweeps = [keeper.sweep for keeper in (replies, histories, responses, files, batches.store, jobs, models)]
        leader = Leader(
            fleet=fleet,
            registry=registry,
            board=board,
            traffic=sharing,
            open_runtime=runtime,
            holdings=HoldingStore(database, me),
            demands=demands,
            tuning=tuning,
            sweeps=sweeps,
            local=not settings.ray_address,
            clock=clock,
        )

        await registry.catch_up()
        if first:
            shape, gpus = None, []
            if not catalog.find(Shape, DEFAULT_SHAPE):
                async with runtime() as machines:
                    shape = await machines.default_shape()
                    gpus = await machines.list_gpus() if config is None and not model else []
            plan = partial(
                set_up, shape=shape, gpus=gpus, config=config, model=model, operator_key=settings.operator_key()
            )
            await registry.edit("starter" if config is None else "config", plan)
        await enter(fleet.joined(Presence(registry, board, sharing.tell, sharing.hear, clock())))
        await board.read()
        for part in (ledger.running(), leader.standing_by(), batches.running()):
            await enter(part)
        for chore in (batches.tend, conversations.tidy):
            await enter(every(1, chore, time.monotonic))
        await enter(every(SWEEP_S, replies.expire, clock))
        yield Services(
            catalog=catalog,
            access=access,
            pipeline=pipeline,
            uploads=uploads,
            batches=batches,
            queries=Queries(pipeline, uploads, batches, clock),
            tuning=tuning,
            registry=registry,
            fleet=fleet,
            demands=demands,
            database=database,
            metrics=metrics,
            settings=settings,
            clock=clock,
        )


@contextlib.contextmanager
def data_folder(settings: Settings) -> Iterator[None]:
    settings.data_dir.mkdir(0o700, parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(settings.data_dir / "lock", blocking=False).acquire()
    except filelock.Timeout:
        raise Conflict(f"Another server is using {settings.data_dir}. Stop it, or give --data-dir.") from None
    with lock:
        yield


class _Server(uvicorn.Server):
    def capture_signals(self) -> Any:
        """The caller owns them, so that one handler covers start-up, serving and shutdown."""
        return contextlib.nullcontext()


@contextlib.asynccontextmanager
async def listening(services: Services, listener: socket.socket) -> AsyncIterator[None]:
    """Serves HTTP. On the way out, requests under way get time to finish."""
    config = uvicorn.Config(
        application := Application(services, build_console()),
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=SHUTDOWN_GRACE_S,
    )
    server = _Server(config)
    async with application.running():
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield
        finally:
            server.should_exit = True
            await serving
            if cut_short := server.server_state.tasks:  # They settle as they unwind.
                await asyncio.wait(cut_short, timeout=5)


def local_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
