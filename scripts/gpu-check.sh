#!/bin/sh
# Runs the GPU tests, then the GPU benchmark with this script's arguments. PYTHON needs only the workers' packages,
# pytest-xdist and sentence-transformers, so it may be a CUDA image's own.
set -eu
cd "$(dirname "$0")/.."
python=${PYTHON:-.venv/bin/python}
export PYTHONPATH="$PWD/src${PYTHONPATH:+:$PYTHONPATH}" HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1
export TRITON_CACHE_DIR="${TRITON_CACHE_DIR:-$PWD/.triton_cache}"
"$python" -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "This needs a GPU and a CUDA build of torch.")'
"$python" -m pytest --quiet --numprocesses auto --maxprocesses 16 --ignore tests/gpu/test_compilation.py tests/gpu || status=$?
"$python" -m benchmarks.gpu "$@"
exit "${status:-0}"
