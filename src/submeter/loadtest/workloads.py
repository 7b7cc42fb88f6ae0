"""What to send. No two requests begin alike, so neither prefix reuse nor a response cache can flatter a server."""

import contextlib
import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

from submeter.core.errors import SubmeterError
from submeter.core.requests import Object
from submeter.loadtest.client import Client, Timing, Unsupported

type Send = Callable[[], Awaitable[Timing]]
"""Sends a workload's next request."""

_WORDS = (
    "air answer book car change child city color country day door end eye face family fire food friend game group hand "
    "head home house idea land letter life light line money morning music name night number paper part people place "
    "plan point power river road room school sea song sound story table time town tree voice water week word world year"
)
_GO_ON = "\nWrite a very long story that uses all of these words."
"""For servers that cannot be made to reach the full length."""
_PROBE_REPLY_TOKENS = 16


@dataclass(frozen=True)
class _Form:
    """One way to ask. Servers differ in which they take."""

    chat: bool = True
    ignore_eos: bool = False
    ask_usage: bool = True
    length_field: str = "max_tokens"

    def request(self, prompt: Sequence[object], max_tokens: int) -> Object:
        request: Object = {"messages" if self.chat else "prompt": prompt, self.length_field: max_tokens}
        request |= {"ignore_eos": True, "temperature": 0} if self.ignore_eos else {}
        return request | ({"stream_options": {"include_usage": True}} if self.ask_usage else {})

    def conversation(self, messages: list[Object], max_tokens: int) -> Object:
        return self.request(messages if self.chat else "\n".join(m["content"] for m in messages), max_tokens)


_IDS = _Form(chat=False, ignore_eos=True)
_NATURAL = [_Form(), _Form(length_field="max_completion_tokens"), _Form(ask_usage=False), _Form(chat=False)]


def token_ids(client: Client, input_tokens: int, output_tokens: int, draw: random.Random) -> Send:
    """The same work for every server. One that does any other amount is an error."""

    async def send() -> Timing:
        timing = await client.send(_IDS.request(draw.choices(range(100, 30_000), k=input_tokens), output_tokens))
        if (done := (timing.usage.prompt_tokens, timing.usage.completion_tokens)) != (input_tokens, output_tokens):
            raise Unsupported(
                f"The server did {done[0]}/{done[1]} tokens when asked for {input_tokens}/{output_tokens}."
            )
        return timing

    return send


async def of_size(client: Client, input_tokens: int, output_tokens: int) -> Send:
    """Token ids where the server takes them. Otherwise words, as many as the server counts as `input_tokens`."""
    draw, vocabulary = random.Random(), _WORDS.split()

    def words(form: _Form, count: int, max_tokens: int) -> Awaitable[Timing]:
        text = f"{_tag(draw)} {' '.join(draw.choices(vocabulary, k=count))}{_GO_ON}"
        return client.send(form.conversation([{"role": "user", "content": text}], max_tokens))

    with contextlib.suppress(Unsupported):
        await (exact := token_ids(client, input_tokens, output_tokens, draw))()
        return exact
    form = await _first_taken([_Form(ignore_eos=True), *_NATURAL], lambda form: words(form, 1, _PROBE_REPLY_TOKENS))
    # Two lengths tell a word's cost from the chat template's.
    sample = min(input_tokens // 2 + 1, 500)
    short, long = [(await words(form, count, _PROBE_REPLY_TOKENS)).usage.prompt_tokens for count in (0, sample)]
    per_word = max(0.25, (long - short) / sample)
    return partial(words, form, max(0, round((input_tokens - short) / per_word)), output_tokens)


async def of_dataset(client: Client, conversations: Sequence[list[Object]], output_tokens: int) -> Send:
    """Prompts drawn at random, each behind a tag of its own. Replies end where the model ends them."""
    draw = random.Random()

    def ask(form: _Form, max_tokens: int = min(output_tokens, _PROBE_REPLY_TOKENS)) -> Awaitable[Timing]:
        first, *rest = draw.choice(conversations)
        return client.send(
            form.conversation([first | {"content": f"{_tag(draw)} {first['content']}"}, *rest], max_tokens)
        )

    return partial(ask, await _first_taken(_NATURAL, ask), output_tokens)


async def _first_taken(forms: list[_Form], probe: Callable[[_Form], Awaitable[Timing]]) -> _Form:
    refusals = []
    for form in forms:
        try:
            await probe(form)
        except Unsupported as refusal:
            refusals.append(refusal.message)
        else:
            return form
    raise SubmeterError("\n".join(dict.fromkeys(refusals)))


def _tag(draw: random.Random) -> str:
    return f"[{draw.randrange(10**8, 10**9)}]"
