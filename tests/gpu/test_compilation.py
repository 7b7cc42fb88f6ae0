import json
import os
import re
import subprocess
import sys
from pathlib import Path

from submeter.engine.gpu import kernels

CAPABILITIES = (80, 89, 90, 100)


def test_every_kernel_compiles_and_fits_each_card(pytestconfig):
    """In another process, since Triton cannot compile once it has been imported as an interpreter."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(pytestconfig.cache.mkdir("triton"))}
    environment |= {"DISABLE_PTXAS_OPT": "1", "TRITON_DISABLE_LINE_INFO": "1"}  # Neither changes what is asserted.
    command = [sys.executable, "-m", "tests.gpu.compile_kernels", *map(str, CAPABILITIES)]
    output = subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2], text=True)
    reports = [json.loads(line) for line in output.splitlines()]
    sources = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
    names = re.findall(r"^def (_\w+_kernel)\(", sources, re.MULTILINE)
    assert {(each["capability"], each["name"]) for each in reports} == {(c, n) for c in CAPABILITIES for n in names}
    assert [each for each in reports if each["spare_shared_bytes"] < 0] == []
    products = ("_matmul_kernel", "_shrink_kernel", "_attention_kernel")
    assert all(each["uses_tensor_cores"] for each in reports if each["name"] in products)
