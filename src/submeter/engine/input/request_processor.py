"""Validates a request against the model, and converts it to token ids and sampling parameters."""

from dataclasses import dataclass, field

import msgspec

from submeter.core.errors import InvalidRequest
from submeter.core.requests import ChatRequest, Request
from submeter.core.tools import Offer
from submeter.engine.core.sampling_params import SamplingParams
from submeter.engine.input.grammar import GrammarCompiler, OutputGrammars
from submeter.engine.input.tokenizer import Tokenizer

_ALWAYS_RENDERED_BYTES = 2**20
"""Smaller input is not refused before rendering: a template may drop much of it, such as earlier reasoning."""


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    max_tokens: int
    echo_text: str = ""
    """The text that each completion of this prompt begins with."""
    grammars: OutputGrammars = field(default_factory=OutputGrammars)
    ends_in_reasoning: bool | None = None
    """None if the completion cannot have reasoning."""


class RequestProcessor:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, context_tokens: int) -> None:
        self.tokenizer, self.vocab_size, self._context_tokens = tokenizer, vocab_size, context_tokens
        self._grammar_compiler = GrammarCompiler(tokenizer, vocab_size)

    def build_prompts(self, request: Request) -> list[Prompt]:
        _reject_unsupported_parameters(request)
        self._validate_token_ids(list(request.logit_bias or ()), "logit_bias")
        if isinstance(request, ChatRequest):
            text = self._render_chat(request, offer := Offer.of(request))
            token_ids = self._encode_text(text, "messages")
            max_tokens = self._resolve_max_tokens(request, len(token_ids), "messages")
            grammars = self._grammar_compiler.compile_request(request, offer)
            return [Prompt(token_ids, max_tokens, "", grammars, self.tokenizer.ends_in_reasoning(text))]
        prompts = []
        for prompt in request.prompts:
            token_ids = self._encode_text(prompt, "prompt") if isinstance(prompt, str) else prompt
            self._validate_token_ids(token_ids, "prompt")
            max_tokens = self._resolve_max_tokens(request, len(token_ids), "prompt")
            prompts.append(Prompt(token_ids, max_tokens, self.decode_prompt(prompt) if request.echo else ""))
        return prompts

    def build_sampling_params(self, request: Request, prompt: Prompt, choice_index: int) -> SamplingParams:
        """An absent parameter gets OpenAI's default, whatever the model's `generation_config.json` says."""
        if isinstance(request, ChatRequest):
            top_logprobs = (request.top_logprobs or 0) if request.logprobs else None
        else:
            top_logprobs = request.logprobs
        return SamplingParams(
            max_tokens=prompt.max_tokens,
            stop_token_ids=frozenset() if request.ignore_eos else self.tokenizer.eos_token_ids,
            temperature=1.0 if request.temperature is None else request.temperature,
            top_k=max(request.top_k or 0, 0),
            top_p=1.0 if request.top_p is None else request.top_p,
            min_p=request.min_p or 0.0,
            presence_penalty=request.presence_penalty or 0.0,
            frequency_penalty=request.frequency_penalty or 0.0,
            repetition_penalty=request.repetition_penalty or 1.0,
            logit_bias=request.logit_bias or {},
            seed=None if request.seed is None else (request.seed % 2**64, choice_index),
            top_logprobs=top_logprobs,
        )

    def count_prompt_tokens(self, request: ChatRequest) -> int:
        return len(self._encode_text(self._render_chat(request, Offer.of(request)), "messages"))

    def decode_prompt(self, prompt: str | list[int]) -> str:
        return prompt if isinstance(prompt, str) else self.tokenizer.decode_tokens(prompt).decode(errors="replace")

    def _render_chat(self, request: ChatRequest, offer: Offer | None) -> str:
        # Rendering can take a hundred times the memory of its input.
        size = len(msgspec.json.encode((request.messages, offer and offer.functions, request.chat_template_kwargs)))
        if size > _ALWAYS_RENDERED_BYTES:
            self._validate_text_length(size, "messages")
        options = {"enable_thinking": False} if request.reasoning_effort == "none" else {}
        return self.tokenizer.render_chat(
            request.messages, options | (request.chat_template_kwargs or {}), tools=offer.functions if offer else None
        )

    def _encode_text(self, text: str, param: str) -> list[int]:
        self._validate_text_length(len(text), param)
        return self.tokenizer.encode(text, rendered=param == "messages")

    def _validate_text_length(self, character_count: int, param: str) -> None:
        if (min_tokens := character_count // self.tokenizer.max_token_length) > self._context_tokens:
            raise self._build_context_error(f"the prompt has more than {min_tokens}", param)

    def _resolve_max_tokens(self, request: Request, prompt_length: int, param: str) -> int:
        if not prompt_length:
            raise InvalidRequest("The prompt is empty. Send at least one token.", param=param)
        remaining_tokens = self._context_tokens - prompt_length
        max_tokens = request.max_tokens or remaining_tokens
        max_tokens = max(min(max_tokens, remaining_tokens) if request.fit_context else max_tokens, 1)
        if max_tokens > remaining_tokens:
            breakdown = f"{prompt_length} in the prompt and {max_tokens} for the reply"
            raise self._build_context_error(f"this request needs {prompt_length + max_tokens}: {breakdown}", param)
        return max_tokens

    def _validate_token_ids(self, token_ids: list[int], param: str) -> None:
        if (max_id := max(token_ids, default=0)) >= self.vocab_size:
            message = f"`{param}` holds the token id {max_id}, but this model's ids end at {self.vocab_size - 1}."
            raise InvalidRequest(message, param=param)

    def _build_context_error(self, cause: str, param: str) -> InvalidRequest:
        return InvalidRequest(
            f"This model's maximum context length is {self._context_tokens} tokens, but {cause}. "
            "Shorten the prompt or lower `max_tokens`.",
            code="context_length_exceeded",
            param=param,
        )


def _reject_unsupported_parameters(request: Request) -> None:
    unsupported: dict[str, object]
    if isinstance(request, ChatRequest):
        unsupported = {
            "reasoning_effort": request.reasoning_effort not in (None, "none"),
            "verbosity": request.verbosity,
        }
    else:
        unsupported = {"suffix": request.suffix}
        if request.echo and request.logprobs is not None:
            raise InvalidRequest("The built-in engine cannot combine `echo` with `logprobs`. Remove one.", param="echo")
    for name, is_set in unsupported.items():
        if is_set:
            message = f"The built-in engine does not support `{name}`. Remove it, or call a remote model that does."
            if name == "reasoning_effort":
                message += " In the Messages API it comes from `thinking.budget_tokens`: use `adaptive`."
            raise InvalidRequest(message, code="unsupported_parameter", param=name)
