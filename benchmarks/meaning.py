"""`submeter cache evaluate` on the even lines of each file."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import servers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path, nargs="+", help="JSONL with a, b and same")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    options = parser.parse_args()
    with servers.submeter({"source": options.model, "kind": "embedding"}) as server:
        command = [sys.executable, "-m", "submeter", "--url", server.url, "--key", server.key, "cache", "evaluate"]
        for path in options.pairs:
            with tempfile.NamedTemporaryFile("wb", suffix=".jsonl") as half:
                half.writelines(path.read_bytes().splitlines(keepends=True)[1::2])
                half.flush()
                print(path.name, flush=True)
                subprocess.run([*command, half.name], check=True)


if __name__ == "__main__":
    main()
