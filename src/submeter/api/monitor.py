"""Tells the metrics, the log and the traces of each request that has ended."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from submeter.api.exchange import Exchange
from submeter.api.metrics import queues
from submeter.api.services import Services
from submeter.control.chores import every
from submeter.core.errors import missing_extra
from submeter.logs import RequestLog

if TYPE_CHECKING:
    from submeter.api.traces import Traces

PUBLISH_S = 1
CLIENT_LEFT = 499
_POLLED = frozenset({"/health", "/ready", "/metrics"})

log = logging.getLogger(__name__)


class Monitor:
    def __init__(self, services: Services) -> None:
        self._services, self._log = services, RequestLog(services.settings)
        self._traces = _traces() if services.settings.traces else None

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self._log.flush)
            if self._traces:
                stack.push_async_callback(asyncio.to_thread, self._traces.close)
            if self._services.metrics.shared:
                stack.push_async_callback(self._publish)
                await stack.enter_async_context(every(PUBLISH_S, self._publish, self._services.clock))
            yield

    def note(self, exchange: Exchange) -> None:
        exchange.ended = True
        caller, status, code = exchange.caller, exchange.status or CLIENT_LEFT, exchange.code
        if exchange.handler == "console" or (exchange.scope["path"] in _POLLED and code in (None, "not_ready")):
            return
        if code:
            self._services.metrics.count_error(caller.tenant.id if caller else "", status, code)
        trace_id = self._traces.add(exchange) if self._traces else None
        if not self._log.enabled:
            return
        line: dict[str, Any] = {
            "request_id": exchange.id,
            "method": exchange.scope["method"],
            "route": exchange.route,
            "status": status,
            "ms": round(exchange.elapsed_s * 1000, 1),
            "caller": str(caller) if caller else None,
        }
        if code:
            line["code"] = code
        if entry := exchange.call and exchange.call.entry:
            line["endpoint"], line["outcome"], line["cache"] = entry.endpoint, entry.outcome, entry.cache
            line["prompt_tokens"], line["completion_tokens"] = entry.prompt_tokens, entry.completion_tokens
        if trace_id:
            line["trace_id"] = trace_id
        self._log.add(line)

    async def _publish(self) -> None:
        self._services.metrics.publish(queues(self._services))


def _traces() -> Traces | None:
    try:
        from submeter.api.traces import Traces
    except ImportError:  # A platform may set the variables for all its programs, so this is no reason to stop.
        log.warning("No traces are sent. %s", missing_extra("otel", "OpenTelemetry").message)
        return None
    return Traces()
