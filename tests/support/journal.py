"""Reads what `stand_in.py` was told."""

import json
import sys
from pathlib import Path

import psutil

from tests.support.site import eventually


class StandIn:
    command = (sys.executable, str(Path(__file__).with_name("stand_in.py")))

    def __init__(self, folder):
        self.journal, self.release = folder / "journal", (folder / "release").touch
        self.journal.touch()

    def told(self, kind):
        entries = map(json.loads, self.journal.read_text().split("\n")[:-1])
        return [entry for entry in entries if entry["kind"] == kind]

    def gone(self, start=0):
        """Waits until one launch has left no process."""
        pids = self.told("start")[start]["pids"]

        def living():
            return [
                each for each in psutil.process_iter(["status"]) if each.pid in pids and each.info["status"] != "zombie"
            ]

        return eventually(lambda: not living())
