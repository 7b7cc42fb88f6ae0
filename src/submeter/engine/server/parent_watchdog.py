"""Terminates a worker process when the server that started it exits."""

import multiprocessing
import os
import sys
import threading


def start_parent_watchdog() -> None:
    """The server holds the other end of standard input, which closes however the server exits."""

    def wait_for_eof() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(0)

    # Numba creates a multiprocessing lock. Under any other start method, `os._exit` would leak its named semaphore.
    multiprocessing.set_start_method("fork")
    os.setpgid(0, 0)  # Ctrl-C then reaches only the server, and a stopped orphan gets SIGHUP.
    threading.Thread(target=wait_for_eof, daemon=True).start()
