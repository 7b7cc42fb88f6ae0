import pytest
import torch
from torch.nn import functional

from submeter.engine.gpu.autotune import list_tiles
from submeter.engine.gpu.kernels.matmul import Linear, TileConfig, multiply
from tests.gpu.support import DEVICE, HALF, HAS_GPU, build_launcher, ignore_interpreter_warnings

pytestmark = ignore_interpreter_warnings

ROW_COUNT, OUTPUT_SIZE = (410, 416) if HAS_GPU else (150, 160)
# With the default tiles, the other tests reach neither split products nor tensor descriptors.
INTERPRETED_TILES = [TileConfig(64, 64, 128, 4, 2, 4), TileConfig(64, 64, 128, 4, 2, uses_descriptors=True)]


@pytest.mark.parametrize("kind", ["down_proj", "gate_up_proj"])
@pytest.mark.parametrize("dtype", [torch.int8, HALF], ids=["int8", "half"])
def test_each_tile_size_gives_the_same_product(kind, dtype):
    torch.manual_seed(0)
    inputs, weight = (torch.randint(-127, 128, (rows, 704), device=DEVICE) for rows in (ROW_COUNT, OUTPUT_SIZE))
    input_scales, weight_scales = (torch.rand(len(each), device=DEVICE) / 400 for each in (inputs, weight))
    float_inputs, float_weight = inputs * input_scales[:, None], weight * weight_scales[:, None]
    expected, is_gated = float_inputs @ float_weight.T, kind == "gate_up_proj"
    if is_gated:
        expected = functional.silu(expected[:, ::2]) * expected[:, 1::2]
    if dtype != torch.int8:
        inputs, weight, input_scales, weight_scales = float_inputs, float_weight, None, None
    launcher, linear = build_launcher(), Linear(weight.to(dtype), weight_scales, None, (OUTPUT_SIZE,), is_gated)
    tiles = INTERPRETED_TILES[is_gated:]
    if HAS_GPU:
        tiles = {tile for row_count in (16, 64, 128, 2048) for tile in list_tiles(launcher, kind, linear, row_count)}

    def compute_product(tile):
        output = linear.allocate_output(len(inputs), tile, HALF).fill_(torch.nan)
        multiply(launcher, inputs.to(dtype), input_scales, linear, tile, output)
        return output.float().sum(0)

    for tile in tiles:
        assert (compute_product(tile) - expected).norm() < 0.01 * expected.norm(), tile
