"""Loads a model onto a GPU in the fastest arithmetic that passes the load-time check."""

import atexit
import gc
import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from submeter.core.errors import InvalidRequest, SubmeterError
from submeter.core.worker import WorkerSpec
from submeter.engine.core.model_runner import ModelRunner, RunnerLimits
from submeter.engine.gpu.adapter_pool import AdapterPool, PageLayout
from submeter.engine.gpu.autotune import load_kernel_configs
from submeter.engine.gpu.cache_files import open_cache_directory
from submeter.engine.gpu.first_token import FirstTokenLogits
from submeter.engine.gpu.kernels.kv_cache import count_block_bytes
from submeter.engine.gpu.kernels.launcher import KernelLauncher
from submeter.engine.gpu.load_check import CHECK_BLOCK_COUNT, MAX_DIVERGENCE, LoadCheck
from submeter.engine.gpu.memory import get_cuda_device, is_out_of_memory, limit_gpu_memory, report_out_of_memory
from submeter.engine.gpu.memory_plan import plan_memory
from submeter.engine.gpu.runner import GpuRunner
from submeter.engine.gpu.triton_ops import DeviceModel
from submeter.engine.gpu.weights import Arithmetic, estimate_weight_bytes, load_weights
from submeter.engine.input.tokenizer import Tokenizer
from submeter.engine.models.checkpoint import Checkpoint

_FATAL_CUDA_ERRORS = ("illegal memory access", "illegal instruction", "misaligned address")
"""After one of these the process cannot use the GPU again."""
_MIN_CAPABILITY = 80
_SWITCH_INTERVAL_S = 0.0002

LoadFallback = Callable[[int, str], ModelRunner]
"""Loads the plain torch runner, given the usable GPU memory in bytes and the reason for the fallback."""

log = logging.getLogger(__name__)


def load_gpu_runner(
    spec: WorkerSpec, checkpoint: Checkpoint, tokenizer: Tokenizer, device_name: str, load_fallback: LoadFallback
) -> ModelRunner:
    with report_out_of_memory(device_name):
        memory_bytes, device = limit_gpu_memory(device_name, spec.gpu_memory_gb), get_cuda_device(device_name)
        directory = open_cache_directory(spec.cache_dir, torch.cuda.get_device_name(device))
        launcher = KernelLauncher.for_device(device)
        loader = RunnerLoader(spec, checkpoint, tokenizer, device, launcher, memory_bytes, directory)
        runner = loader.load_runner(load_fallback)
    # A step takes a few milliseconds. The GPU would idle while the model thread waited 5 ms for the GIL, or while the
    # garbage collector searched all of torch's objects.
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    gc.freeze()
    atexit.register(gc.unfreeze)  # Triton's bindings report frozen objects as leaks.
    return runner


@dataclass
class RunnerLoader:
    spec: WorkerSpec
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    device: torch.device
    launcher: KernelLauncher
    memory_bytes: int
    cache_directory: Path
    half_dtype: torch.dtype = torch.bfloat16
    """Triton's interpreter has no bfloat16, and takes float16."""
    tunes_kernels: bool = True
    """Otherwise each kernel has its default tile sizes."""

    def load_runner(self, load_fallback: LoadFallback) -> ModelRunner:
        """Tries each arithmetic of `spec.precision`, then plain torch. Each needs more memory than the one before."""
        reasons: list[str] = []
        try:
            for arithmetic in self._list_arithmetics(reasons):
                result = self._try_arithmetic(arithmetic)
                if isinstance(result, GpuRunner):
                    result.fallback_reason = " ".join(reasons)
                    return result
                reasons.append(f"{arithmetic.describe()} {result}.")
                gc.collect()
                torch.cuda.empty_cache()
            reason = " ".join([*reasons, "Plain torch is in use."]) if reasons else ""
            return load_fallback(self.memory_bytes, reason)
        except InvalidRequest as error:
            raise InvalidRequest(" ".join([*reasons, error.message]), code=error.code) from None

    def _list_arithmetics(self, reasons: list[str]) -> list[Arithmetic]:
        half = self.half_dtype
        if self.spec.precision == "exact":
            return []
        if 0 < self.launcher.capability < _MIN_CAPABILITY:
            reasons.append(
                f"The kernels need compute capability 8.0, and this GPU has {self.launcher.capability / 10}."
            )
            return []
        quantized = [Arithmetic(torch.int8, torch.int8, half), Arithmetic(torch.int8, half, half)]
        return [*(quantized if self.spec.precision == "auto" else ()), Arithmetic(half, half, half)]

    def _try_arithmetic(self, arithmetic: Arithmetic) -> GpuRunner | str:
        """Returns the runner, or why it cannot be used."""
        limits = self.plan_limits(arithmetic)
        check = LoadCheck(self.checkpoint, self.tokenizer, self.device, self.cache_directory, limits.context_tokens)
        result = check.get_cached_result(arithmetic)
        if result and (failure := result.describe_failure()):
            return failure
        expected_logits = [] if result else check.compute_expected_logits()
        smoothing = check.load_smoothing() if arithmetic.weights == torch.int8 else {}
        try:
            runner = self.build_runner(arithmetic, smoothing, limits)
            result = result or check.check_runner(runner, arithmetic, expected_logits)
        except Exception as error:  # Triton, ptxas and the C compiler each raise their own types.
            if isinstance(error, SubmeterError) or is_out_of_memory(error):
                raise
            log.exception("The %s kernels failed.", arithmetic.describe())
            if any(sign in str(error) for sign in _FATAL_CUDA_ERRORS):
                check.record_fault(arithmetic)
                raise SubmeterError(
                    f"The {arithmetic.describe()} kernels crashed. The next start skips them."
                ) from None
            return f"kernels did not compile or run ({type(error).__name__}; the replica's log has the details)"
        log.info("Load-time check of %s: %s", arithmetic.describe(), result)
        if not result.first_tokens <= MAX_DIVERGENCE:
            runner.first_token_logits = FirstTokenLogits(self.checkpoint)
        return result.describe_failure() or runner

    def plan_limits(self, arithmetic: Arithmetic) -> RunnerLimits:
        config = self.checkpoint.config
        return plan_memory(
            self.spec,
            config,
            self.memory_bytes,
            weight_bytes=estimate_weight_bytes(config, arithmetic),
            block_bytes=count_block_bytes(config, arithmetic.cache),
            page_bytes=PageLayout(config, arithmetic).page_bytes,
        )

    def build_runner(self, arithmetic: Arithmetic, smoothing: dict[str, Tensor], limits: RunnerLimits) -> GpuRunner:
        config = self.checkpoint.config
        torch.cuda.empty_cache()
        weights = load_weights(self.checkpoint, arithmetic, smoothing, self.device)
        tuning_directory = self.cache_directory if self.tunes_kernels else None
        configs = load_kernel_configs(self.launcher, config, arithmetic, weights, tuning_directory)
        torch.cuda.empty_cache()
        pool = AdapterPool(PageLayout(config, arithmetic), limits.adapter_pages, weights.smoothing, self.device)
        block_count = max(limits.block_count, CHECK_BLOCK_COUNT)
        model = DeviceModel(
            config, arithmetic, weights, pool, block_count=block_count, context_tokens=limits.context_tokens
        )
        runner = GpuRunner(model, self.launcher, configs, limits)
        if self.device.type == "cuda":
            runner.compile_kernels()
            runner.capture_graphs()
        return runner
