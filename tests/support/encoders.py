"""A tiny random BERT in the sentence-transformers layout. It needs no network."""

import json
import string

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

TEXTS = ["a", "What is Python?", "The river runs past the old mill. " * 12, "b c", "Twelve short words. " * 3]


def write_tiny_encoder(directory, pooling_modes=("mean",), initializer_range=0.02):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *string.ascii_letters, *string.punctuation]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    wrapper = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]", model_max_length=512)
    wrapper.save_pretrained(directory)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(tokens), initializer_range=initializer_range, **sizes)
    transformers.BertModel(config).save_pretrained(directory)

    module_paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"}
        for index, (name, path) in enumerate(module_paths.items())
    ]
    (directory / "modules.json").write_text(json.dumps(modules))
    (directory / "1_Pooling").mkdir()
    pooling = {
        "word_embedding_dimension": 64,
        "pooling_mode": pooling_modes[0] if len(pooling_modes) == 1 else pooling_modes,
    }
    (directory / "1_Pooling/config.json").write_text(json.dumps(pooling))
