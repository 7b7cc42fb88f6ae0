"""All that differs between managed engines. As it stands, it is the recipe of `engine: command`."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from submeter.core.engines import fill
from submeter.core.records import Model
from submeter.core.resources import Allotment
from submeter.runtime.gpus.resources import VLLM_DEFAULT_UTILIZATION, GpuAllocation

HOST = "127.0.0.1"
_CUDA_CONTEXT_GB = 0.5


@dataclass(frozen=True)
class Recipe:
    model: Model
    share: Allotment
    gpus: GpuAllocation | None
    dedicated: bool
    port: int

    usual_slots: ClassVar[int] = 4
    report_path: ClassVar[str | None] = None
    """Where the engine says what it has loaded."""

    @property
    def slots(self) -> int:
        return self.model.slots or self.usual_slots

    @property
    def served_name(self) -> str:
        """What requests call the model."""
        named = any("{name}" in word for word in self.model.command or ())
        return self.model.name if named else self.model.source

    @property
    def gpu_memory_fraction(self) -> float | None:
        """Its budget over the GPU's memory, without the CUDA context, which engines do not count. None if unknown."""
        if not (self.gpus and self.gpus.total_gb):
            return None
        fraction = max(math.floor(1000 * (self.gpus.budget_gb - _CUDA_CONTEXT_GB) / self.gpus.total_gb), 1) / 1000
        is_explicit = self.model.gpu_memory_gb and not self.gpus.owns_whole_gpus
        return fraction if is_explicit else min(fraction, VLLM_DEFAULT_UTILIZATION)

    def command(self) -> list[str]:
        return self.filled(self.model.command)

    def environment(self, secret: str) -> dict[str, str]:
        return {self.model.api_key_env or "API_KEY": secret}

    def capacity(self, report: Any) -> tuple[int, int | None]:
        """Its real slots, and the context of each."""
        return self.slots, self.model.context_tokens

    def filled(self, words: tuple[str, ...] | None) -> list[str]:
        values = {"host": HOST, "port": self.port, "slots": self.slots}
        values |= {"threads": len(self.share.cores), "gpus": len(self.share.gpus)}
        values["gpu_memory_fraction"] = self.gpu_memory_fraction or VLLM_DEFAULT_UTILIZATION
        return fill(words or (), values | self.model.model_dump(include={"name", "source", "context_tokens"}))


def flags(options: dict[str, object]) -> list[str]:
    """True is a flag alone. False and None are left out."""
    given = {f"--{name}": value for name, value in options.items() if value is not None and value is not False}
    return [word for flag, value in given.items() for word in ([flag] if value is True else [flag, str(value)])]
