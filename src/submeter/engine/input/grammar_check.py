"""Compiles the grammar on standard input under resource limits, since a schema can take any time, memory or stack."""

import contextlib
import resource
import sys
import threading

from llguidance import LLMatcher

if __name__ == "__main__":
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
    threading.stack_size(2**20)  # Less than the worker's threads have.
    threading.Thread(target=LLMatcher.validate_grammar, args=[sys.stdin.read()]).start()
