"""Files, batches and fine-tuning jobs. Their fields are OpenAI's, with a few more."""

import secrets
import time
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from submeter.core.tuning import Checked, TuningSpec

MAX_FILE_BYTES = 200 * 2**20
MAX_LINES = 50_000
Ending = Literal["completed", "failed", "expired", "cancelled"]


def new_id(prefix: str) -> str:
    """Ids rise with time."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(6)}"


class File(Struct, kw_only=True):
    id: str
    tenant_id: str
    filename: str
    purpose: str
    bytes: int
    created_at: int
    expires_at: int | None = None
    dataset: dict[str, Any] | None = None
    """Its name, columns, number of rows, and notes on how it was read."""


class Totals(Struct):
    completed: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Batch(Struct, kw_only=True):
    id: str
    tenant_id: str
    key: str
    endpoint: str
    input_file_id: str
    """Empty for a PROMPT query, whose output is its rows."""
    completion_window: str
    created_at: int
    expires_at: int
    metadata: dict[str, str] | None = None
    output_lifetime_s: int | None = None
    asked: dict[str, str] = {}
    """The `X-cb-` headers that it was created with."""
    status: Literal["validating", "in_progress", "finalizing", "cancelling"] | Ending = "validating"
    reached: dict[str, int] = {}
    """When it entered each status."""
    lines: int = 0
    expected_tokens: int = 0
    """The most that its lines can take from the allowance."""
    totals: Totals | None = None
    """Set when it ends. Until then the answers are counted."""
    errors: list[dict[str, Any]] = []
    warning: str | None = None
    reason: str | None = None
    """Why it is paused."""
    output_file_id: str | None = None
    error_file_id: str | None = None

    @property
    def tokens_to_come(self) -> int:
        if self.status != "in_progress" or not self.lines:
            return 0
        answered = self.totals.completed + self.totals.failed if self.totals else 0
        return self.expected_tokens * (self.lines - answered) // self.lines

    def enter(self, status: Literal["in_progress", "finalizing", "cancelling"] | Ending, now: float) -> None:
        self.status, self.reason = status, None
        self.reached.setdefault(status, int(now))


class Line(NamedTuple):
    number: int
    label: str
    """Its `custom_id`. For a query, the cells of its row that are known beforehand, as JSON."""
    body: bytes


class TuningJob(Struct, kw_only=True):
    id: str
    tenant_id: str
    owner: str | None
    model: str
    model_version: str
    training_file: str
    suffix: str
    metadata: dict[str, str] | None
    created_at: int
    spec: TuningSpec
    checked: Checked
    cluster: str = ""
    cluster_id: str = ""
    status: Literal["queued", "running", "succeeded", "failed", "cancelled"] = "queued"
    error: dict[str, str | None] | None = None
    finished_at: int | None = None
    fine_tuned_model: str | None = None
    result_step: int | None = None
    trained_tokens: int | None = None

    @property
    def unfinished(self) -> bool:
        return self.status in ("queued", "running")


class TuningEvent(Struct):
    id: str
    created_at: int
    level: Literal["info", "warn", "error"]
    message: str
    data: dict[str, int | float]
    """Its `step` and metrics, if it has any."""
    checkpoint: bool = False
