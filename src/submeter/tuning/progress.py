"""How far a job has come."""

from typing import Self

from msgspec import Struct

from submeter.core.tuning import Checkpoint, Metrics


class Score(Struct, frozen=True):
    """Sums over taught tokens."""

    loss: float = 0.0
    correct: int = 0
    tokens: int = 0

    def __add__(self, other: Self) -> Self:
        return type(self)(self.loss + other.loss, self.correct + other.correct, self.tokens + other.tokens)

    def metrics(self) -> Metrics:
        return Metrics(self.loss / self.tokens, self.correct / self.tokens)


class Progress(Struct):
    fingerprint: str
    step: int = 0
    trained_tokens: int = 0
    since_checkpoint: Score = Score()
    checkpoints: list[Checkpoint] = []
