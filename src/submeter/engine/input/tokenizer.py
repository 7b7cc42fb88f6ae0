"""Converts text to token ids, and token ids to bytes."""

import functools
import json
import re
import secrets
from collections.abc import Iterable
from pathlib import Path

import tokenizers

from submeter.core.requests import Message, Object
from submeter.engine.errors import UnsupportedModel
from submeter.engine.input.chat_template import ChatTemplate, read_template_sources
from submeter.engine.input.tool_formats import PYTHON_TAG
from submeter.engine.models.files import read_json

# Byte-level vocabularies write a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES_BY_CODE_POINT = dict(enumerate(sorted(set(range(256)) - set(_PRINTABLE_BYTES)), start=0x100))
# These are not escaped: templates search earlier assistant messages for them, and they start no turn.
_THINK_TAGS = _THINK_START, _THINK_END = "<think>", "</think>"
_SPECIAL_TOKEN_NAMES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")


class Tokenizer:
    """A control token such as `<|im_end|>` is encoded as one only where the chat template wrote it.

    In a user's string, a secret separator is inserted between its characters. The tokenizer matches control tokens
    first and finds none there. Its normalizer then removes the separator, and the text is encoded like any other.
    """

    def __init__(self, directory: Path) -> None:
        definition = read_json(directory / "tokenizer.json")
        config = read_json(directory / "special_tokens_map.json", required=False)
        config |= read_json(directory / "tokenizer_config.json", required=False)
        template_sources = read_template_sources(directory, config)
        added_tokens = definition.get("added_tokens", [])
        control_tokens = _find_control_tokens(added_tokens, "\n".join(template_sources.values()))

        self._separator = "\ufdd0" + secrets.token_hex(8)
        self._control_pattern = re.compile("|".join(re.escape(token["content"]) for token in control_tokens) or "(?!)")
        for token in control_tokens:
            token["normalized"] = False
        remove_separator = {"type": "Replace", "pattern": {"String": self._separator}, "content": ""}
        normalizers = list(filter(None, [remove_separator, definition.get("normalizer")]))
        definition |= {"normalizer": {"type": "Sequence", "normalizers": normalizers}}
        self._tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition | {"truncation": None, "padding": None}))

        decoder = json.dumps(definition.get("decoder"), ensure_ascii=False)
        self.adds_prefix_space = "▁" in decoder
        """Whether a completion's first word has a leading space that is not part of the text."""
        if not self.adds_prefix_space and "ByteLevel" not in decoder:
            raise UnsupportedModel("tokenizers other than byte-level BPE and SentencePiece")
        self._added_bytes = {
            token["id"]: b"" if token["special"] else token["content"].encode() for token in added_tokens
        }
        self.decode_token = functools.cache(self._decode_token)
        """Returns the bytes that a token adds to a completion. A special token adds none."""
        self.max_token_length = max(map(len, self._tokenizer.get_vocab()))

        special_tokens = {name: _get_token_content(config.get(name)) for name in _SPECIAL_TOKEN_NAMES}
        self._bos_token = special_tokens["bos_token"]
        eos_token_ids = [*_read_eos_token_ids(directory), self._tokenizer.token_to_id(special_tokens["eos_token"])]
        self.eos_token_ids = frozenset(token_id for token_id in eos_token_ids if token_id is not None)
        think_ids: list[int | None] = list(map(self._tokenizer.token_to_id, _THINK_TAGS))
        self.think_start_id = None if None in think_ids else think_ids[0]
        self.think_end_id = None if None in think_ids else think_ids[1]
        self.python_tag_id: int | None = self._tokenizer.token_to_id(PYTHON_TAG)
        self._chat_template = ChatTemplate(template_sources, special_tokens, self._escape_control_tokens)
        self.tool_call_format = self._chat_template.tool_call_format

    def render_chat(self, messages: list[Message], options: Object, *, tools: list[Object] | None = None) -> str:
        return self._chat_template.render(messages, options, tools)

    def ends_in_reasoning(self, rendered: str) -> bool | None:
        """Returns whether a prompt ends inside a reasoning block, or None if the completion cannot have one."""
        ending = rendered[-40:].rstrip()
        return None if self.think_end_id is None or ending.endswith(_THINK_END) else ending.endswith(_THINK_START)

    def encode(self, text: str, *, rendered: bool) -> list[int]:
        """A raw prompt gets the model's BOS token, unless it starts with one. A `rendered` prompt is complete."""
        is_complete = rendered or bool(self._bos_token and text.startswith(self._bos_token))
        # Unlike `encode`, this releases the GIL.
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=not is_complete)
        return list(encoding.ids)

    def encode_continuation(self, text: str) -> list[int]:
        """Encodes as in the middle of a completion, where no prefix space is added."""
        prefix = "\x02" * self.adds_prefix_space
        return self.encode(prefix + text, rendered=True)[len(self.encode(prefix, rendered=True)) :]

    def decode_tokens(self, token_ids: Iterable[int]) -> bytes:
        return b"".join(map(self.decode_token, token_ids))

    def format_logprob(self, token_id: int, logprob: float) -> Object:
        """Returns an entry of the chat API's `logprobs`."""
        data = self.decode_token(token_id)
        text = data.decode(errors="backslashreplace") or self._tokenizer.id_to_token(token_id) or ""
        return {"token": text, "logprob": logprob, "bytes": list(data)}

    def _decode_token(self, token_id: int) -> bytes:
        if token_id in self._added_bytes:
            return self._added_bytes[token_id]
        token: str = self._tokenizer.id_to_token(token_id) or ""
        if not self.adds_prefix_space:
            return token.translate(_BYTES_BY_CODE_POINT).encode("latin-1")
        if re.fullmatch("<0x[0-9A-F]{2}>", token):
            return bytes.fromhex(token[3:5])
        return token.replace("▁", " ").encode()

    def _escape_control_tokens(self, text: str) -> str:
        return self._control_pattern.sub(lambda match: self._separator.join(match[0]), text)


def _find_control_tokens(added_tokens: list[Object], template_text: str) -> list[Object]:
    """Returns the special tokens, and the other added tokens that a chat template writes."""
    return [
        token
        for token in added_tokens
        if len(content := token["content"]) > 1
        and content.strip()
        and (token["special"] or (content in template_text and content not in _THINK_TAGS))
    ]


def _get_token_content(token: Object | str | None) -> str:
    return token["content"] if isinstance(token, dict) else token or ""


def _read_eos_token_ids(directory: Path) -> list[int | None]:
    configs = [read_json(directory / f"{name}.json", required=False) for name in ("config", "generation_config")]
    entries = [config.get("eos_token_id") for config in configs]
    return [token_id for entry in entries for token_id in (entry if isinstance(entry, list) else [entry])]
