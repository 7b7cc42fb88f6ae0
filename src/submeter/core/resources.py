"""What a dedicated replica needs of a machine, and what it is given."""

from typing import NamedTuple


class Need(NamedTuple):
    cpus: int
    gpus: int
    memory_gb: float


class Allotment(NamedTuple):
    cores: tuple[int, ...]
    gpus: tuple[str, ...]
    memory_gb: float

    @property
    def size(self) -> Need:
        return Need(len(self.cores), len(self.gpus), self.memory_gb)
