"""Requests to models, as clients send them to the gateway and the gateway sends them to a replica."""

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from submeter.core.errors import InvalidRequest
from submeter.core.nesting import check_nesting

MAX_CHOICES = 128
MAX_BODY_BYTES = 32 * 2**20
LIKELY_REPLY_TOKENS = 256
"""The gateway's guess for a reply, until it has ended."""
BACKGROUND = 2
"""The `priority` of work that gets only what other requests leave."""
GATEWAY_FIELDS = ("priority", "cache_salt", "fit_context", "adapter")
"""What the gateway tells a replica, and a client may not."""

Count = Annotated[int, Meta(ge=1, le=2**31)]
TokenId = Annotated[int, Meta(ge=0, le=2**31)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
Stop = Annotated[str, Meta(min_length=1, max_length=1000)]
Object = dict[str, Any]


class StreamOptions(Struct, omit_defaults=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Message(Struct, omit_defaults=True):
    """Unknown fields are ignored here alone: clients send whole replies back, annotations and all."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Object] | None = None
    name: str | None = None
    tool_calls: list[Object] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None


class Generation(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """What both kinds of request share. An unknown field is refused, since it could bypass the allowance."""

    model: str
    max_tokens: Count | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Fraction | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31)] | None = None
    min_p: Fraction | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=16)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=10)] | None = None
    logit_bias: dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    ignore_eos: bool | None = None
    user: str | None = None

    priority: int | None = None
    """Lower is served first."""
    cache_salt: str | None = None
    """Only requests with the same salt may reuse each other's prefixes."""
    fit_context: bool | None = None
    """`max_tokens` is a default, which gives way to the room left in the context."""
    adapter: str | None = None
    """The folder of a custom model's files."""

    @property
    def choices(self) -> int:
        """How many replies the request asks for."""
        return self.n or 1


class ChatRequest(Generation, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    tools: list[Object] | None = None
    tool_choice: str | Object | None = None
    parallel_tool_calls: bool | None = None
    response_format: Object | None = None
    reasoning_effort: str | None = None
    verbosity: str | None = None
    modalities: list[Literal["text"]] | None = None
    chat_template_kwargs: Object | None = None

    store: bool | None = None
    metadata: Object | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prediction: Object | None = None
    conversation: str | Object | None = None


class CompletionRequest(Generation, kw_only=True):
    prompt: str | Annotated[list[str | TokenId | list[TokenId]], Meta(min_length=1)]
    logprobs: Alternatives | None = None
    echo: bool | None = None
    suffix: str | None = None
    best_of: Literal[1] | None = None

    @property
    def prompts(self) -> list[str | list[int]]:
        """The API takes a text, a list of token ids, or a list of either."""
        if isinstance(self.prompt, str):
            return [self.prompt]
        ids = [part for part in self.prompt if isinstance(part, int)]
        if not ids:
            return [part for part in self.prompt if not isinstance(part, int)]
        if len(ids) < len(self.prompt):
            raise InvalidRequest("`prompt` mixes token ids with other items. Send one kind.", param="prompt")
        return [ids]

    @property
    def choices(self) -> int:
        return super().choices * len(self.prompts)


class EmbeddingRequest(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    model: str
    input: str | Annotated[list[str | TokenId | list[TokenId]], Meta(min_length=1)]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Count | None = None
    truncate: Literal["NONE", "START", "END"] | None = None
    user: str | None = None

    @property
    def texts(self) -> list[str]:
        given = [self.input] if isinstance(self.input, str) else self.input
        texts = [text for text in given if isinstance(text, str)]
        if len(texts) < len(given):
            raise InvalidRequest(
                "`input` holds token ids, which may be another tokenizer's. Send text: in LangChain, "
                "set `check_embedding_ctx_length=False`.",
                param="input",
            )
        return texts


HINTS = (
    "store",
    "metadata",
    "service_tier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prediction",
    "best_of",
)
"""Fields that cannot change the answer. They are accepted, and go no further than the gateway."""

Request = ChatRequest | CompletionRequest
ROUTES: dict[str, type[Request | EmbeddingRequest]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
    "/v1/embeddings": EmbeddingRequest,
}


def parse[Parsed](body: bytes, kind: type[Parsed]) -> Parsed:
    check_nesting(body)
    try:
        return msgspec.json.decode(body, type=kind)
    except msgspec.ValidationError as error:
        field = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"field `(.+)`", str(error))
        raise InvalidRequest(f"{error}. Correct or remove it.", param=field[1] if field else None) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidRequest(f"The body is not valid JSON: {error}.") from None
