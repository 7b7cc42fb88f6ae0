"""Adapter files that are corrupt, or small but expensive to parse."""

import io
import json
import tracemalloc
import zipfile

import pytest

from submeter.core.errors import InvalidRequest
from submeter.engine.adapters.peft_loader import MAX_LORA_RANK, load_adapter
from submeter.engine.models.config import ModelConfig
from tests.control.test_stacking import upload
from tests.support.site import Clock, in_process

SIZES = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
MODEL_CONFIG = {"architectures": ["LlamaForCausalLM"], "max_position_embeddings": 8, **SIZES}
A, B = (f"model.layers.0.self_attn.q_proj.lora_{side}.weight" for side in "AB")
PEFT_CONFIG = '{"peft_type": "LORA"}'


def encode_safetensors(header, size=0):
    header = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(header).to_bytes(8, "little") + header + bytes(size)


def describe_tensor(shape, start, end, dtype="BF16"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


def encode_lora(rank=2, **extra_entries):
    size = 16 * rank
    return encode_safetensors(
        {A: describe_tensor([rank, 8], 0, size), B: describe_tensor([8, rank], size, 2 * size), **extra_entries},
        2 * size,
    )


def encode_zip():
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data.pkl", bytes(2**23))
    return file.getvalue()


def write_adapter(directory, weights, config):
    (directory / "adapter_model.safetensors").write_bytes(weights)
    (directory / "adapter_config.json").write_bytes(config if isinstance(config, bytes) else config.encode())
    return directory


INVALID_ADAPTERS = {
    "empty": (bytes, PEFT_CONFIG, "damaged"),
    "truncated": (lambda: encode_lora()[:-1], PEFT_CONFIG, "damaged"),
    "header past the end": (lambda: b"\xff" * 8 + b"{}", PEFT_CONFIG, "damaged"),
    "nested header": (lambda: encode_safetensors(b'{"a":' + b"[" * 100_000), PEFT_CONFIG, "damaged"),
    "huge header": (lambda: encode_lora(__metadata__={"a": " " * 2**22}), PEFT_CONFIG, "header .* is over 4 MiB"),
    "huge tensor": (lambda: encode_safetensors({A: describe_tensor([2**20, 2**20], 0, 2**41)}), PEFT_CONFIG, "damaged"),
    "huge empty tensor": (
        lambda: encode_safetensors({A: describe_tensor([0, 2**62], 0, 0)}),
        PEFT_CONFIG,
        "cannot be applied",
    ),
    "many dimensions": (
        lambda: encode_safetensors({A: describe_tensor([1] * 10_000, 0, 2)}, 2),
        PEFT_CONFIG,
        "cannot be applied",
    ),
    "huge foreign tensor": (
        lambda: encode_safetensors({"a": describe_tensor([2**22], 0, 2**23)}, 2**23),
        PEFT_CONFIG,
        "matches no projection",
    ),
    "integers": (lambda: encode_safetensors({A: describe_tensor([1], 0, 1, "I8")}, 1), PEFT_CONFIG, "are I8"),
    "one tensor twice": (
        lambda: encode_lora(**{f"base_model.model.{A}": describe_tensor([0], 0, 0)}),
        PEFT_CONFIG,
        "under two names",
    ),
    "huge rank": (lambda: encode_lora(2**18), PEFT_CONFIG, "rank is 262,144, and the limit is 256"),
    "another rank": (encode_lora, '{"peft_type": "LORA", "r": 1000000000}', "have rank 2, .* `r: 1000000000`"),
    "zip": (encode_zip, PEFT_CONFIG, "ZIP archive"),
    "nested config": (encode_lora, "[" * 100_000, "nested too deeply"),
    "nested setting": (
        encode_lora,
        f'{PEFT_CONFIG[:-1]}, "auto_mapping": {"[" * 200}{"]" * 200}}}',
        "nested too deeply",
    ),
}


@pytest.mark.parametrize(("weights", "config", "message"), INVALID_ADAPTERS.values(), ids=INVALID_ADAPTERS)
def test_an_invalid_adapter_is_refused_with_a_short_message_before_its_weights_are_read(
    tmp_path, weights, config, message
):
    write_adapter(tmp_path, weights(), config)
    tracemalloc.start()
    try:
        with pytest.raises(InvalidRequest, match=message) as error:
            load_adapter(tmp_path, ModelConfig.from_dict(MODEL_CONFIG))
        assert tracemalloc.get_traced_memory()[1] < 2**21 and len(error.value.message) < 500
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_highest_rank_is_taken_from_a_pattern_in_any_encoding(tmp_path, encoding):
    config = json.dumps({"peft_type": "LORA", "r": 8, "rank_pattern": {"q_proj": MAX_LORA_RANK}}).encode(encoding)
    (module,) = load_adapter(
        write_adapter(tmp_path, encode_lora(MAX_LORA_RANK), config), ModelConfig.from_dict(MODEL_CONFIG)
    ).modules["0.qkv_proj"]
    assert module.lora_a.shape == (MAX_LORA_RANK, 8)


async def test_an_import_that_is_refused_is_a_400_and_leaves_nothing(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MODEL_CONFIG))
    async with in_process(tmp_path / "data", {"models": [{"name": "base", "source": str(tmp_path)}]}, Clock()) as site:
        response = await upload(site.operator, "base", write_adapter(tmp_path, encode_zip(), PEFT_CONFIG))
        assert response.status == 400 and "ZIP archive" in response.message
        assert not (await site.operator.ok("GET", "/v1/custom-models"))["data"]
        assert not list((tmp_path / "data").rglob("adapter_*"))
