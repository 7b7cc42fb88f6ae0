"""Speed and fidelity beside peers. Run each as `python -m benchmarks.NAME --help`. All traffic stays on loopback."""

import os

from submeter.core.hub import clamp_hub_timeouts

os.environ.update(clamp_hub_timeouts(os.environ))  # huggingface_hub reads them on import.
