"""Converts one sequence's sampled tokens to deltas of its choice."""

from submeter.core.replies import Piece
from submeter.core.requests import ChatRequest, Object, Request
from submeter.engine.core.engine_loop import SequenceOutput
from submeter.engine.core.model_runner import TokenLogprobs
from submeter.engine.errors import GenerationError
from submeter.engine.input.request_processor import Prompt
from submeter.engine.input.tokenizer import Tokenizer
from submeter.engine.output.response_parser import ResponseParser
from submeter.engine.output.token_mask import TokenMaskChannel


class OutputProcessor:
    def __init__(self, request: Request, index: int, prompt: Prompt, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.token_count = 0
        """The completion's tokens so far. Those that were sampled after it had finished do not count."""
        self._index, self._tokenizer = index, tokenizer
        self._prefix_space = b" " if isinstance(request, ChatRequest) and tokenizer.adds_prefix_space else b""
        stop_strings = [request.stop] if isinstance(request.stop, str) else request.stop or []
        self._parser = ResponseParser(tokenizer, vocab_size, prompt, stop_strings)
        self._mask_channel = TokenMaskChannel() if self._parser.has_grammar else None
        self.wait_for_token_mask = self._mask_channel.wait_for_mask if self._mask_channel else None
        self._send_token_mask()

    def process_output(self, output: SequenceOutput) -> Piece:
        """Call `close` once this has raised an exception or returned a `finish_reason`."""
        if output.finish_reason == "error":
            raise GenerationError("The model's values overflowed. If it is a custom model, its weights are faulty.")
        delta, parser = Piece(self._index, logprobs=[] if output.logprobs else None), self._parser
        has_stop_token = output.finish_reason == "stop"
        token_ids = output.token_ids[:-1] if has_stop_token else output.token_ids
        if self.token_count and delta.logprobs is None and parser.is_plain_text:
            delta.text = parser.decode_text(self._tokenizer.decode_tokens(token_ids))
            self.token_count += len(token_ids)
        else:
            self._parse_tokens(token_ids, output.logprobs, delta)
        if parser.finish_reason:
            parser.finish(delta, "length")
        elif output.finish_reason:
            self.token_count += has_stop_token
            parser.finish(delta, output.finish_reason)
        else:
            self._send_token_mask()
        return delta

    def close(self) -> None:
        """Releases the model thread if it is waiting for a token mask."""
        if self._mask_channel:
            self._mask_channel.close()

    def _parse_tokens(self, token_ids: list[int], logprobs: list[TokenLogprobs], delta: Piece) -> None:
        for position, token_id in enumerate(token_ids):
            data = self._tokenizer.decode_token(token_id)
            self._parser.parse_token(
                token_id, data if self.token_count else data.removeprefix(self._prefix_space), delta
            )
            self.token_count += 1
            if delta.logprobs is not None:
                delta.logprobs.append(self._format_logprobs(token_id, logprobs[position]))
            if self._parser.finish_reason:
                return

    def _format_logprobs(self, token_id: int, logprobs: TokenLogprobs) -> Object:
        top_logprobs = [self._tokenizer.format_logprob(*entry) for entry in logprobs.top_logprobs]
        return self._tokenizer.format_logprob(token_id, logprobs.logprob) | {"top_logprobs": top_logprobs}

    def _send_token_mask(self) -> None:
        if self._mask_channel:
            self._mask_channel.send_mask(self._parser.compute_token_mask())
