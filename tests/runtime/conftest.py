import pytest

from tests.support.gpus import FakeGpus
from tests.support.journal import StandIn


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    monkeypatch.setenv("JOURNAL", str((made := StandIn(tmp_path)).journal))
    return made


@pytest.fixture
def fake_gpus(tmp_path, monkeypatch):
    (gpus := FakeGpus(tmp_path)).patch_inventory(monkeypatch)
    return gpus
