"""Everything about a job that is known before the model's weights are loaded."""

import hashlib
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec

from submeter.core.tuning import Checked, TuningSpec
from submeter.engine.input.tokenizer import Tokenizer
from submeter.engine.models.config import ModelConfig
from submeter.engine.models.files import MODEL_PATTERNS, resolve_model_directory
from submeter.tuning.dataset import read_dataset
from submeter.tuning.examples import Example, ExampleEncoder, count_tokens
from submeter.tuning.plan import Schedule, resolve

_VALIDATION_SHARE = 0.2
_ALL_BUT_WEIGHTS = [pattern for pattern in MODEL_PATTERNS if "safetensors" not in pattern]


@dataclass(frozen=True)
class Job:
    spec: TuningSpec
    model_config: ModelConfig
    training: list[Example]
    validation: list[Example]
    schedule: Schedule
    ignored_fields: list[str]

    @classmethod
    def read(cls, spec: TuningSpec) -> Self:
        folder = resolve_model_directory(spec.source, _ALL_BUT_WEIGHTS, spec.revision)
        model = ModelConfig.from_directory(folder)
        context = min(spec.context_tokens or model.context_tokens, model.context_tokens)
        dataset = read_dataset(Path(spec.data), ExampleEncoder(Tokenizer(folder), context))
        examples = _shuffled(dataset.examples, f"{spec.seed} split")
        held = round(_VALIDATION_SHARE * len(examples))
        training, validation = examples[held:], examples[:held]
        plan = resolve(spec.hyperparameters, spec.method, len(training), model.hidden_size)
        return cls(spec, model, training, validation, Schedule(plan, len(training)), dataset.ignored_fields)

    def summary(self) -> Checked:
        return Checked(
            training_examples=len(self.training),
            validation_examples=len(self.validation),
            longest_tokens=max(len(part.tokens) for example in self.training + self.validation for part in example),
            total_steps=self.schedule.total_steps,
            trained_tokens=count_tokens(self.training) * self.schedule.plan.n_epochs,
            plan=self.schedule.plan,
            ignored_fields=self.ignored_fields,
        )

    def batches(self) -> Iterator[list[Example]]:
        """Of even size within an epoch: one example left over would move the weights as far as a whole batch."""
        steps = self.schedule.steps_per_epoch
        for epoch in range(self.schedule.plan.n_epochs):
            examples = _shuffled(self.training, f"{self.spec.seed} epoch {epoch}")
            yield from (examples[step::steps] for step in range(steps))

    def fingerprint(self) -> str:
        """Of what decides the result. Paths and hardware may change between one process and the next."""
        spec = self.spec
        settings = msgspec.json.encode([spec.source, spec.revision, spec.method, spec.seed, self.schedule.plan])
        with Path(spec.data).open("rb") as file:
            return hashlib.file_digest(file, lambda: hashlib.sha256(settings)).hexdigest()


def _shuffled(examples: list[Example], seed: str) -> list[Example]:
    return random.Random(seed).sample(examples, len(examples))
