"""A tiny random Llama as a GGUF file. Every byte of a text is one token, so a test can count them."""

import gguf
import numpy as np

WIDTH, INNER, HEADS, CONTEXT = 64, 128, 2, 8192
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"
_LETTERS = "abcdefghijklmnopqrstuvwxyz"


def write_gguf(path):
    """Its replies are letters, one a token."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *_LETTERS]
    kinds = [gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, *[gguf.TokenType.BYTE] * 256]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(INNER)
    writer.add_block_count(1)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types(kinds + [gguf.TokenType.NORMAL] * len(_LETTERS))
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)
    writer.add_chat_template(TEMPLATE)
    writer.add_sampling_top_k(1)  # Submeter's defaults must override it.

    shapes = {f"blk.0.attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
    shapes |= {"blk.0.ffn_gate": (INNER, WIDTH), "blk.0.ffn_up": (INNER, WIDTH), "blk.0.ffn_down": (WIDTH, INNER)}
    shapes |= dict.fromkeys(("token_embd", "output"), (len(tokens), WIDTH))
    random = np.random.default_rng(0)
    tensors = {name: random.normal(0, 0.02, shape) for name, shape in shapes.items()}
    tensors |= dict.fromkeys(("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"), np.ones(WIDTH))
    tensors["token_embd"][:, 0] = 1  # One constant feature, which the head turns into a taste for letters.
    tensors["output"][:, 0] = np.where(np.arange(len(tokens)) >= len(kinds), 2, -2)
    for name, tensor in tensors.items():
        writer.add_tensor(f"{name}.weight", tensor.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
