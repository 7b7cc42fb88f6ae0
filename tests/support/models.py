"""Tiny random models, with a SentencePiece-style tokenizer whose template writes the start token."""

import json
import string

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

MARKERS = ["<unk>", "<s>", "</s>", "[TURN]"]
PIECES = [*MARKERS, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.ascii_letters, *string.punctuation]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[TURN]{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "{{ eos_token }}{% endfor %}[TURN]assistant:"
)


def write_tokenizer(folder, template=TEMPLATE):
    vocabulary = {piece: number for number, piece in enumerate(PIECES)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def tiny_model(folder, family="Llama", dtype=torch.float32, **settings):
    """No size is a multiple of a tile. Returns the model in float32."""
    sizes = {"vocab_size": len(PIECES), "hidden_size": 96, "intermediate_size": 200, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
    config = getattr(transformers, f"{family}Config")(**sizes | settings)
    torch.manual_seed(0)
    model = getattr(transformers, f"{family}ForCausalLM")(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.copy_(parameter.normal_(1 if "norm" in name else 0, 0.1).to(dtype))
    model.to(dtype).save_pretrained(folder, max_shard_size="300KB")
    write_tokenizer(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
