import subprocess
from types import SimpleNamespace

import pytest

from submeter.runtime.gpus.foreign_memory import ForeignMemoryTracker
from submeter.runtime.gpus.inventory import GpuInventory
from submeter.runtime.gpus.resources import Gpu


@pytest.mark.parametrize(
    ("visible_devices", "expected"),
    [
        (None, [("0", 16), ("1", 24), ("2", 80)]),
        ("2, 0", [("2", 80), ("0", 16)]),
        ("GPU-1a,GPU-2abc", [("GPU-1abc", 24), ("GPU-2abc", 80)]),
        ("1,-1,2", [("1", 24)]),
        ("1,7,2", [("1", 24)]),
        ("GPU-", []),
        ("", []),
    ],
)
def test_visible_devices_are_parsed_as_in_cuda(fake_gpus, visible_devices, expected):
    fake_gpus.set_gpus(16, 24, 80)
    environment = {} if visible_devices is None else {"CUDA_VISIBLE_DEVICES": visible_devices}
    assert [(gpu.id, gpu.total_gb) for gpu in GpuInventory(environment).read_gpus()] == expected


def test_indexes_of_mixed_gpus_follow_the_cuda_order(fake_gpus, monkeypatch):
    fake_gpus.set_gpus({"total_gb": 16, "name": "T4"}, 80)
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout="GPU-1abc\nGPU-0abc\n"))
    assert GpuInventory({}).gpu_ids == ("1", "0")
    assert GpuInventory({"CUDA_VISIBLE_DEVICES": "0"}).gpu_ids == ("1",)
    assert GpuInventory({"CUDA_VISIBLE_DEVICES": "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}).gpu_ids == ("0",)


@pytest.mark.parametrize(
    ("torch_version", "capability", "expected"),
    [("13.0", [8, 0], True), ("13.0", [7, 5], False), ("14.0", [9, 0], False), (None, [9, 0], False)],
)
def test_the_kernels_need_a_recent_gpu_and_driver(fake_gpus, monkeypatch, torch_version, capability, expected):
    fake_gpus.set_gpus({"total_gb": 80, "capability": capability})
    fake_gpus.set_torch_version(monkeypatch, torch_version)
    assert GpuInventory({}).read_gpus()[0].runs_kernels == expected


def test_foreign_memory_is_tracked_without_matching_pids():
    tracker = ForeignMemoryTracker()

    def measure_foreign_gb(allocated_gb, **used_gb_by_pid):
        gpu = Gpu("0", 80, sum(used_gb_by_pid.values()), used_gb_by_pid)
        return tracker.annotate_gpu(gpu, allocated_gb).foreign_gb

    assert measure_foreign_gb(None, notebook=20) == 20
    assert measure_foreign_gb(40, notebook=20, replica=5) == 20
    assert measure_foreign_gb(40, replica=39) == 0
    assert measure_foreign_gb(40, replica=40, later_notebook=10) == 10
    assert measure_foreign_gb(None, adopted_replica=40) == 40
    tracker.discard_baselines([("", "0")])
    assert measure_foreign_gb(40, adopted_replica=40) == 0
