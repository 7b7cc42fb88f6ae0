"""The load-time check: a runner's logits on a fixed mixed text, against plain torch's in float32."""

import hashlib
import math
from collections.abc import Iterator
from functools import cached_property
from importlib import resources
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from submeter.engine.adapters.peft_loader import AdapterModule, AdapterWeights
from submeter.engine.core.block_pool import count_blocks
from submeter.engine.core.sequence import PreparedAdapter, Sequence
from submeter.engine.gpu.cache_files import read_or_create
from submeter.engine.gpu.reference import Prompt, compute_reference_logits, compute_smoothing
from submeter.engine.gpu.runner import GpuRunner
from submeter.engine.gpu.weights import Arithmetic, list_projections
from submeter.engine.input.tokenizer import Tokenizer
from submeter.engine.models.checkpoint import Checkpoint
from submeter.engine.models.config import ModelConfig

MAX_DIVERGENCE = 0.005
MAX_ADAPTER_DIVERGENCE = 0.05
"""Looser, since random adapters distort the model. It catches faulty kernels, not rounding."""
CHECK_BLOCK_COUNT = 8
"""The check uses this many cache blocks, and runs this many one-token prompts in a step."""
_TEXT_TOKENS = 384
_FIRST_TOKEN_COUNT = 32
# Whether a chunk runs as decode rows, and the row count of the step whose kernels run it.
_STEP_PLAN = [(False, 2048), (True, 16), (False, 256), (True, 64), (False, 1024), (True, 128), (False, 512), (True, 32)]


class CheckResult(NamedTuple):
    """Mean KL divergences from the reference."""

    text: float
    adapters: float
    first_tokens: float
    """Of the predictions that follow one-token prompts."""

    def describe_failure(self) -> str | None:
        if self.text == math.inf:
            return "kernels made an invalid memory access on this GPU"
        for subject, divergence, limit in (
            ("mean KL divergence", self.text, MAX_DIVERGENCE),
            ("mean KL divergence with adapters", self.adapters, MAX_ADAPTER_DIVERGENCE),
        ):
            if not divergence <= limit:
                return f"failed the load-time check: its {subject} is {divergence:.4f}, and the limit is {limit}"
        return None


