import os
from pathlib import Path


def enable_triton_interpreter_without_gpu():
    """Triton reads the variable when it is imported, and torch may import it."""
    if not Path("/dev/nvidiactl").exists():
        os.environ.setdefault("TRITON_INTERPRET", "1")
