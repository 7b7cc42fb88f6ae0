"""Delays the start of other replicas on a GPU while vLLM starts there, and the reverse.

vLLM sizes its cache from the change in the GPU's free memory as it loads, so it would count a neighbour's allocations
as its own. File locks work among the Ray actors of a node too.
"""

import asyncio
import contextlib
import fcntl
import logging
import platform
import time
from collections.abc import AsyncIterator
from pathlib import Path

_POLL_INTERVAL_S = 0.1
_LOCK_TIMEOUT_S = 120
"""A holder may be downloading weights for an hour, so after this timeout a start proceeds without the lock."""

log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def lock_gpus_for_start(cache_dir: Path, gpu_ids: tuple[str, ...], *, exclusive: bool) -> AsyncIterator[None]:
    deadline = time.monotonic() + _LOCK_TIMEOUT_S
    with contextlib.ExitStack() as stack:
        for gpu_id in sorted(gpu_ids):
            path = cache_dir / f"gpu-locks-{platform.node()}" / gpu_id.replace("/", "-")
            path.parent.mkdir(parents=True, exist_ok=True)
            lock_file = stack.enter_context(path.open("ab"))
            while True:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock_file, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
                    break
                if time.monotonic() >= deadline:
                    log.warning(
                        "The start lock of GPU %s timed out after %g seconds. Starting without it.",
                        gpu_id,
                        _LOCK_TIMEOUT_S,
                    )
                    break
                await asyncio.sleep(_POLL_INTERVAL_S)
        yield
