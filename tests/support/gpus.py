"""Fake GPUs, and the facts of real-size models."""

import json
from pathlib import Path

from submeter.core.records import Facts
from tests.support.fake_nvml import pynvml


def build_facts(parameters, kv_values_per_token=None, embedding_parameters=None, context_tokens=32_768):
    sizes = {"kv_values_per_token": kv_values_per_token, "embedding_parameters": embedding_parameters}
    origin = {"architecture": "llama", "license": None, "revision": None}
    return Facts(parameters=parameters, context_tokens=context_tokens, **sizes, **origin)


FACTS_BY_SOURCE = {
    "135m": build_facts(134_515_008, 11_520, 28_311_552, 8192),
    "8b": build_facts(8_030_261_248, 65_536, 525_336_576, 131_072),
    "70b": build_facts(70_553_706_496, 163_840, 1_050_673_152, 131_072),
    "minilm": build_facts(22_713_216, context_tokens=256),
    "Qwen/Qwen2.5-1.5B-Instruct": build_facts(1_543_714_304, 14_336, 233_373_696),
    "Qwen/Qwen3-4B-Instruct-2507": build_facts(4_022_468_096, 73_728, 388_956_160, 262_144),
    "Qwen/Qwen2.5-14B-Instruct": build_facts(14_770_033_664, 98_304, 778_567_680),
}


class FakeGpus:
    def __init__(self, directory):
        self._path = directory / "gpus.json"
        self.environment = {"FAKE_GPUS": str(self._path), "PYTHONPATH": str(Path(pynvml.__file__).parent)}
        """Makes another process see them."""
        self.set_gpus()

    def set_gpus(self, *gpus):
        """Each is its memory in GiB, or the fields that `fake_nvml/pynvml.py` reads."""
        staged_path = self._path.with_suffix(".new")
        staged_path.write_text(json.dumps([gpu if isinstance(gpu, dict) else {"total_gb": gpu} for gpu in gpus]))
        staged_path.replace(self._path)

    def patch_inventory(self, monkeypatch):
        """Makes this process see them, with a CUDA build of torch."""
        monkeypatch.setenv("FAKE_GPUS", str(self._path))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr("submeter.runtime.gpus.inventory.pynvml", pynvml)
        monkeypatch.setattr("submeter.runtime.gpus.allocator.POLL_INTERVAL_S", 0.05)
        self.set_torch_version(monkeypatch, "13.0")

    def set_torch_version(self, monkeypatch, cuda_version):
        monkeypatch.setattr("submeter.runtime.gpus.inventory.read_torch_gpu_version", lambda: cuda_version)
