"""Times transformers' continuous batching, without HTTP. Prints one line of JSON for each workload."""

import json
import sys

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from benchmarks.gpu.workloads import WORKLOADS


def main(directory):
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.bfloat16, device_map="auto")
    for workload in WORKLOADS:
        config = GenerationConfig(max_new_tokens=workload.output_tokens, do_sample=False, eos_token_id=-1)
        outputs = model.generate_batch(workload.draw_prompts(), config, progress_bar=False).values()
        assert [len(each.generated_tokens) for each in outputs] == [workload.output_tokens] * workload.concurrency
        # From the first request's start to the last one's end, which leaves out set-up and warm-up.
        seconds = max(each.lifespan[1] for each in outputs) - min(each.lifespan[0] for each in outputs)
        print(json.dumps([str(workload), workload.compute_rate(seconds)]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
