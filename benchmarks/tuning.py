"""Training speed against a plain padded PEFT loop, on Banking77."""

import argparse
import json
import random
import tempfile
import time
from itertools import islice
from pathlib import Path

import msgspec
import torch
from peft import get_peft_model
from transformers import AutoModelForCausalLM

from benchmarks.banking import read
from submeter.core.tuning import Hyperparameters, Stepped, TuningSpec
from submeter.tuning.job import Job
from submeter.tuning.learner import adapter_config
from submeter.tuning.training import train

WARM_UP_STEPS = 2


def choose(options):
    """As many questions for each intent."""
    known, draw = read(options.train), random.Random(options.seed)
    intents = draw.sample(sorted({row["completion"] for row in known}), options.intents)
    draw.shuffle(known)
    each = options.examples // options.intents
    rows = [row for intent in intents for row in [row for row in known if row["completion"] == intent][:each]]
    return draw.sample(rows, len(rows))


def read_job(options, rows, method, precision, folder):
    (data := folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    asked = msgspec.json.decode(options.hyperparameters, type=Hyperparameters)
    where = {"source": options.model, "data": str(data), "work_dir": tempfile.mkdtemp(dir=folder)}
    return Job.read(TuningSpec(method=method, precision=precision, hyperparameters=asked, device="cpu", **where))


def padded(batch):
    """A batch as transformers takes it."""
    parts = [part for example in batch for part in example]
    tokens = [torch.tensor(part.tokens).long() for part in parts]
    labels = [row.where(torch.tensor(part.taught), -100) for row, part in zip(tokens, parts, strict=True)]
    pad = torch.nn.utils.rnn.pad_sequence
    mask = pad(list(map(torch.ones_like, tokens)), True)
    return {"input_ids": pad(tokens, True), "attention_mask": mask, "labels": pad(labels, True, -100)}


def plain_losses(job, precision):
    base = AutoModelForCausalLM.from_pretrained(job.spec.source, dtype=precision)
    torch.manual_seed(job.spec.seed)
    model = get_peft_model(base, adapter_config(job.spec, job.schedule.plan)).train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, weight_decay=0)
    for step, batch in enumerate(job.batches(), 1):
        loss = model(**padded(batch), use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.param_groups[0]["lr"] = job.schedule.learning_rate(step)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def our_losses(job):
    return (event.training.loss for event in train(job) if isinstance(event, Stepped))


def speed(options, method, folder):
    """The loops take turns on the same batches, so that a busy machine slows them alike."""
    rows = choose(options)
    exact, default = (read_job(options, rows, method, precision, folder) for precision in ("exact", "auto"))
    loops = {
        "plain, float32": plain_losses(exact, torch.float32),
        "plain, bfloat16": plain_losses(exact, torch.bfloat16),
        "ours, exact": our_losses(exact),
        "ours, default": our_losses(default),
    }
    seconds, last_loss = dict.fromkeys(loops, 0.0), {}
    for step in range(WARM_UP_STEPS + options.steps):
        for name, losses in loops.items():
            began = time.perf_counter()
            last_loss[name] = next(losses)
            seconds[name] += time.perf_counter() - began if step >= WARM_UP_STEPS else 0
    examples = sum(map(len, islice(exact.batches(), WARM_UP_STEPS, WARM_UP_STEPS + options.steps)))
    for name, spent in seconds.items():
        figures = f"{examples / spent:5.1f} examples/s  {seconds['plain, float32'] / spent:4.1f}x"
        print(f"{method:6} {name:16} {figures}  loss at the last step {last_loss[name]:.4f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="Banking77's training set, as prompt and completion lines")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--methods", nargs="+", default=["lora", "t-few"])
    parser.add_argument("--seed", type=int, default=1, help="it draws the intents")
    parser.add_argument("--intents", type=int, default=8)
    parser.add_argument("--examples", type=int, default=160)
    parser.add_argument("--hyperparameters", default="{}", help="as JSON")
    parser.add_argument("--steps", type=int, default=10, help="how many are timed")
    options = parser.parse_args()
    for method in options.methods:
        with tempfile.TemporaryDirectory() as folder:
            speed(options, method, Path(folder))


if __name__ == "__main__":
    main()
