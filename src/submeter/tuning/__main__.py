"""A training process. `core/tuning.py` describes how the server talks to it."""

import sys

import msgspec
from huggingface_hub.utils.tqdm import disable_progress_bars

from submeter.core.errors import SubmeterError
from submeter.core.requests import parse
from submeter.core.tuning import Checked, Event, Failed, TuningSpec
from submeter.engine.server.parent_watchdog import start_parent_watchdog
from submeter.tuning.job import Job


def _report(message: Checked | Event) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(message) + b"\n")
    sys.stdout.buffer.flush()


def main(command: str) -> None:
    disable_progress_bars()
    try:
        spec = parse(sys.stdin.buffer.readline(), TuningSpec)
        if command == "check":
            _report(Job.read(spec).summary())
        else:
            start_parent_watchdog()
            from submeter.tuning.training import train  # `check` does without torch.

            for event in train(Job.read(spec)):
                _report(event)
    except SubmeterError as error:
        _report(Failed(error.message, error.code, error.param))
    except Exception as error:
        _report(Failed(f"{type(error).__name__}: {error}"))
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
