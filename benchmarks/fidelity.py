"""Mean KL divergence and perplexity of the built-in engine against transformers in float32."""

import argparse
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from submeter.core.worker import WorkerSpec
from submeter.engine.core.block_pool import count_blocks
from submeter.engine.core.sequence import Sequence
from submeter.engine.cpu.forward_batch import ForwardBatch
from submeter.engine.input.tokenizer import Tokenizer
from submeter.engine.loader import load_checkpoint, load_runner
from submeter.settings import Settings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a file of prose")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--passages", type=int, default=8, help="spread evenly over the file")
    parser.add_argument("--tokens", type=int, default=512, help="in each passage")
    options = parser.parse_args()

    cache_dir = str(Settings.read().cache_dir)
    spec = WorkerSpec(
        source=options.model, revision=None, secret="", cache_dir=cache_dir, precision=options.precision, device="cpu"
    )
    checkpoint = load_checkpoint(spec)
    runner = load_runner(spec, checkpoint, tokenizer := Tokenizer(checkpoint.directory))
    reference = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    text = tokenizer.encode(options.text.read_text("utf-8"), rendered=True)
    divergences, losses = [], []
    for start in np.linspace(0, len(text) - options.tokens, options.passages + 2, dtype=int)[1:-1]:
        tokens = text[start : start + options.tokens]
        sequence = Sequence(tokens)
        sequence.block_ids = list(range(count_blocks(len(tokens))))
        batch = ForwardBatch.from_sequences({sequence: len(tokens)}, all_logits=True)
        got = torch.from_numpy(runner.compute_logits(batch)).log_softmax(-1)
        with torch.no_grad():
            expected = reference(torch.tensor([tokens])).logits[0].log_softmax(-1)
        divergences.append((expected.exp() * (expected - got)).sum(-1).mean().item())
        losses.append([-scores[range(len(tokens) - 1), tokens[1:]].mean().item() for scores in (got, expected)])
    perplexity, expected = np.exp(np.mean(losses, axis=0))
    change = f"{perplexity:.2f} against {expected:.2f} ({perplexity / expected - 1:+.2%})"
    print(f"{options.model}: KL {np.mean(divergences):.5f}, perplexity {change}")


if __name__ == "__main__":
    main()
