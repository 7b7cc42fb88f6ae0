"""Mean KL divergence of the GPU runner's int8 arithmetic from transformers in float32, simulated on the CPU."""

import argparse
import random
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.gpu.simulation import simulate_int8_logits
from submeter.core.worker import WorkerSpec
from submeter.engine.gpu.load_check import MAX_DIVERGENCE, LoadCheck, compute_divergences
from submeter.engine.gpu.reference import Prompt, compute_reference_logits
from submeter.engine.input.tokenizer import Tokenizer
from submeter.engine.loader import load_checkpoint

CPU = torch.device("cpu")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a file of prose")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--passages", type=int, default=3, help="of 512 tokens, spread evenly over the file")
    options = parser.parse_args()

    checkpoint = load_checkpoint(WorkerSpec(source=options.model, revision=None, secret="", cache_dir=""))
    tokenizer = Tokenizer(checkpoint.directory)
    with tempfile.TemporaryDirectory() as directory:
        check = LoadCheck(checkpoint, tokenizer, CPU, Path(directory), checkpoint.config.context_tokens)
        smoothing = check.load_smoothing()
    check_token_ids, check_first_tokens = check.read_text("check.txt")
    token_ids = tokenizer.encode(options.text.read_text("utf-8"), rendered=True)
    starts = np.linspace(0, len(token_ids) - 512, options.passages + 2, dtype=int)[1:-1]
    groups = {
        "prose": [Prompt(token_ids[start : start + 512]) for start in starts],
        "the check's text": [Prompt(check_token_ids)],
        "the check's one-token prompts": check_first_tokens,
        "random one-token prompts": [
            Prompt([each]) for each in random.Random(0).sample(range(checkpoint.config.vocab_size), 48)
        ],
    }
    logits = iter(simulate_int8_logits(checkpoint, smoothing, [each for group in groups.values() for each in group]))
    model, means = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32), {}
    for name, prompts in groups.items():
        expected = model(torch.tensor([prompt.token_ids for prompt in prompts])).logits
        divergences = compute_divergences(expected, torch.stack([next(logits) for _ in prompts]))
        means[name] = divergences.mean()
        later = f", {divergences[:, 1:].mean():.4f} after position 0" if divergences.shape[1] > 1 else ""
        print(f"{options.model}, {name}: int8 KL {means[name]:.4f}{later}", flush=True)
    if means["the check's one-token prompts"] > MAX_DIVERGENCE:
        divergences = compute_divergences(expected, torch.stack(compute_reference_logits(checkpoint, prompts, CPU)))
        print(f"The check sends one-token prompts to the float32 pass: largest KL {divergences.max():.1e}")


if __name__ == "__main__":
    main()
