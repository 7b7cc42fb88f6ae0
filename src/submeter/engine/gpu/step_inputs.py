"""A step's description as one int32 buffer with a fixed layout, so that one copy updates any CUDA graph's inputs."""

import math
from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from submeter.engine.core.block_pool import BLOCK_SIZE
from submeter.engine.core.sequence import Sequence
from submeter.engine.gpu.adapter_pool import AdapterPlan
from submeter.engine.gpu.kernels.attention import TILE_FIELD_COUNT
from submeter.engine.gpu.kernels.lora import ROW_FIELD_COUNT

_ALIGNMENT = 4
"""In words. Triton compiles a slower variant of a kernel for a pointer that is not a multiple of 16 bytes."""
_MIN_SPLIT_BLOCKS = 2


class StepInputs(NamedTuple):
    """Views of the buffer, on the host or on the device. The rows of one-token (decode) entries come first."""

    token_ids: Any
    positions: Any
    slots: Any
    row_pages: Any
    output_rows: Any
    adapter_page_ids: Any
    adapter_usage: Any
    decode_tile_count: Any
    decode_row_starts: Any
    decode_tiles: Any
    prefill_tile_count: Any
    prefill_tiles: Any
    block_tables: Any


class StepShape(NamedTuple):
    """All that a step's kernel launches depend on, and so the key of its CUDA graph."""

    row_count: int
    """With padding."""
    sequence_count: int
    """The most sequences, and so the most decode rows and output rows."""
    has_prefill: bool
    has_adapters: bool


class PackedStep(NamedTuple):
    buffer: NDArray[np.int32]
    row_count: int
    has_prefill: bool
    has_adapters: bool
    end_rows: dict[Sequence, int]
    """The index after each sequence's last row."""
    output_indexes: dict[Sequence, int]
    """Each sequence's index into `output_rows`."""


