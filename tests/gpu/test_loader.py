"""The choice of arithmetic: the load-time check, its cache, the fallbacks and the memory plan."""

from functools import partial

import pytest
import torch

from submeter.core.errors import InvalidRequest, SubmeterError
from submeter.engine.cpu.eager_runner import EagerRunner
from submeter.engine.gpu import load_check, memory_plan
from submeter.engine.gpu.runner import GpuRunner
from submeter.engine.loader import load_torch_runner
from tests.gpu.support import ARITHMETICS, DEVICE, HALF, HAS_GPU, build_loader, ignore_interpreter_warnings
from tests.support.models import tiny_model

pytestmark = ignore_interpreter_warnings

HALF_NAME = str(HALF).removeprefix("torch.")


@pytest.fixture
def loader(tmp_path, monkeypatch):
    for name in ("STEP_TOKENS", "STEP_SEQUENCES"):  # Fewer rows to interpret, and fewer kernels to compile.
        monkeypatch.setattr(memory_plan, name, 64 if HAS_GPU else 16)
    tiny_model(tmp_path, num_hidden_layers=1, hidden_size=64, intermediate_size=64, num_attention_heads=2)
    return build_loader(tmp_path, context_tokens=512 if HAS_GPU else 8)


def load_runner(loader):
    return loader.load_runner(partial(load_torch_runner, loader.spec, loader.checkpoint, DEVICE.type))


def add_logit_noise(monkeypatch, loader, deviations):
    """Stands in for rounding errors: by precision, the deviation of the noise in the runner's logits."""

    def compute_noisy_logits(runner, token_counts, min_row_count=0):
        prompts = [
            load_check.Prompt(each.token_ids[: each.computed_count + count], each.adapter and each.adapter.weights)
            for each, count in token_counts.items()
        ]
        exact = load_check.compute_reference_logits(loader.checkpoint, prompts, DEVICE)
        chunks = (logits[-count:] for logits, count in zip(exact, token_counts.values(), strict=True))
        return [logits + deviations[runner.precision] * torch.randn_like(logits) for logits in chunks]

    monkeypatch.setattr(GpuRunner, "compute_all_logits", compute_noisy_logits)


def test_a_model_that_passes_runs_in_int8_and_is_checked_once(loader, monkeypatch):
    runner = load_runner(loader)
    assert (runner.precision, runner.fallback_reason, runner.first_token_logits) == ("int8", "", None)
    monkeypatch.delattr(GpuRunner, "compute_all_logits")
    assert load_runner(loader).precision == "int8"


def test_inaccurate_int8_falls_back_to_16_bits(loader, monkeypatch):
    add_logit_noise(monkeypatch, loader, {"int8": 0.15, HALF_NAME: 0.05})
    runner = load_runner(loader)
    assert runner.precision == HALF_NAME and isinstance(runner, GpuRunner)
    assert runner.fallback_reason.startswith("int8 failed the load-time check: its mean KL divergence is 0.01")


def test_kernels_that_disagree_fall_back_to_plain_torch(loader, monkeypatch):
    add_logit_noise(monkeypatch, loader, {HALF_NAME: torch.nan})
    runner = load_runner(build_loader(loader.checkpoint.directory, context_tokens=8, precision="bfloat16"))
    assert isinstance(runner, EagerRunner)
    assert runner.fallback_reason.startswith(f"{HALF_NAME} failed") and "Plain torch" in runner.fallback_reason


def test_kernels_that_do_not_compile_fall_back_to_plain_torch(loader, monkeypatch):
    def fail_launch(*_, **__):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(loader.launcher, "launch", fail_launch)
    runner = load_runner(loader)
    assert isinstance(runner, EagerRunner) and "did not compile" in runner.fallback_reason


def test_a_model_that_fits_only_in_a_failed_precision_is_refused(loader, monkeypatch):
    add_logit_noise(monkeypatch, loader, {"int8": 1})
    monkeypatch.setattr(
        "submeter.engine.gpu.loader.estimate_weight_bytes", lambda _, each: each.weights.itemsize * 2**30
    )
    with pytest.raises(InvalidRequest, match=r"^int8 failed .* does not fit in the 2\.0 GiB .* `gpu_memory_gb`"):
        load_runner(loader)


def test_the_cache_takes_what_the_budget_leaves(loader):
    def plan_limits(memory_gb):
        unsized = build_loader(loader.checkpoint.directory, memory_gb * 2**30, kv_cache_tokens=None)
        return unsized.plan_limits(ARITHMETICS["int8"])

    block_bytes = 2 * 64 * (2 * 64 + 8)  # Two heads of 64 tokens, each with keys, values and two scales.
    assert plan_limits(2).block_count - plan_limits(1).block_count == pytest.approx(2**30 / block_bytes, abs=1)
    assert loader.plan_limits(ARITHMETICS["int8"]).block_count == 1024 // 64


def test_kernels_that_crash_are_skipped_at_the_next_start(loader, monkeypatch):
    def crash_check(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(GpuRunner, "compute_all_logits", crash_check)
    with pytest.raises(SubmeterError, match="int8 kernels crashed"):
        load_runner(loader)
    add_logit_noise(monkeypatch, loader, {"int8": 0})
    assert load_runner(loader).fallback_reason == "int8 kernels made an invalid memory access on this GPU."
