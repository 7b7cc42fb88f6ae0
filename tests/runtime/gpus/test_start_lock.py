import asyncio
import time

import pytest

from submeter.runtime.gpus import start_lock


@pytest.mark.parametrize("holder_is_exclusive", [False, True])
async def test_a_start_proceeds_after_the_lock_timeout(tmp_path, monkeypatch, holder_is_exclusive):
    monkeypatch.setattr(start_lock, "_LOCK_TIMEOUT_S", 0.2)
    async with asyncio.timeout(30), start_lock.lock_gpus_for_start(tmp_path, ("0",), exclusive=holder_is_exclusive):
        start_time = time.monotonic()
        async with start_lock.lock_gpus_for_start(tmp_path, ("0",), exclusive=not holder_is_exclusive):
            assert time.monotonic() - start_time >= 0.2