@dataclass(frozen=True, kw_only=True)
class StepLayout:
    max_rows: int
    max_sequences: int
    max_context_blocks: int
    max_adapter_pages: int
    projection_count: int
    prefill_tile_tokens: int
    decode_tile_target: int
    """The number of decode tiles that fills the GPU. Each row may add one more by rounding."""

    @cached_property
    def _sections(self) -> list[tuple[int, tuple[int, ...]]]:
        rows, sequences, tile_fields = self.max_rows, self.max_sequences, TILE_FIELD_COUNT.value
        shapes = StepInputs(
            token_ids=(rows,),
            positions=(rows,),
            slots=(rows,),
            row_pages=(rows, ROW_FIELD_COUNT.value),
            output_rows=(sequences,),
            adapter_page_ids=(self.max_adapter_pages,),
            adapter_usage=(self.projection_count, _ALIGNMENT),
            decode_tile_count=(1,),
            decode_row_starts=(sequences + 1,),
            decode_tiles=(sequences + self.decode_tile_target, tile_fields),
            prefill_tile_count=(1,),
            prefill_tiles=(sequences + rows // self.prefill_tile_tokens, tile_fields),
            block_tables=(-1,),
        )
        sizes = (math.prod(shape) + -math.prod(shape) % _ALIGNMENT for shape in shapes[:-1])
        return list(zip(accumulate(sizes, initial=0), shapes, strict=True))

    @property
    def max_buffer_size(self) -> int:
        return self._sections[-1][0] + self.max_sequences * self.max_context_blocks

    def split_buffer(self, buffer: Any) -> StepInputs:
        """`buffer` is an array or a tensor."""
        *fixed, (tables_offset, _) = self._sections
        views = (buffer[offset : offset + math.prod(shape)].reshape(shape) for offset, shape in fixed)
        return StepInputs._make([*views, buffer[tables_offset:]])

    def pack_step(
        self, token_counts: Mapping[Sequence, int], adapters: AdapterPlan, sampled_indexes: Mapping[Sequence, int]
    ) -> PackedStep:
        """`sampled_indexes` gives, for a sequence with a token in flight, its index in the previous step's sample."""
        row_pages = adapters.row_pages
        sequences = sorted(token_counts, key=lambda each: (token_counts[each] > 1, row_pages[each.adapter]))
        token_ids, block_tables, entries = array("i"), list[int](), list[int]()
        for sequence in sequences:
            start, count = sequence.computed_count, token_counts[sequence]
            token_ids += sequence.token_ids[start : start + count]
            if start + count > len(sequence.token_ids):
                token_ids.append(-1 - sampled_indexes[sequence])
            entries += start, count, len(block_tables)
            block_tables += sequence.block_ids
        starts, counts, table_offsets = np.array(entries, np.int32).reshape(-1, 3).T
        end_rows, row_count, decode_count = counts.cumsum(), len(token_ids), int((counts == 1).sum())
        first_rows = end_rows - counts

        buffer = np.zeros(self._sections[-1][0] + len(block_tables), np.int32)
        inputs = self.split_buffer(buffer)
        inputs.block_tables[:], inputs.token_ids[:row_count] = block_tables, token_ids
        inputs.positions[:row_count] = positions = np.arange(row_count) + (starts - first_rows).repeat(counts)
        block_ids = inputs.block_tables[table_offsets.repeat(counts) + positions // BLOCK_SIZE]
        inputs.slots[:row_count], inputs.slots[row_count:] = block_ids * BLOCK_SIZE + positions % BLOCK_SIZE, -1
        inputs.output_rows[: len(sequences)] = end_rows - 1
        if adapters.page_ids:
            inputs.row_pages[:row_count] = np.repeat([row_pages[each.adapter] for each in sequences], counts, 0)
            inputs.adapter_page_ids[: len(adapters.page_ids)] = adapters.page_ids
            inputs.adapter_usage[:, 0] = adapters.usage
        self._plan_decode_tiles(inputs, starts[:decode_count], table_offsets[:decode_count])
        prefill = np.stack([first_rows, counts, table_offsets, starts], 1)[decode_count:]
        self._plan_prefill_tiles(inputs, prefill.tolist())
        return PackedStep(
            buffer,
            row_count,
            decode_count < len(sequences),
            bool(adapters.page_ids),
            dict(zip(sequences, end_rows.tolist(), strict=True)),
            {sequence: index for index, sequence in enumerate(sequences)},
        )

    def _plan_decode_tiles(self, inputs: StepInputs, positions: NDArray[Any], table_offsets: NDArray[Any]) -> None:
        """Splits each row's context in proportion to its length, so that all tiles take about the same time."""
        block_counts = positions // BLOCK_SIZE + 1
        split_blocks = max(-(-int(block_counts.sum()) // self.decode_tile_target), _MIN_SPLIT_BLOCKS)
        split_counts = np.maximum((block_counts + split_blocks // 2) // split_blocks, 1)
        rows = np.arange(len(positions)).repeat(split_counts)
        row_starts = inputs.decode_row_starts
        row_starts[1:], inputs.decode_tile_count[0] = len(rows), len(rows)
        row_starts[1 : len(positions) + 1] = split_counts.cumsum()
        split_indexes = np.arange(len(rows)) - row_starts[rows]
        fields = (rows, np.ones_like(rows), table_offsets[rows], positions[rows], split_indexes, split_counts[rows])
        inputs.decode_tiles[: len(rows)] = np.stack(fields, 1)

    def _plan_prefill_tiles(self, inputs: StepInputs, entries: list[list[int]]) -> None:
        size = self.prefill_tile_tokens
        tiles = [
            (first_row + offset, min(size, count - offset), table_offset, start + offset, 0, 1)
            for first_row, count, table_offset, start in entries
            for offset in range(0, count, size)
        ]
        if tiles:
            inputs.prefill_tile_count[0] = len(tiles)
            inputs.prefill_tiles[: len(tiles)] = sorted(tiles, key=lambda tile: -tile[3])  # The longest start first.
