"""Stands in for nvidia-ml-py. The JSON file that `FAKE_GPUS` names lists the GPUs, and is read at each call."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

GIB = 2**30
RESERVED_BYTES = GIB // 2
nvmlMemory_v2 = 2


class NVMLError(Exception):
    pass


def _read_gpus():
    defaults = {"name": "H100", "capability": [9, 0], "processes": {}}
    gpus = json.loads(Path(os.environ["FAKE_GPUS"]).read_text())
    return [defaults | {"uuid": f"GPU-{index}abc"} | gpu for index, gpu in enumerate(gpus)]


def nvmlInit():
    pass


def nvmlShutdown():
    pass


def nvmlSystemGetCudaDriverVersion_v2():
    return 13020


def nvmlDeviceGetCount():
    return len(_read_gpus())


def nvmlDeviceGetHandleByIndex(index):
    return _read_gpus()[index]


def nvmlDeviceGetHandleByUUID(uuid):
    return next(gpu for gpu in _read_gpus() if gpu["uuid"] == uuid)


def nvmlDeviceGetUUID(gpu):
    return gpu["uuid"]


def nvmlDeviceGetName(gpu):
    return gpu["name"]


def nvmlDeviceGetCudaComputeCapability(gpu):
    return gpu["capability"]


def nvmlDeviceGetMemoryInfo(gpu, version):
    if gpu["total_gb"] is None:
        raise NVMLError("Not Supported")
    used_bytes = GIB * sum(gpu["processes"].values())
    return SimpleNamespace(total=GIB * gpu["total_gb"] + RESERVED_BYTES, reserved=RESERVED_BYTES, used=used_bytes)


def nvmlDeviceGetComputeRunningProcesses(gpu):
    return [SimpleNamespace(pid=int(pid), usedGpuMemory=GIB * used_gb) for pid, used_gb in gpu["processes"].items()]
