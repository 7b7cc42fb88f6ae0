"""A base model with a trainable adapter: its loss on a batch, and the gradients."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from llvmlite.binding import get_host_cpu_features
from peft import IA3Config, LoraConfig, PeftConfig, get_peft_model, get_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file
from torch.nn.attention import sdpa_kernel
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM

from submeter.core.tuning import Plan, TuningSpec
from submeter.engine.gpu.memory import limit_gpu_memory
from submeter.engine.hardware import choose_device, get_memory_bytes
from submeter.engine.models.files import MODEL_PATTERNS, find_weight_files, resolve_model_directory
from submeter.engine.sdpa import SDPA_BACKENDS
from submeter.tuning.examples import Example
from submeter.tuning.job import Job
from submeter.tuning.packing import BRANCH_TOKENS, Pack, packs
from submeter.tuning.progress import Score

_LOGIT_ROWS = 256
"""Logits are as wide as the vocabulary, so only this many rows exist at once."""
_CPU_ACTIVATION_BYTES = 2 * 2**30
_GPU_BRANCH_TOKENS = 2048


def adapter_config(spec: TuningSpec, plan: Plan) -> PeftConfig:
    common: dict[str, Any] = {"task_type": "CAUSAL_LM", "revision": spec.revision}
    if plan.lora_rank and plan.lora_alpha:
        layers = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
        return LoraConfig(r=plan.lora_rank, lora_alpha=plan.lora_alpha, target_modules=layers, **common)
    return IA3Config(target_modules=["k_proj", "v_proj", "down_proj"], feedforward_modules=["down_proj"], **common)


class Learner:
    """In bfloat16, only the products are rounded: the adapter and the residual stream stay in float32."""

    def __init__(self, job: Job) -> None:
        spec, self._model_config = job.spec, job.model_config
        self._device = torch.device(choose_device(spec.device))
        on_cuda = self._device.type == "cuda"
        limit_bytes = limit_gpu_memory(str(self._device), spec.gpu_memory_gb) if on_cuda else 0
        self._rounds = spec.precision != "exact" and _has_bfloat16(self._device)
        folder = resolve_model_directory(spec.source, MODEL_PATTERNS, spec.revision)
        find_weight_files(folder)  # Says what to do about a model that has only pickles.
        self._base: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=torch.bfloat16 if self._rounds else torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            attn_implementation="sdpa",
        )
        self._base.name_or_path = spec.source
        torch.manual_seed(spec.seed % 2**63)
        self.model: Any = get_peft_model(self._base, adapter_config(spec, job.schedule.plan)).to(self._device)
        self.model.eval()  # Without dropout, a resumed run needs no random state.
        self.weights: dict[str, torch.Tensor] = {n: w for n, w in self.model.named_parameters() if w.requires_grad}
        for module in self.model.modules():
            if isinstance(module, LoraLayer):
                module.cast_input_dtype_enabled = False  # Autocast would only cast it back.
        for layer in self._base.model.layers:
            layer.forward = partial(self._through_layer, layer.forward)

        on_cpu, model = self._device.type == "cpu", job.model_config
        if on_cuda:
            room = (limit_bytes - torch.cuda.memory_allocated(self._device)) // 4
        else:
            room = _CPU_ACTIVATION_BYTES if on_cpu else get_memory_bytes(str(self._device), 0) // 4
        self.kept_tokens = room // (4 * model.num_layers * (10 * model.hidden_size + 4 * model.intermediate_size))
        """A longer pack keeps only each layer's input for the backward pass, and computes the rest again."""
        self.branch_tokens = BRANCH_TOKENS if on_cpu else _GPU_BRANCH_TOKENS

    def learn(self, examples: list[Example]) -> Score:
        """Adds the gradients of the mean loss over all of the batch's taught tokens."""
        return self._score(examples, 1 / sum(int(part.taught.sum()) for example in examples for part in example))

    def evaluate(self, examples: list[Example]) -> Score:
        with torch.no_grad():
            return self._score(examples, None)

    def export(self, folder: Path) -> None:
        self.model.peft_config["default"].save_pretrained(str(folder))
        weights = get_peft_model_state_dict(self.model, save_embedding_layers=False)
        save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})

    @sdpa_kernel(SDPA_BACKENDS)  # The backward pass is inside too, since it recomputes checkpointed layers.
    def _score(self, examples: list[Example], token_weight: float | None) -> Score:
        score = Score()
        for pack in packs(examples, self.branch_tokens):
            states = self._states(pack)
            gradients = []
            chunks = (torch.split(whole, _LOGIT_ROWS) for whole in (states.detach(), self._tensor(pack.targets)))
            for rows, targets in zip(*chunks, strict=True):
                logits = self._base.lm_head(rows.requires_grad_().to(self._base.lm_head.weight.dtype)).float()
                loss = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
                score += Score(loss.item(), int((logits.argmax(-1) == targets).sum()), len(targets))
                if token_weight:
                    gradients += torch.autograd.grad(loss * token_weight, rows)
            if token_weight:
                torch.autograd.backward(states, torch.cat(gradients))
        return score

    def _states(self, pack: Pack) -> torch.Tensor:
        """The last layer's output, at the rows that are scored."""
        decoder = self._base.model
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._rounds):
            states: torch.Tensor = decoder(
                inputs_embeds=decoder.embed_tokens(self._tensor(pack.tokens))[None].float(),
                position_ids=self._tensor(pack.positions)[None],
                attention_mask=self._masks(pack) if pack.branches else None,
                use_cache=False,
            ).last_hidden_state
        return states[0, self._tensor(pack.rows)]

    def _through_layer(self, forward: Callable[..., Any], states: torch.Tensor, **inputs: Any) -> Any:
        if states.shape[1] > self.kept_tokens:
            return checkpoint(forward, states, use_reentrant=False, **inputs)
        return forward(states, **inputs)

    def _masks(self, pack: Pack) -> torch.Tensor | dict[str, torch.Tensor]:
        """Ready to be added to the scores. Given booleans, each layer would make and keep such a copy of its own."""
        masks = [
            self._tensor(pack.visible(window))[None, None].to(self._base.lm_head.weight.dtype).log()
            for window in sorted(set(self._model_config.sliding_windows))
        ]
        return masks[0] if len(masks) == 1 else {"sliding_attention": masks[0], "full_attention": masks[1]}

    def _tensor(self, array: Any) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)


def _has_bfloat16(device: torch.device) -> bool:
    """In hardware. Where it is emulated, it is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(get_host_cpu_features().get("avx512bf16"))
