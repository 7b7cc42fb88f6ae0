"""`python -m tests.conformance PATH [PYTEST OPTIONS]` checks every /v1 route against OpenAI's schema at PATH."""

import argparse
import os
from pathlib import Path

import pytest

parser = argparse.ArgumentParser("python -m tests.conformance", description=__doc__)
parser.add_argument("schema", type=Path, help="OpenAI's openapi.yml")
arguments, options = parser.parse_known_args()
if not arguments.schema.is_file():
    parser.error(f"{arguments.schema} is not a file")
os.environ["OPENAI_SCHEMA"] = str(arguments.schema.resolve())
raise SystemExit(pytest.main([str(Path(__file__).parent), *options]))
