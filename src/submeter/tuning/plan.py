"""Default hyperparameters, and what happens at each step."""

import math
from dataclasses import dataclass

from submeter.core.errors import InvalidRequest
from submeter.core.tuning import Hyperparameters, Plan
from submeter.core.worker import Method

_LEARNING_RATES = {"lora": 1e-3, "t-few": 2e-2}
_TUNED_AT_WIDTH = 576
"""The rates were chosen on a model this wide. A wider one sums more updates into each value, so it gets less."""
_ENOUGH_STEPS = {"lora": 80, "t-few": 96}
_EPOCHS = range(2, 13)
_RANK = 8
_PATIENCE = 3
_WARM_UP = 0.1
_STEPS_PER_VALIDATION = 100
_MAX_VALIDATIONS_PER_EPOCH = 4


def resolve(asked: Hyperparameters, method: Method, examples: int, width: int) -> Plan:
    """`examples` counts the training part only."""
    for name in ("lora_rank", "lora_alpha"):
        if method != "lora" and getattr(asked, name):
            raise _conflict(name, "applies only to the method `lora`")
    patience, threshold = asked.early_stopping_patience, asked.early_stopping_threshold
    if patience is None:
        patience = 0 if threshold is None else _PATIENCE
    elif threshold and not patience:
        raise _conflict("early_stopping_threshold", "does nothing while `early_stopping_patience` is 0")
    batch_size = min(asked.batch_size or (8 if examples < 2000 else 16 if examples < 20_000 else 32), examples)
    epochs = math.ceil(_ENOUGH_STEPS[method] / math.ceil(examples / batch_size))
    rate = asked.learning_rate or _LEARNING_RATES[method] * min(_TUNED_AT_WIDTH / width, 1)
    rank = asked.lora_rank or _RANK
    return Plan(
        n_epochs=asked.n_epochs or min(max(epochs, _EPOCHS[0]), _EPOCHS[-1]),
        batch_size=batch_size,
        learning_rate=rate * (asked.learning_rate_multiplier or 1),
        early_stopping_patience=patience,
        early_stopping_threshold=threshold or 0.0,
        lora_rank=rank if method == "lora" else None,
        lora_alpha=asked.lora_alpha or 2 * rank if method == "lora" else None,
    )


@dataclass(frozen=True)
class Schedule:
    """Steps count from 1. Everything follows from the step's number, so a resumed run needs no other state."""

    plan: Plan
    examples: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.examples / self.plan.batch_size)

    @property
    def total_steps(self) -> int:
        return self.steps_per_epoch * self.plan.n_epochs

    def learning_rate(self, step: int) -> float:
        """Rises in a straight line, then falls in one."""
        peak = math.ceil(_WARM_UP * self.total_steps)
        return self.plan.learning_rate * min(step / peak, (self.total_steps + 1 - step) / (self.total_steps + 1 - peak))

    def validates(self, step: int) -> bool:
        """At the end of each epoch, and evenly within a long one."""
        times = min(math.ceil(self.steps_per_epoch / _STEPS_PER_VALIDATION), _MAX_VALIDATIONS_PER_EPOCH)
        return step * times % self.steps_per_epoch < times

    def stalled(self, losses: list[float]) -> bool:
        """Whether these validation losses end training."""
        mark, waited = math.inf, 0
        for loss in losses:
            mark, waited = (loss, 0) if loss < mark - self.plan.early_stopping_threshold else (mark, waited + 1)
        return 0 < self.plan.early_stopping_patience <= waited


def _conflict(name: str, why: str) -> InvalidRequest:
    return InvalidRequest(f"`{name}` {why}. Remove it.", code="invalid_hyperparameter", param=name)
