"""Writes a random checkpoint with Llama 3.1 8B's shapes, and random adapters for it."""

import json
from concurrent.futures import ThreadPoolExecutor

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "eos_token_id": 0,
    "dtype": "bfloat16",
}
LORA_RANK = 16


def list_matrix_shapes(config):
    hidden, intermediate = config["hidden_size"], config["intermediate_size"]
    kv_size = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    attention = {"q": (hidden, hidden), "k": (kv_size, hidden), "v": (kv_size, hidden), "o": (hidden, hidden)}
    mlp = {"gate": (intermediate, hidden), "up": (intermediate, hidden), "down": (hidden, intermediate)}
    return {
        f"{block}.{name}_proj": shape
        for block, shapes in (("self_attn", attention), ("mlp", mlp))
        for name, shape in shapes.items()
    }


def draw_tensor(shape, deviation, mean=0):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(mean, deviation).cpu()


def write_checkpoint(directory, config):
    """Each layer's update is small beside the residual stream, as in a trained model.

    With equal deviations throughout, a deep random network amplifies rounding, and fails the load-time check.
    """
    hidden, layer_count = config["hidden_size"], config["num_hidden_layers"]

    def write_shard(layer):
        if layer == layer_count:
            shape = (config["vocab_size"], hidden)
            tensors = {"model.embed_tokens": draw_tensor(shape, 1), "lm_head": draw_tensor(shape, 2 * hidden**-0.5)}
            tensors["model.norm"] = draw_tensor(hidden, 0.1, mean=1)
        else:
            tensors = {f"{name}_layernorm": draw_tensor(hidden, 0.1, mean=1) for name in ("input", "post_attention")}
            for name, shape in list_matrix_shapes(config).items():
                depth = layer_count if name.endswith(("o_proj", "down_proj")) else 1
                tensors[name] = draw_tensor(shape, (depth * shape[1]) ** -0.5)
            tensors = {f"model.layers.{layer}.{name}": tensor for name, tensor in tensors.items()}
        tensors, filename = {f"{name}.weight": each for name, each in tensors.items()}, f"model-{layer}.safetensors"
        save_file(tensors, directory / filename, {"format": "pt"})
        return dict.fromkeys(tensors, filename)

    directory.mkdir(parents=True)
    with ThreadPoolExecutor(8) as executor:
        shards = list(executor.map(write_shard, range(layer_count + 1)))
    index = {"metadata": {}, "weight_map": {name: filename for shard in shards for name, filename in shard.items()}}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    write_tokenizer(directory, config["vocab_size"])
    (directory / "config.json").write_text(json.dumps(config))


def write_tokenizer(directory, vocab_size):
    pieces = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += [f"Ġword{index}" for index in range(len(pieces), vocab_size)]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(directory / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))


def write_adapter(directory, config, method):
    """A LoRA covers all seven projections of every layer. T-Few covers keys, values and the inner activation."""
    shapes, tensors = list_matrix_shapes(config), {}
    for layer in range(config["num_hidden_layers"]):
        for name, (output_size, input_size) in shapes.items():
            prefix = f"base_model.model.model.layers.{layer}.{name}"
            if method == "lora":
                tensors[f"{prefix}.lora_A.weight"] = draw_tensor((LORA_RANK, input_size), input_size**-0.5)
                tensors[f"{prefix}.lora_B.weight"] = draw_tensor((output_size, LORA_RANK), 0.01)
            elif name.endswith(("k_proj", "v_proj", "down_proj")):
                shape = (1, input_size) if name.endswith("down_proj") else (output_size, 1)
                tensors[f"{prefix}.ia3_l"] = draw_tensor(shape, 0.1, mean=1)
    settings = {"peft_type": "IA3"}
    if method == "lora":
        modules = [name.rpartition(".")[2] for name in shapes]
        settings = {"peft_type": "LORA", "r": LORA_RANK, "lora_alpha": LORA_RANK, "target_modules": modules}
    directory.mkdir(parents=True)
    save_file(tensors, directory / "adapter_model.safetensors")
    (directory / "adapter_config.json").write_text(json.dumps(settings))
