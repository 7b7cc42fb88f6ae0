"""A conversation as tokens: each prompt as the engine encodes it, then the reply that the engine should generate."""

from dataclasses import dataclass
from os.path import commonprefix

import numpy as np
from numpy.typing import NDArray

from submeter.core.errors import InvalidRequest
from submeter.core.requests import Message
from submeter.engine.input.tokenizer import Tokenizer
from submeter.tuning.lines import Conversation

_QUESTION, _ANSWER = Message("user", "?"), "ANSWER"


@dataclass(frozen=True, slots=True)
class Transcript:
    tokens: NDArray[np.int32]
    taught: NDArray[np.bool_]
    """Which of the tokens count in the loss."""


Example = list[Transcript]
"""One transcript, unless the template rewrites earlier turns as the conversation goes on."""


def count_tokens(examples: list[Example]) -> int:
    return sum(len(transcript.tokens) for example in examples for transcript in example)


class ExampleEncoder:
    """Replies are rendered after a fixed question, since some templates change a prompt once it has been answered."""

    def __init__(self, tokenizer: Tokenizer, context_tokens: int) -> None:
        self._tokenizer, self._context_tokens = tokenizer, context_tokens
        try:
            self._question = tokenizer.render_chat([_QUESTION], {})
        except InvalidRequest:
            raise _untrainable("has no chat template that takes a user's message") from None
        self._question_tokens = tokenizer.encode(self._question, rendered=True)
        opening, _, closing = tokenizer.render_chat([_QUESTION, Message("assistant", _ANSWER)], {}).rpartition(_ANSWER)
        if not opening or tokenizer.eos_token_ids.isdisjoint(tokenizer.encode(closing, rendered=True)):
            raise _untrainable("has a chat template that does not close a reply with an end token")
        self._reply_start = len(commonprefix([self._question, opening]))  # noqa: RUF071 (These are not paths.)
        # Qwen3 puts an empty <think> block before a reply. A model that learnt it would write more than was taught.
        preamble = opening[self._reply_start :]
        self._preamble = preamble if preamble.strip() else ""

    def encode(self, conversation: Conversation) -> Example:
        example: Example = []
        for index in conversation.taught:
            prompt = self._tokens(self._tokenizer.render_chat(conversation.messages[:index], {}))
            tokens = np.array(prompt + self._reply(conversation.messages[index]), np.int32)
            if len(tokens) > self._context_tokens:
                raise self._too_long(f"{len(tokens):,}")
            taught = np.arange(len(tokens)) >= len(prompt)
            if example and np.array_equal(earlier := example[-1].tokens, prompt[: len(earlier)]):
                taught[: len(earlier)] = example.pop().taught
            example.append(Transcript(tokens, taught))
        return example

    def _reply(self, message: Message) -> list[int]:
        text = self._tokenizer.render_chat([_QUESTION, message], {})[self._reply_start :].removeprefix(self._preamble)
        both, split = self._tokens(self._question + text, len(self._question)), len(self._question_tokens)
        # The prompt's last token is given, so a reply's first characters cannot merge into it.
        tokens = both[split:] if both[:split] == self._question_tokens else self._tokens(text)
        ends = [place for place, token in enumerate(tokens) if token in self._tokenizer.eos_token_ids]
        if not ends:
            raise InvalidRequest("The model's chat template does not end this reply. Write the reply as plain text.")
        return tokens[: ends[0] + 1]

    def _tokens(self, text: str, free_characters: int = 0) -> list[int]:
        if (at_least := (len(text) - free_characters) // self._tokenizer.max_token_length) > self._context_tokens:
            raise self._too_long(f"more than {at_least:,}")
        return self._tokenizer.encode(text, rendered=True)

    def _too_long(self, count: str) -> InvalidRequest:
        return InvalidRequest(
            f"It has {count} tokens, but the model's context holds {self._context_tokens:,}. Shorten it, or remove it."
        )


def _untrainable(why: str) -> InvalidRequest:
    return InvalidRequest(f"This model {why}. Fine-tune an instruct model.", code="unsupported_model", param="model")
