"""Chooses each kernel's tile sizes for this card and model by timing a few candidates, and caches the choice."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import torch
import triton
from msgspec import Struct
from torch import Tensor

from submeter.engine.core.block_pool import BLOCK_SIZE
from submeter.engine.gpu.cache_files import read_or_create
from submeter.engine.gpu.graphs import capture_graph
from submeter.engine.gpu.kernels.attention import AttentionConfig, TileList, attend_tiles
from submeter.engine.gpu.kernels.kv_cache import LayerCache, Queries, pad_head_dim
from submeter.engine.gpu.kernels.launcher import KernelLauncher
from submeter.engine.gpu.kernels.matmul import Linear, TileConfig, multiply
from submeter.engine.gpu.memory import is_out_of_memory
from submeter.engine.gpu.weights import Arithmetic, DeviceWeights
from submeter.engine.models.config import ModelConfig

# The fields of `TileConfig`, by row count. The first that fits the card is the default.
_LARGE_TILES = [(128, 128, 128, 4, 3), (128, 128, 128, 8, 6), (128, 256, 128, 8, 4), (256, 128, 128, 8, 4),
                (128, 256, 64, 8, 4)]  # fmt: skip
_TILES: dict[int, Sequence[tuple[int, ...]]] = {
    16: [(16, 32, 256, 4, 6), (16, 32, 512, 4, 4), (16, 64, 256, 4, 4), (16, 64, 256, 4, 4, 4), (16, 32, 256, 4, 6, 2)],
    32: [(32, 32, 256, 4, 6), (32, 64, 256, 4, 4), (32, 64, 256, 4, 4, 4), (64, 64, 256, 4, 6), (64, 128, 128, 4, 4)],
    64: [(64, 64, 128, 4, 4), (64, 32, 256, 4, 8), (64, 64, 256, 4, 6), (64, 128, 128, 4, 4), (64, 64, 256, 4, 6, 2),
         (64, 128, 128, 4, 8, 4)],
    128: [(64, 128, 128, 4, 4), (64, 64, 256, 4, 6), (128, 64, 256, 8, 4), (128, 128, 128, 4, 3),
          (128, 256, 128, 8, 4), (128, 64, 256, 8, 4, 2), (128, 128, 128, 8, 6, 4)],
    256: [(64, 128, 128, 4, 4), (128, 64, 256, 8, 4), (128, 128, 128, 4, 3), (128, 128, 128, 8, 6),
          (128, 256, 128, 8, 4), (128, 128, 128, 8, 6, 2)],
    512: _LARGE_TILES,
    1024: _LARGE_TILES,
    2048: _LARGE_TILES,
}  # fmt: skip
# The fields of `AttentionConfig`. Loading the block id takes pipeline stages too, so 5 stages buffer two pages.
_DECODE_ATTENTION = [(16, 2, 3), (16, 1, 3), (16, 4, 3), (16, 2, 5), (16, 4, 5)]
_PREFILL_ATTENTION = [(64, 4, 3), (64, 4, 5), (128, 8, 3), (128, 8, 5)]
_DECODE_PROGRAMS_PER_MULTIPROCESSOR = 8
_SPLIT_PROJECTIONS = ("o_proj", "down_proj")
"""The norm that follows these adds their partial sums."""
_MIN_DESCRIPTOR_BYTES = 2**17
"""Drivers up to 13.1 can encode a faulty descriptor for a smaller tensor. A step may have half of its tile's rows."""
_TIMED_LAUNCHES = 8
_MAX_RELATIVE_ERROR = 0.02

log = logging.getLogger(__name__)

Launch = Callable[[int], Tensor]
"""Launches one candidate, and returns its output as [partial sums, ...].

Each value of the argument uses other memory, so that it does not stay in the L2 cache.
"""


class KernelConfigs(Struct, frozen=True):
    tiles: dict[str, dict[int, TileConfig]]
    """By the kind of projection, then by the largest row count that the tile is for."""
    decode_attention: AttentionConfig
    prefill_attention: AttentionConfig
    decode_tile_target: int

    def get_tile(self, name: str, row_count: int) -> TileConfig:
        tiles = self.tiles[_get_kind(name)]
        return tiles[next((limit for limit in tiles if limit >= row_count), max(tiles))]