class LoadCheck:
    """Results and smoothing factors are cached in `directory`, which is specific to the card and the version."""

    def __init__(
        self, checkpoint: Checkpoint, tokenizer: Tokenizer, device: torch.device, directory: Path, context_tokens: int
    ) -> None:
        self._checkpoint, self._tokenizer, self._device = checkpoint, tokenizer, device
        self._token_count = min(_TEXT_TOKENS, context_tokens)
        digest = hashlib.sha256(f"{checkpoint.fingerprint} {self._token_count}".encode()).hexdigest()[:24]
        self._path_prefix = directory / f"model-{digest}"

    def load_smoothing(self) -> dict[str, Tensor]:
        """Calibrates on a text other than the one that the check uses."""

        def calibrate() -> bytes:
            token_ids, first_tokens = self.read_text("calibration.txt")
            prompts = [Prompt(token_ids), *first_tokens]
            return safetensors.torch.save(compute_smoothing(self._checkpoint, prompts, self._device))

        return safetensors.torch.load(read_or_create(Path(f"{self._path_prefix}-smoothing.safetensors"), calibrate))

    def record_fault(self, arithmetic: Arithmetic) -> None:
        """Makes later starts skip an arithmetic whose kernels destroyed the CUDA context."""
        self._write_result(arithmetic, CheckResult(math.inf, math.inf, math.inf))

    def get_cached_result(self, arithmetic: Arithmetic) -> CheckResult | None:
        path = self._get_result_path(arithmetic)
        return msgspec.msgpack.decode(path.read_bytes(), type=CheckResult) if path.exists() else None

    def compute_expected_logits(self) -> list[Tensor]:
        """Call it before the runner takes the GPU's memory. It holds one matrix on the device at a time."""
        return compute_reference_logits(self._checkpoint, self._prompts, self._device)

    def check_runner(self, runner: GpuRunner, arithmetic: Arithmetic, expected_logits: list[Tensor]) -> CheckResult:
        long_prompts, first_tokens = self._prompts[:3], self._prompts[3:]
        logits = [torch.cat(list(_run_in_chunks(runner, prompt))) for prompt in long_prompts]
        for start in range(0, len(first_tokens), CHECK_BLOCK_COUNT):
            prompts = first_tokens[start : start + CHECK_BLOCK_COUNT]
            sequences = [_build_sequence(each.token_ids, 0, [block_id], None) for block_id, each in enumerate(prompts)]
            logits += [row.cpu() for row in runner.compute_all_logits(dict.fromkeys(sequences, 1))]
        text, lora, t_few, *firsts = map(compute_divergences, expected_logits, logits)
        # The prediction after position 0 is used only for a one-token prompt, and that is measured apart.
        means = (text[1:], torch.cat([lora[1:], t_few[1:]]), torch.cat(firsts))
        result = CheckResult(*(float(divergences.mean()) for divergences in means))
        self._write_result(arithmetic, result)
        return result

    @cached_property
    def _prompts(self) -> list[Prompt]:
        token_ids, first_tokens = self.read_text("check.txt")
        adapters = _build_adapters(self._checkpoint.config)
        adapter_token_ids = token_ids[: len(token_ids) // 8 + 2]
        return [Prompt(token_ids), *(Prompt(adapter_token_ids, adapter) for adapter in adapters), *first_tokens]

    def _write_result(self, arithmetic: Arithmetic, result: CheckResult) -> None:
        read_or_create(self._get_result_path(arithmetic), lambda: msgspec.msgpack.encode(result))

    def _get_result_path(self, arithmetic: Arithmetic) -> Path:
        return Path(f"{self._path_prefix}-{arithmetic.describe().replace(' ', '-')}.msgpack")

    def read_text(self, filename: str) -> tuple[list[int], list[Prompt]]:
        """Returns the text's token ids, and one-token prompts drawn from them, the start token included."""
        text = resources.files(__package__).joinpath(filename).read_text("utf-8")
        token_ids = self._tokenizer.encode(text, rendered=False)[: self._token_count]
        distinct_ids = list(dict.fromkeys(token_ids))
        stride = -(-len(distinct_ids) // _FIRST_TOKEN_COUNT)
        return token_ids, [Prompt([token_id]) for token_id in distinct_ids[::stride]]


def compute_divergences(expected_logits: Tensor, logits: Tensor) -> Tensor:
    """The KL divergence of each row's distribution from the expected one."""
    expected, actual = expected_logits.log_softmax(-1), logits.log_softmax(-1)
    return (expected.exp() * (expected - actual)).sum(-1)


def _run_in_chunks(runner: GpuRunner, prompt: Prompt) -> Iterator[Tensor]:
    """A chunk of decode rows is one sequence for each position, all on the same blocks."""
    adapter = runner.prepare_adapter(prompt.adapter) if prompt.adapter else None
    token_ids, start, limits = prompt.token_ids, 0, runner.limits
    block_ids = list(range(count_blocks(len(token_ids))))
    for is_decode, row_count in cycle(_STEP_PLAN):
        count = min(-(-len(token_ids) // len(_STEP_PLAN)), row_count, limits.step_sequences, len(token_ids) - start)
        if not count:
            return
        spans = dict.fromkeys(range(start, start + count), 1) if is_decode else {start: count}
        token_counts = {_build_sequence(token_ids, first, block_ids, adapter): size for first, size in spans.items()}
        yield torch.cat(runner.compute_all_logits(token_counts, row_count)).cpu()
        start += count


def _build_sequence(
    token_ids: list[int], computed_count: int, block_ids: list[int], adapter: PreparedAdapter | None
) -> Sequence:
    sequence = Sequence(token_ids, adapter=adapter)
    sequence.computed_count, sequence.block_ids = computed_count, block_ids
    return sequence


def _build_adapters(config: ModelConfig) -> tuple[AdapterWeights, AdapterWeights]:
    """A random LoRA and a random T-Few adapter, on each projection of the middle layer."""
    generator, lora, t_few = np.random.default_rng(0), {}, {}

    def draw_array(shape: tuple[int, ...], mean: float, deviation: float) -> np.ndarray:
        return generator.normal(mean, deviation, shape).astype(np.float32)

    for name, (input_size, part_sizes) in list_projections(config).items():
        if name.startswith(f"{config.num_layers // 2}."):
            offset, size = sum(part_sizes[:-1]), part_sizes[-1]
            matrices = draw_array((8, input_size), 0, input_size**-0.5), draw_array((8, size), 0, 0.2)
            lora[name] = [AdapterModule(offset, *matrices)]
            scales_input = name.endswith("down_proj")
            gains = draw_array((input_size if scales_input else size,), 1, 0.5)
            t_few[name] = [AdapterModule(offset, gains=gains, scales_input=scales_input)]
    return AdapterWeights("lora", lora), AdapterWeights("t-few", t_few)
