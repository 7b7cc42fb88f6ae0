import importlib.util
import sys

import pytest

from submeter.core.errors import Unavailable
from submeter.settings import Settings


@pytest.mark.parametrize("name", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
@pytest.mark.parametrize(("value", "expected"), [("1500000000", "3600"), ("300", "300"), ("", ""), ("ten", "ten")])
def test_hub_timeouts_are_clamped_for_workers_and_engines(tmp_path, name, value, expected):
    assert Settings(tmp_path, tmp_path, {name: value}).public_environment == {name: expected}


def test_ray_address_names_the_supported_python_version(tmp_path, monkeypatch):
    settings = Settings(tmp_path, tmp_path, {"SUBMETER_RAY_ADDRESS": "127.0.0.1:6379"})
    with monkeypatch.context() as patch, pytest.raises(Unavailable, match=r"`cluster` extra on Python 3\.14"):
        patch.setattr(sys, "version_info", (3, 15, 0))
        patch.setattr(importlib.util, "find_spec", lambda name: None)
        _ = settings.ray_address
