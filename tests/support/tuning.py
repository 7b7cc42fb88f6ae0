"""Training files, and specs that point at them."""

import json

from submeter.core.tuning import Hyperparameters, TuningSpec


def pairs(count=32):
    return [
        {"prompt": f"Is {'ab' * (n % 5)} {n} fine?", "completion": ("yes", "no", "maybe")[n % 3]} for n in range(count)
    ]


def chat(*contents):
    """Turns of a user and an assistant, in that order."""
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]}


def jsonl(rows):
    return "".join((row if isinstance(row, str) else json.dumps(row, ensure_ascii=False)) + "\n" for row in rows)


def spec_for(model, folder, rows, **settings):
    """`rows` may be a file's bytes. Hyperparameters go among the other settings."""
    folder.mkdir(exist_ok=True)
    (data := folder / "data.jsonl").write_bytes(rows if isinstance(rows, bytes) else jsonl(rows).encode())
    asked = Hyperparameters(
        **{name: settings.pop(name) for name in Hyperparameters.__struct_fields__ & settings.keys()}
    )
    return TuningSpec(
        source=str(model), data=str(data), work_dir=str(folder / "work"), hyperparameters=asked, **settings
    )
