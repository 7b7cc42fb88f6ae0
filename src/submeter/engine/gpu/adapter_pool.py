"""Keeps the adapters of recent steps in pages of device memory. `kernels/lora.py` describes how a step uses them."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from submeter.engine.adapters.peft_loader import AdapterModule, AdapterWeights
from submeter.engine.core.sequence import PreparedAdapter
from submeter.engine.gpu.kernels.lora import PAGE_RANK, USES_LORA, USES_OUTPUT_GAINS, ProjectionPages
from submeter.engine.gpu.kernels.quantization import quantize_weight
from submeter.engine.gpu.weights import Arithmetic, get_stored_input_size, list_projections, reorder_outputs
from submeter.engine.models.config import ModelConfig

_RANK: int = PAGE_RANK.value


@dataclass(frozen=True, eq=False)
class PagedAdapter:
    pages: Tensor
    """[pages, bytes], on the host."""
    weights: AdapterWeights
    usage: NDArray[np.int32]
    """`AdapterBatch.usage` for each projection."""

    @property
    def page_count(self) -> int:
        return len(self.pages)

    @property
    def is_lora(self) -> bool:
        return self.weights.method == "lora"


class AdapterPlan(NamedTuple):
    page_ids: list[int]
    row_pages: dict[PreparedAdapter | None, tuple[int, int, int, int]]
    """The fields that each row of that adapter gets."""
    usage: NDArray[np.int32]


class PageLayout:
    def __init__(self, config: ModelConfig, arithmetic: Arithmetic) -> None:
        self.projections, self._arithmetic = list_projections(config), arithmetic
        self._section_sizes = [
            byte_count
            for input_size, part_sizes in self.projections.values()
            for byte_count in (
                len(part_sizes) * _RANK * get_stored_input_size(input_size, arithmetic) * arithmetic.weights.itemsize,
                sum(part_sizes) * _RANK * arithmetic.activations.itemsize,
            )
        ]
        self.page_bytes = sum(self._section_sizes)

    def allocate_pages(self, page_count: int, device: torch.device) -> tuple[Tensor, dict[str, ProjectionPages]]:
        """Returns zeroed pages as bytes, and each projection's views of them."""
        pages = torch.zeros(page_count, self.page_bytes, dtype=torch.uint8, device=device)
        sections, views = iter(torch.split(pages, self._section_sizes, 1)), {}
        for name, (input_size, part_sizes) in self.projections.items():
            inputs, outputs = next(sections), next(sections)
            views[name] = ProjectionPages(
                torch.unflatten(inputs.view(self._arithmetic.weights), 1, (len(part_sizes) * _RANK, -1)),
                torch.unflatten(outputs.view(self._arithmetic.activations), 1, (-1, _RANK)),
                inputs.view(torch.float32)[:, :input_size],
                outputs.view(torch.float32)[:, : sum(part_sizes)],
            )
        return pages, views


class AdapterPool:
    def __init__(
        self, layout: PageLayout, page_count: int, smoothing: Mapping[str, Tensor], device: torch.device
    ) -> None:
        self._layout, self._smoothing = layout, smoothing
        self._pages, self.projection_pages = layout.allocate_pages(page_count, device)
        self._free_page_ids = list(range(page_count))
        self._resident: OrderedDict[PagedAdapter, list[int]] = OrderedDict()  # The least recently used first.

    def prepare_adapter(self, adapter: AdapterWeights) -> PagedAdapter:
        """Builds the adapter's pages on the host. Any thread may call it."""
        ranks = [
            len(each.lora_a) for modules in adapter.modules.values() for each in modules if each.lora_a is not None
        ]
        page_count = -(-max(ranks, default=1) // _RANK)
        pages, views = self._layout.allocate_pages(page_count, torch.device("cpu"))
        write_projection = self._write_lora if ranks else self._write_gains
        usage = [write_projection(name, view, adapter.modules.get(name, [])) for name, view in views.items()]
        return PagedAdapter(pages, adapter, np.array(usage, np.int32))

    def activate_adapters(self, adapters: Iterable[PreparedAdapter | None]) -> AdapterPlan:
        """Uploads those that are not on the device. The scheduler has made sure that together they fit."""
        paged = [adapter for adapter in dict.fromkeys(adapters) if isinstance(adapter, PagedAdapter)]
        for adapter in paged:
            if adapter in self._resident:
                self._resident.move_to_end(adapter)
        plan = AdapterPlan([], {None: (0, 0, 0, 0)}, np.zeros(len(self.projection_pages), np.int32))
        for adapter in sorted(paged, key=lambda each: each.is_lora):  # A range of one kind must not span the other.
            first = len(plan.page_ids)
            plan.page_ids.extend(self._resident.get(adapter) or self._upload_adapter(adapter))
            plan.row_pages[adapter] = (first, len(plan.page_ids), 0, 0) if adapter.is_lora else (0, 0, first + 1, 0)
            np.bitwise_or(plan.usage, adapter.usage, out=plan.usage)
        return plan

    def _upload_adapter(self, adapter: PagedAdapter) -> list[int]:
        """The copy is queued behind the steps that still read an evicted page."""
        while len(self._free_page_ids) < adapter.page_count:
            self._free_page_ids += self._resident.popitem(last=False)[1]
        self._resident[adapter] = page_ids = [self._free_page_ids.pop() for _ in range(adapter.page_count)]
        for page_id, page in zip(page_ids, adapter.pages, strict=True):
            self._pages[page_id].copy_(page, non_blocking=True)
        return page_ids

    def _write_lora(self, name: str, view: ProjectionPages, modules: list[AdapterModule]) -> int:
        page_count, output_size, _ = view.lora_b.shape
        part_offsets = np.cumsum([0, *self._layout.projections[name][1]]).tolist()
        lora_b = torch.zeros(output_size, page_count * _RANK)
        for module in modules:
            matrix_a, matrix_b = torch.tensor(module.lora_a), torch.tensor(module.lora_b).T
            if name in self._smoothing:
                matrix_a, scales = quantize_weight(matrix_a, self._smoothing[name])
                matrix_b = matrix_b * (scales * 127)
            padded_a = functional.pad(matrix_a, (0, 0, 0, page_count * _RANK - len(matrix_a)))
            first_rank = part_offsets.index(module.output_offset) * _RANK
            view.lora_a[:, first_rank : first_rank + _RANK] = padded_a.view(page_count, _RANK, -1)
            lora_b[module.output_offset : module.output_offset + len(matrix_b), : len(matrix_a)] = matrix_b
        # Other adapters' rows multiply B by zero, which gives zero only if B is finite.
        limit = torch.finfo(view.lora_b.dtype).max
        lora_b = reorder_outputs(name, lora_b.nan_to_num_().clamp_(-limit, limit))
        view.lora_b.copy_(lora_b.view(output_size, page_count, _RANK).transpose(0, 1))
        return int(USES_LORA.value) if modules else 0

    def _write_gains(self, name: str, view: ProjectionPages, modules: list[AdapterModule]) -> int:
        input_gains, output_gains = view.input_gains.fill_(1)[0], torch.ones(view.output_gains.shape[1])
        for module in modules:
            gains = torch.tensor(module.gains)
            (input_gains if module.scales_input else output_gains).narrow(0, module.output_offset, len(gains)).copy_(
                gains
            )
        view.output_gains[0] = reorder_outputs(name, output_gains)
        return int(USES_OUTPUT_GAINS.value) if any(not module.scales_input for module in modules) else 0
