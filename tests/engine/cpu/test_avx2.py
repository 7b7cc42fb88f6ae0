import os
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite.binding import get_host_cpu_features

HAS_MORE_THAN_AVX2 = any(map(get_host_cpu_features().get, ("avx512bw", "avxvnni")))


@pytest.mark.skipif(not HAS_MORE_THAN_AVX2, reason="not x86, or the other tests already run the AVX2 kernels")
def test_the_kernels_are_correct_with_only_avx2():
    environment = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    path = Path(__file__).with_name("test_eager_runner.py")
    tests = [
        f"{path}::test_exact_precision_equals_transformers[qwen3-kernels]",
        f"{path}::test_int8_is_close_and_independent_of_the_batch[qwen3]",
    ]
    command = [sys.executable, "-m", "pytest", "-q", "-n", "0", *tests]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "2 passed" in result.stdout, result.stdout + result.stderr
