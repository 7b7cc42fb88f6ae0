import json
import subprocess
import sys

import pytest
import torch

from submeter.core.errors import InvalidRequest
from submeter.engine.gpu.memory import report_out_of_memory
from tests.gpu.support import requires_gpu
from tests.support.models import tiny_model

ALLOCATE_PAST_BUDGET = """
import torch
from submeter.engine.gpu.memory import limit_gpu_memory, report_out_of_memory
limit_bytes = limit_gpu_memory("cuda", 2)
within_budget = torch.ones(limit_bytes // 2, dtype=torch.uint8, device="cuda")
with report_out_of_memory("cuda"):
    torch.ones(limit_bytes, dtype=torch.uint8, device="cuda")
"""


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA out of memory."), RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")]
)
def test_running_out_of_memory_names_the_setting(error):
    with pytest.raises(InvalidRequest, match=r"ran out of GPU memory .* `gpu_memory_gb`"), report_out_of_memory("cuda"):
        raise error


@requires_gpu
def test_a_process_cannot_allocate_past_its_budget():
    result = subprocess.run([sys.executable, "-c", ALLOCATE_PAST_BUDGET], capture_output=True, text=True)
    assert "ran out of GPU memory after it had allocated 0.5 GiB" in result.stderr


@requires_gpu
def test_a_worker_whose_model_does_not_fit_fails_with_the_sizes(tmp_path):
    tiny_model(tmp_path)
    spec = {"source": str(tmp_path), "revision": None, "secret": "", "cache_dir": str(tmp_path), "gpu_memory_gb": 1.1}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", "submeter.engine", "serve"], **pipes) as worker:
        print(json.dumps(spec), file=worker.stdin, flush=True)
        assert "does not fit in the 0.1 GiB" in json.loads(worker.stdout.readline())["reason"]
