"""Compiles a request's `response_format` and tools into llguidance matchers."""

import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property, lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from submeter.core.errors import InvalidRequest
from submeter.core.requests import ChatRequest, Object
from submeter.core.tools import Offer
from submeter.engine.input.grammar_rules import build_response_grammar, build_tool_call_grammar
from submeter.engine.input.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 200_000
GRAMMAR_CHECK_TIMEOUT_S = 5


@dataclass(frozen=True)
class OutputGrammars:
    """The constraints on one request's completions. Each choice copies the matchers."""

    response_matcher: LLMatcher | None = None
    tool_call_matcher: LLMatcher | None = None
    requires_tool_call: bool = False


class _GuidanceTokenizer:
    """A tokenizer as llguidance takes it. A special token begins with 0xFF, a byte that no grammar can match."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.tokens = [tokenizer.decode_token(token_id) or b"\xff<%d>" % token_id for token_id in range(vocab_size)]
        self.eos_token_id = min(tokenizer.eos_token_ids)
        self._tokenizer = tokenizer
        self._byte_token_ids = {data[0]: token_id for token_id, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, data: bytes) -> list[int]:
        token_ids = self._tokenizer.encode_continuation(data.decode(errors="replace"))
        if b"".join(self.tokens[token_id] for token_id in token_ids) == data:
            return token_ids
        return [self._byte_token_ids[byte] for byte in data if byte in self._byte_token_ids]


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size

    @cached_property
    def _guidance_tokenizer(self) -> LLTokenizer:
        wrapper = TokenizerWrapper(_GuidanceTokenizer(self._tokenizer, self._vocab_size))
        return LLTokenizer(wrapper, eos_token=sorted(self._tokenizer.eos_token_ids))

    def compile_request(self, request: ChatRequest, offer: Offer | None) -> OutputGrammars:
        response_matcher = tool_call_matcher = None
        if (schema := _get_response_schema(request.response_format)) is not None:
            if request.stop:
                raise InvalidRequest("`stop` would truncate the JSON. Remove it, or `response_format`.", param="stop")
            response_matcher = self._compile_grammar(build_response_grammar(schema), "response_format")
        if offer:
            grammar = build_tool_call_grammar(offer, self._tokenizer.tool_call_format)
            tool_call_matcher = self._compile_grammar(grammar, "tools")
        return OutputGrammars(response_matcher, tool_call_matcher, bool(offer and offer.required))

    def _compile_grammar(self, grammar: str, param: str) -> LLMatcher:
        if len(grammar) > MAX_GRAMMAR_CHARACTERS:
            raise InvalidRequest(f"`{param}` has over {MAX_GRAMMAR_CHARACTERS:,} characters. Shorten it.", param=param)
        try:
            _check_in_subprocess(grammar)
        except subprocess.SubprocessError:
            message = f"A schema in `{param}` is too complex to enforce. Simplify it."
            raise InvalidRequest(message, param=param) from None
        matcher = LLMatcher(self._guidance_tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()
        if matcher.is_error():
            cause = " ".join(matcher.get_error().split())[:300]
            raise InvalidRequest(f"A schema in `{param}` cannot be enforced: {cause}. Simplify it.", param=param)
        return matcher


@lru_cache(maxsize=256)
def _check_in_subprocess(grammar: str) -> None:
    command = [sys.executable, "-P", "-m", "submeter.engine.input.grammar_check"]
    subprocess.run(command, input=grammar.encode(), capture_output=True, timeout=GRAMMAR_CHECK_TIMEOUT_S, check=True)


def _get_response_schema(response_format: Object | None) -> Object | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    message = "`response_format` must be of the type text, json_object, or json_schema with a `json_schema.schema`."
    raise InvalidRequest(message, param="response_format")
