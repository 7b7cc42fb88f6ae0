"""What the server and a training process say to each other, as one JSON line each.

`python -m submeter.tuning check` reads a `TuningSpec` from standard input, prints `Checked` or `Failed`, and exits.
`python -m submeter.tuning train` reads the same, and prints events, of which the last is `Finished` or `Failed`.
It exits when standard input closes, so it cannot outlive the server. Started again with the same spec, it resumes.
"""

from typing import Annotated

from msgspec import Meta, Struct

from submeter.core.worker import Method, Precision

DATA_FILE, WORK_FOLDER = "data.jsonl", "work"
"""What a job's home holds."""
STATE_FILE = "state.safetensors"
"""In the work folder, beside a `step-N` folder for each checkpoint."""


class Hyperparameters(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """What a user asks for. Whatever is left out is chosen from the data and the model."""

    n_epochs: Annotated[int, Meta(ge=1, le=50)] | None = None
    batch_size: Annotated[int, Meta(ge=1, le=4096)] | None = None
    learning_rate: Annotated[float, Meta(gt=0, le=1)] | None = None
    learning_rate_multiplier: Annotated[float, Meta(gt=0, le=100)] | None = None
    """Multiplies `learning_rate`, or its default."""
    early_stopping_patience: Annotated[int, Meta(ge=0, le=1000)] | None = None
    """Training stops after this many validations in a row without progress. 0 turns early stopping off."""
    early_stopping_threshold: Annotated[float, Meta(ge=0, le=100)] | None = None
    """The validation loss must fall by more than this to count as progress."""
    lora_rank: Annotated[int, Meta(ge=1, le=64)] | None = None
    lora_alpha: Annotated[int, Meta(ge=1, le=512)] | None = None


class TuningSpec(Struct, frozen=True, kw_only=True):
    source: str
    revision: str | None = None
    data: str
    """The path of the JSONL file."""
    method: Method = "lora"
    hyperparameters: Hyperparameters = Hyperparameters()
    seed: int = 0
    work_dir: str
    """This job's own folder. `check` does not touch it."""
    device: str = "auto"
    precision: Precision = "auto"
    context_tokens: int | None = None
    gpu_memory_gb: float = 0
    """As in `WorkerSpec`. The runtime sets it for each process."""


class Plan(Struct, frozen=True, kw_only=True):
    """The hyperparameters as they are used."""

    n_epochs: int
    batch_size: int
    learning_rate: float
    """At its peak, with the multiplier applied."""
    early_stopping_patience: int
    early_stopping_threshold: float
    lora_rank: int | None
    lora_alpha: int | None


class Checked(Struct, frozen=True, kw_only=True, tag=True):
    training_examples: int
    validation_examples: int
    longest_tokens: int
    total_steps: int
    trained_tokens: int
    """What `Finished` will report, unless training stops early."""
    plan: Plan
    ignored_fields: list[str]
    """Fields of the file that play no part in training."""


class Metrics(Struct, frozen=True):
    """Means over the tokens of the replies, end tokens included."""

    loss: float
    accuracy: float


class Started(Struct, frozen=True, tag=True):
    step: int
    """How many steps an earlier process saved. Events that it sent for later steps will be sent again."""
    total_steps: int


class Stepped(Struct, frozen=True, tag=True):
    step: int
    total_steps: int
    training: Metrics
    trained_tokens: int
    """The tokens, prompts included, of every example trained on so far."""


class Validated(Struct, frozen=True, tag=True):
    step: int
    validation: Metrics


class Checkpoint(Struct, frozen=True, tag=True):
    step: int
    folder: str
    """PEFT files, which never change once they are announced."""
    training: Metrics
    """Over the steps since the checkpoint before."""
    validation: Metrics


class Finished(Struct, frozen=True, tag=True):
    result: Checkpoint
    """The last one or, when early stopping is on, the one with the lowest validation loss."""
    steps: int
    trained_tokens: int
    stopped_early: bool


class Failed(Struct, frozen=True, tag=True):
    reason: str
    code: str | None = None
    """None for a fault that is not in the user's file or settings."""
    param: str | None = None


Event = Started | Stepped | Validated | Checkpoint | Finished | Failed
