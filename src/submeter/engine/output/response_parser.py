"""Splits a completion's tokens into reasoning, text and tool calls, and tracks the grammar that constrains each."""

from submeter.core.replies import Piece
from submeter.engine.errors import GenerationError
from submeter.engine.input.request_processor import Prompt
from submeter.engine.input.tokenizer import Tokenizer
from submeter.engine.input.tool_formats import CALL_NAME_PREFIX, LLAMA3_FORMAT
from submeter.engine.output.detokenizer import IncrementalDetokenizer
from submeter.engine.output.token_mask import TokenMask
from submeter.engine.output.tool_parser import ToolCallParser, UnmarkedCallDetector


class ResponseParser:
    """A completion is reasoning, then text, then tool calls. Any of them may be absent.

    The methods that take a `delta` append to it.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, prompt: Prompt, stop_strings: list[str]) -> None:
        self.finish_reason: str | None = None
        """Set when a stop string or the end of a grammar finishes the completion."""
        self._tokenizer, self._vocab_size, self._stop_strings = tokenizer, vocab_size, stop_strings
        self._grammars = grammars = prompt.grammars
        self._format = tokenizer.tool_call_format
        self._reasoning_detokenizer = IncrementalDetokenizer([]) if prompt.ends_in_reasoning else None
        self._may_start_reasoning = prompt.ends_in_reasoning is False
        self._strips_whitespace = bool(prompt.ends_in_reasoning or grammars.response_matcher)
        self._has_content = False

        has_tools, is_unmarked = grammars.tool_call_matcher is not None, self._format is LLAMA3_FORMAT
        self._call_start = CALL_NAME_PREFIX if is_unmarked else self._format.start_marker
        self._call_start_ids = tokenizer.encode_continuation(self._call_start) if has_tools else []
        self._python_tag_id = tokenizer.python_tag_id if has_tools and is_unmarked else None
        self._forced_ids = self._call_start_ids.copy() if grammars.requires_tool_call else []
        detects_calls = has_tools and not grammars.response_matcher
        self._call_detector = UnmarkedCallDetector() if detects_calls and is_unmarked else None
        call_markers = [self._call_start] if detects_calls and not is_unmarked else []
        self._detokenizer = IncrementalDetokenizer([*stop_strings, *call_markers])
        response_matcher = None if grammars.requires_tool_call else grammars.response_matcher
        self._matcher = response_matcher.deep_copy() if response_matcher else None
        self._tool_call_parser: ToolCallParser | None = None
        self.has_grammar = has_tools or self._matcher is not None

    @property
    def is_plain_text(self) -> bool:
        """Whether all further tokens are text that needs no inspection, so that `decode_text` can take many at once."""
        return not (
            self.has_grammar
            or self._stop_strings
            or self._may_start_reasoning
            or self._reasoning_detokenizer
            or self._strips_whitespace
        )

    def decode_text(self, data: bytes) -> str:
        return self._detokenizer.decode_bytes(data)

    def compute_token_mask(self) -> bytes | None:
        """Returns the tokens that may come next, or None if all may."""
        if not (self._forced_ids or self._matcher):
            return None
        if self._reasoning_detokenizer:  # The completion cannot end before it has satisfied its grammar.
            mask = TokenMask(self._vocab_size, allow_all=True)
            mask.set_tokens(self._tokenizer.eos_token_ids, allowed=False)
            return bytes(mask)
        if self._matcher and not self._forced_ids:
            mask = TokenMask(self._vocab_size, self._matcher.compute_bitmask())
            if not self._has_content:
                mask.set_tokens([*self._call_start_ids[:1], self._python_tag_id], allowed=True)
        else:
            mask = TokenMask(self._vocab_size)
            mask.set_tokens(self._forced_ids[:1], allowed=True)
        if self._may_start_reasoning:
            mask.set_tokens([self._tokenizer.think_start_id], allowed=True)
        return bytes(mask)

    def parse_token(self, token_id: int, data: bytes, delta: Piece) -> None:
        may_start_reasoning, self._may_start_reasoning = self._may_start_reasoning, False
        if may_start_reasoning and token_id == self._tokenizer.think_start_id:
            self._reasoning_detokenizer, self._strips_whitespace = IncrementalDetokenizer([]), True
        elif self._reasoning_detokenizer and token_id == self._tokenizer.think_end_id:
            self._reasoning_detokenizer = None
        elif self._reasoning_detokenizer:
            delta.reasoning += self._reasoning_detokenizer.decode_bytes(data)
        else:
            self._parse_content(token_id, data, delta)
            self._has_content = True

    def finish(self, delta: Piece, reason: str) -> None:
        if self._matcher and (self._matcher.is_error() or (reason == "stop" and not self._matcher.is_accepting())):
            raise GenerationError("The schema has a dead end, or offers too many choices at once. Simplify it.")
        self._flush_text(delta)
        has_tool_calls = self._tool_call_parser is not None and reason == "stop"
        delta.finish_reason = self.finish_reason or ("tool_calls" if has_tool_calls else reason)

    def _parse_content(self, token_id: int, data: bytes, delta: Piece) -> None:
        if token_id == self._python_tag_id and not self._tool_call_parser:
            self._start_tool_calls(delta)
            return
        if self._matcher and not (self._has_content or self._forced_ids or self._matcher.validate_tokens([token_id])):
            self._forced_ids = self._call_start_ids.copy()  # It began a tool call instead of the JSON response.
        if self._forced_ids:
            del self._forced_ids[0]
            if not self._forced_ids:
                self._start_tool_calls(delta, self._call_start.removeprefix(self._format.start_marker))
            return
        if self._matcher:
            self._matcher.consume_token(token_id)
        if self._tool_call_parser:
            delta.tool_calls += self._tool_call_parser.parse_text(self._detokenizer.decode_bytes(data))
        else:  # The start marker may be a special token, which has no bytes.
            self._parse_text(self._call_start.encode() if [token_id] == self._call_start_ids else data, delta)
        if self._matcher and self._matcher.is_stopped():
            self.finish_reason = "tool_calls" if self._tool_call_parser else "stop"

    def _parse_text(self, data: bytes, delta: Piece) -> None:
        text, matched_stop = self._detokenizer.decode_bytes(data), self._detokenizer.matched_stop
        if self._strips_whitespace:
            text = text.lstrip()
            self._strips_whitespace = not text
        if detector := self._call_detector:
            detector.feed_text(text)
            if not (detector.is_decided or matched_stop):
                return
            text, self._call_detector = detector.buffer, None
            if detector.call_prefix:
                self._start_tool_calls(delta, detector.call_prefix, text + self._detokenizer.flush_text())
                return
        delta.text += text
        if matched_stop in self._stop_strings:
            self.finish_reason, delta.stop = "stop", matched_stop
        elif matched_stop:
            self._start_tool_calls(delta, self._detokenizer.text_after_stop)

    def _flush_text(self, delta: Piece) -> None:
        if self._call_detector:
            delta.text, self._call_detector = delta.text + self._call_detector.buffer, None
        delta.text += self._detokenizer.flush_text()

    def _start_tool_calls(self, delta: Piece, *generated_texts: str) -> None:
        """`generated_texts` are the start of the calls. One that the grammar rejects is dropped."""
        assert self._grammars.tool_call_matcher
        self._flush_text(delta)
        self._detokenizer = IncrementalDetokenizer([])
        self._matcher = self._grammars.tool_call_matcher.deep_copy()
        self._tool_call_parser = ToolCallParser(self._format)
        for text in filter(None, generated_texts):
            token_ids = self._tokenizer.encode_continuation(text)
            if self._matcher.validate_tokens(token_ids) == len(token_ids):
                self._matcher.consume_tokens(token_ids)
                delta.tool_calls += self._tool_call_parser.parse_text(text)