def load_kernel_configs(
    launcher: KernelLauncher,
    config: ModelConfig,
    arithmetic: Arithmetic,
    weights: DeviceWeights,
    directory: Path | None,
) -> KernelConfigs:
    """`directory` is specific to the card and to the kernels' version. With None, nothing is timed or cached."""
    select_configs = partial(_select_kernel_configs, launcher, config, arithmetic, weights)
    if directory is None:
        return select_configs(is_timed=False)
    sizes = (config.hidden_size, config.intermediate_size, config.num_heads, config.num_kv_heads, config.head_dim)
    filename = "-".join(map(str, ("tiles", *sizes, config.vocab_size, *arithmetic.describe().split()))) + ".json"
    content = read_or_create(directory / filename, lambda: msgspec.json.encode(select_configs(is_timed=True)))
    return msgspec.json.decode(content, type=KernelConfigs)


def _select_kernel_configs(
    launcher: KernelLauncher, config: ModelConfig, arithmetic: Arithmetic, weights: DeviceWeights, *, is_timed: bool
) -> KernelConfigs:
    device = weights.embedding.device
    tile_target = -(-_DECODE_PROGRAMS_PER_MULTIPROCESSOR * launcher.multiprocessor_count // config.num_kv_heads)
    problems: dict[Any, dict[Any, Launch]] = dict(_list_matmul_problems(launcher, arithmetic, weights))
    problems.update(_list_attention_problems(launcher, config, arithmetic, device, tile_target))
    best = {key: next(iter(launches)) for key, launches in problems.items()}
    if is_timed:
        with launcher.compile_in_parallel():
            for launches in problems.values():
                for launch in launches.values():
                    launch(0)
        best = {key: _find_fastest(key, launches) for key, launches in problems.items()}
    decode_attention, prefill_attention = best.pop("decode"), best.pop("prefill")
    tiles = {kind: {rows: tile for (other, rows), tile in best.items() if other == kind} for kind, _ in best}
    return KernelConfigs(tiles, decode_attention, prefill_attention, tile_target)


def _get_kind(name: str) -> str:
    return name.rpartition(".")[2]


def list_tiles(launcher: KernelLauncher, name: str, linear: Linear, row_count: int) -> list[TileConfig]:
    """The candidates that fit the card's shared memory."""
    row_bytes = linear.weight[0].nbytes
    is_large = min(row_count, len(linear.weight)) * row_bytes >= 2 * _MIN_DESCRIPTOR_BYTES
    has_descriptors = launcher.capability >= 90 and row_bytes % 16 == 0 and is_large
    tiles = [TileConfig(*sizes) for sizes in _TILES[row_count]]  # type: ignore[arg-type]
    tiles = [
        tile._replace(uses_descriptors=has_descriptors and tile.block_m >= 64)
        for tile in tiles
        if (tile.block_m + tile.block_n) * tile.block_k_bytes * tile.num_stages < launcher.shared_memory_bytes
        and (tile.split_count == 1 or _get_kind(name) in _SPLIT_PROJECTIONS)
    ]
    return [*tiles, tiles[0]._replace(prefers_torch=True)] if linear.is_plain and name != "lm_head" else tiles


def _list_matmul_problems(
    launcher: KernelLauncher, arithmetic: Arithmetic, weights: DeviceWeights
) -> Iterator[tuple[tuple[str, int], dict[TileConfig, Launch]]]:
    for kind in dict.fromkeys(map(_get_kind, weights.linears)):
        linears = [linear for name, linear in weights.linears.items() if _get_kind(name) == kind]
        for row_count in _TILES:
            if kind == "lm_head" and row_count > 256:
                break
            # Rows of the weights stand in for inputs: zeros would draw less power, and run faster than real values.
            weight = linears[0].weight
            inputs = weight[torch.arange(row_count, device=weight.device) % len(weight)]
            scales = torch.ones(row_count, device=weight.device) if weight.dtype == torch.int8 else None
            dtype = torch.float32 if kind == "lm_head" else arithmetic.activations

            launch = partial(_launch_matmul, launcher, inputs, scales, linears, dtype)
            yield (
                (kind, row_count),
                {tile: partial(launch, tile) for tile in list_tiles(launcher, kind, linears[0], row_count)},
            )


def _launch_matmul(
    launcher: KernelLauncher,
    inputs: Tensor,
    scales: Tensor | None,
    linears: list[Linear],
    dtype: torch.dtype,
    tile: TileConfig,
    index: int,
) -> Tensor:
    output = linears[0].allocate_output(len(inputs), tile, dtype)
    multiply(launcher, inputs, scales, linears[index % len(linears)], tile, output)
    return output


def _list_attention_problems(
    launcher: KernelLauncher, config: ModelConfig, arithmetic: Arithmetic, device: torch.device, tile_target: int
) -> Iterator[tuple[str, dict[AttentionConfig, Launch]]]:
    """Decode is timed on tiles of 8 blocks, and prefill on a prompt of 2,048 tokens."""
    group, prompt_tokens = config.num_heads // config.num_kv_heads, 2048
    block_count = max(8 * tile_target, prompt_tokens // BLOCK_SIZE)
    cache = LayerCache.allocate(config, (block_count,), arithmetic.cache, device)
    row_count = max(prompt_tokens, tile_target)
    queries = Queries(
        cache.keys.new_zeros(row_count, config.num_heads, pad_head_dim(config.head_dim)),
        None if cache.scales is None else cache.scales.new_ones(row_count, config.num_heads),
    )
    for tensor in (*queries, *cache):
        if tensor is not None:
            tensor.random_(-2 if tensor.dtype != torch.float32 else 1, 3)  # Scales are float32, and positive.
    output = torch.zeros(row_count, config.num_heads, config.head_dim, dtype=arithmetic.activations, device=device)
    indexes = torch.arange(block_count + 1, dtype=torch.int32, device=device)

    def bind_launch(sizes: tuple[int, ...], *, is_decode: bool) -> tuple[AttentionConfig, Launch]:
        candidate = AttentionConfig(max(sizes[0], triton.next_power_of_2(group)), *sizes[1:])
        size = candidate.count_tile_tokens(group)
        tiles = [(start, min(size, prompt_tokens - start), 0, start, 0, 1) for start in range(0, prompt_tokens, size)]
        tiles.reverse()
        if is_decode:
            tiles = [(row, 1, 8 * row, 8 * BLOCK_SIZE - 1, 0, 1) for row in range(tile_target)]
        row_starts = indexes[: len(tiles) + 1] if is_decode else None
        tile_list = TileList(indexes.new_tensor(tiles), indexes.new_tensor([len(tiles)]), len(tiles), row_starts)

        def launch(_: int) -> Tensor:
            attend_tiles(
                launcher,
                queries,
                cache,
                output,
                block_tables=indexes,
                tile_list=tile_list,
                window=None,
                config=candidate,
            )
            return output[None]

        return candidate, launch

    yield "decode", dict(bind_launch(sizes, is_decode=True) for sizes in _DECODE_ATTENTION)
    yield "prefill", dict(bind_launch(sizes, is_decode=False) for sizes in _PREFILL_ATTENTION)


def _find_fastest[Candidate: tuple[int, ...]](key: object, launches: dict[Candidate, Launch]) -> Candidate:
    """Skips a candidate that cannot run on this card, or whose output differs from that of the first that can."""
    expected, timings = None, dict.fromkeys(launches, math.inf)
    for candidate, launch in launches.items():
        try:
            output = launch(0).sum(0, dtype=torch.float32)
        except (triton.TritonError, RuntimeError) as error:
            if is_out_of_memory(error) or isinstance(error, torch.AcceleratorError):
                raise
            log.debug("%s: %s cannot run: %r", key, candidate, error)
            continue
        expected = output if expected is None else expected
        if torch.dist(output, expected) <= _MAX_RELATIVE_ERROR * expected.norm():
            del output
            timings[candidate] = _measure_microseconds(launch)
    log.debug("%s: %s", key, " ".join(f"{time:.1f}:{[*map(int, each)]}" for each, time in timings.items()))
    return min(timings, key=timings.__getitem__)


def _measure_microseconds(launch: Launch) -> float:
    """Times a CUDA graph, since Python takes longer to launch a small kernel than the GPU takes to run it."""

    def launch_repeatedly() -> None:
        for index in range(_TIMED_LAUNCHES):
            launch(index)

    torch.cuda.empty_cache()  # Frees the previous graph's memory pool, which a capture cannot do for itself.
    graph = capture_graph(launch_repeatedly)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(5)]  # type: ignore[no-untyped-call]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return 1000 * float(min(start.elapsed_time(end) for start, end in pairwise(events))) / _TIMED_LAUNCHES
