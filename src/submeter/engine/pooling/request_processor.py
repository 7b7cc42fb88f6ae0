"""Converts an embeddings request to token ids, within the model's length limit."""

from pathlib import Path

from tokenizers import Tokenizer

from submeter.core.errors import InvalidRequest
from submeter.core.requests import EmbeddingRequest
from submeter.engine.pooling.config import PoolingConfig

_MAX_CHARACTERS_PER_TOKEN = 200
"""More than any token spans, so the text past `max_tokens` times this need not be tokenized."""


class EmbeddingRequestProcessor:
    def __init__(self, directory: Path, config: PoolingConfig, max_tokens: int) -> None:
        self.max_tokens, self._config = max_tokens, config
        self._tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._special_token_count = self._tokenizer.num_special_tokens_to_add(False)

    def tokenize_inputs(self, request: EmbeddingRequest) -> list[list[int]]:
        direction = {"START": "left", "END": "right"}.get(request.truncate or "")
        texts, max_characters = request.texts, self.max_tokens * _MAX_CHARACTERS_PER_TOKEN
        clipped = (text[-max_characters:] if direction == "left" else text[:max_characters] for text in texts)
        prompts = [self._config.prompt_prefix + text for text in clipped]
        prompts = [prompt.lower() for prompt in prompts] if self._config.lower_case else prompts
        encodings = self._tokenizer.encode_batch_fast(prompts, add_special_tokens=False)
        for index, (text, encoding) in enumerate(zip(texts, encodings, strict=True)):
            token_count, is_clipped = len(encoding) + self._special_token_count, len(text) > max_characters
            if direction:
                encoding.truncate(self.max_tokens - self._special_token_count, direction=direction)
            elif token_count > self.max_tokens or is_clipped:
                raise InvalidRequest(
                    f"Input {index} has {'over ' * is_clipped}{token_count} tokens, and this model takes "
                    f"{self.max_tokens}. Shorten it, or set `truncate` to START or END.",
                    code="context_length_exceeded",
                    param=f"input[{index}]",
                )
        return [self._tokenizer.post_process(encoding).ids for encoding in encodings]
