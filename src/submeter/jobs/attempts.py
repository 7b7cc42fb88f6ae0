"""Sends a job's request down the pipeline when its cluster has room, and again if that can help."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from submeter.core.errors import SubmeterError, Unavailable
from submeter.core.replies import Chunk
from submeter.core.requests import EmbeddingRequest, Request
from submeter.gateway.call import Call
from submeter.gateway.pipeline import Pipeline

RETRY_PAUSES_S = (0.2, 1, 4)

log = logging.getLogger(__name__)


async def send(
    pipeline: Pipeline, new_call: Callable[[], Call], request: Request | EmbeddingRequest
) -> tuple[Call, Chunk]:
    """Raises only `SubmeterError`."""
    pauses = iter(RETRY_PAUSES_S)
    while True:
        try:
            pool = pipeline.pools[pipeline.access.route((call := new_call()).caller, request.model).cluster.id]
            async with pool.spare_slot(call.caller.tenant, request) if call.background else contextlib.nullcontext():
                return (call := new_call()), await pipeline.whole(call, request)  # The wait may have been long.
        except SubmeterError as error:
            if error.retry_after_s is None or isinstance(error, Unavailable) or not (pause_s := next(pauses, 0)):
                raise
            await asyncio.sleep(pause_s)
        except Exception:
            log.exception("A job's request failed")
            raise SubmeterError("The server failed. Its log has the details.", code="internal_error") from None
