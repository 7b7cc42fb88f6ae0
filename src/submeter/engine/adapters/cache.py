"""A worker's loaded adapters. Each is loaded by the first request for it, and evicted when it is idle."""

import asyncio
import time
from pathlib import Path

from submeter.core.adapter_cache import local_adapter
from submeter.core.filesystems import is_url
from submeter.engine.adapters.peft_config import InvalidAdapter
from submeter.engine.adapters.peft_loader import load_adapter
from submeter.engine.core.model_runner import ModelRunner
from submeter.engine.core.sequence import PreparedAdapter
from submeter.engine.models.config import ModelConfig

IDLE_TIMEOUT_S = 600
MAX_ADAPTERS = 64


class AdapterCache:
    """A sequence holds its own reference to its adapter, so an eviction never has to wait for one."""

    def __init__(self, runner: ModelRunner, config: ModelConfig, cache_dir: Path) -> None:
        self._runner, self._config, self._cache_dir = runner, config, cache_dir
        self._entries: dict[str, tuple[float, asyncio.Future[PreparedAdapter]]] = {}
        """By location, with the time of the last use. The least recently used is first."""

    async def get_adapter(self, location: str) -> PreparedAdapter:
        """`location` is the adapter's directory or URL."""
        entry = self._entries.pop(location, None)
        future = entry[1] if entry else asyncio.ensure_future(asyncio.to_thread(self._load_adapter, location))
        self._entries[location] = time.monotonic(), future
        try:
            return await asyncio.shield(future)
        except Exception:
            self._entries.pop(location, None)
            raise

    def evict_idle_adapters(self) -> None:
        for recency, (location, (last_used_at, _)) in enumerate(reversed(list(self._entries.items()))):
            is_deleted = not (is_url(location) or Path(location).exists())
            if recency >= MAX_ADAPTERS or time.monotonic() - last_used_at > IDLE_TIMEOUT_S or is_deleted:
                del self._entries[location]

    def _load_adapter(self, location: str) -> PreparedAdapter:
        adapter = self._runner.prepare_adapter(load_adapter(local_adapter(location, self._cache_dir), self._config))
        if adapter.page_count > (page_limit := self._runner.limits.adapter_pages):  # It could never be scheduled.
            cause = f"it needs {adapter.page_count} pages of adapter memory, and this replica has {page_limit}"
            raise InvalidAdapter(cause, "Train it with a lower `r`.")
        return adapter
