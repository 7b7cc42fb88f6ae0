"""Reads a training file whole, and names its faulty lines all at once."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from submeter.core.errors import InvalidRequest
from submeter.tables import read_lines
from submeter.tuning.examples import Example, ExampleEncoder
from submeter.tuning.lines import read_conversation

MIN_EXAMPLES = 32
MAX_EXAMPLES = 200_000
MAX_FAULTS = 20
_MAX_IGNORED_FIELDS = 20


@dataclass(frozen=True)
class Dataset:
    examples: list[Example]
    ignored_fields: list[str]


def read_dataset(path: Path, encoder: ExampleEncoder) -> Dataset:
    examples: list[Example] = []
    ignored: set[str] = set()
    faults: list[str] = []
    try:
        if any(islice(read_lines(path), MAX_EXAMPLES, None)):
            raise InvalidRequest(f"The file has over {MAX_EXAMPLES:,} examples, which is the limit. Send a sample.")
        for number, line in read_lines(path):
            try:
                conversation = read_conversation(line)
                examples.append(encoder.encode(conversation))
                ignored |= conversation.ignored_fields
            except InvalidRequest as error:
                faults.append(f"Line {number}: {error.message}")
            if len(faults) == MAX_FAULTS:
                raise InvalidRequest(f"The check stopped at line {number}, after {MAX_FAULTS} faults.")
        if (count := len(examples) + len(faults)) < MIN_EXAMPLES:
            raise InvalidRequest(
                f"Fine-tuning needs at least {MIN_EXAMPLES} examples, one a line. The file has {count}."
            )
    except InvalidRequest as error:
        faults.append(error.message)
    if faults:
        raise InvalidRequest("\n".join(faults), code="invalid_training_file", param="training_file")
    return Dataset(examples, [name[:100] for name in sorted(ignored)[:_MAX_IGNORED_FIELDS]])
