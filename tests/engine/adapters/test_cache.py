import shutil
from types import SimpleNamespace

import pytest

from submeter.core.errors import InvalidRequest
from submeter.engine.adapters.cache import AdapterCache
from submeter.engine.models.config import ModelConfig
from tests.engine.adapters.test_adapter_files import MODEL_CONFIG, PEFT_CONFIG, encode_lora, write_adapter
from tests.support.fake_runner import FakeAdapter, make_limits


@pytest.fixture
def location(tmp_path):
    (directory := tmp_path / "adapter").mkdir()
    return str(write_adapter(directory, encode_lora(), PEFT_CONFIG))


def make_cache(cache_dir, page_count):
    runner = SimpleNamespace(limits=make_limits(adapter_pages=4), prepare_adapter=lambda _: FakeAdapter(page_count))
    return AdapterCache(runner, ModelConfig.from_dict(MODEL_CONFIG), cache_dir)


async def test_an_adapter_is_loaded_once_and_evicted_when_it_is_deleted(tmp_path, location):
    cache = make_cache(tmp_path, page_count=4)
    adapter = await cache.get_adapter(location)
    cache.evict_idle_adapters()
    assert await cache.get_adapter(location) is adapter
    shutil.rmtree(location)
    cache.evict_idle_adapters()
    with pytest.raises(InvalidRequest, match="missing"):
        await cache.get_adapter(location)


async def test_an_adapter_that_no_batch_could_hold_is_refused(tmp_path, location):
    with pytest.raises(InvalidRequest, match="needs 5 pages"):
        await make_cache(tmp_path, page_count=5).get_adapter(location)
