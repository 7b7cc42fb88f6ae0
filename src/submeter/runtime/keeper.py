"""Stands between the server and a program that knows nothing of it, so that the program cannot outlive the server.

It reads the command as one JSON line from standard input. When that closes, or the program ends, it kills all that
the program started, and exits with the status that a shell would report.
"""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
import time

import psutil

GRACE_S = 3
_SET_DEATH_SIGNAL, _ADOPT_ORPHANS = 1, 36


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))


def _end_with_server(program: subprocess.Popen[bytes]) -> None:
    os.read(sys.stdin.fileno(), 1)
    program.terminate()
    time.sleep(GRACE_S)
    program.kill()


def _kill_descendants() -> None:
    """One may start another meanwhile."""
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)


def main() -> None:
    command = json.loads(sys.stdin.readline())
    _prctl(_ADOPT_ORPHANS, 1)
    try:
        program = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, preexec_fn=lambda: _prctl(_SET_DEATH_SIGNAL, signal.SIGKILL)
        )
    except OSError as error:
        sys.exit(f"Cannot run {command[0]}: {error.strerror}. Install it, or give its path in the model's `command`.")
    signal.signal(signal.SIGTERM, lambda *_: program.terminate())
    threading.Thread(target=_end_with_server, args=[program], daemon=True).start()
    status = program.wait()
    _kill_descendants()
    sys.exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    main()
