#!/bin/sh
# Rewrites constraints.txt from a fresh install of the dependencies that pyproject.toml allows. Argument: torch's version.
set -e
{
    echo "# Written by scripts/pin.sh."
    .venv/bin/pip install --quiet --dry-run --ignore-installed --report - "torch==${1:?give the version of torch}" '.[dev]' |
        .venv/bin/python -c '
import json, sys
for package in (entry["metadata"] for entry in json.load(sys.stdin)["install"]):
    if not package["name"].startswith(("submeter", "nvidia", "cuda", "triton")):
        print(package["name"].lower().replace("_", "-"), package["version"].split("+")[0], sep="==")' | sort
} >constraints.new
mv constraints.new constraints.txt
