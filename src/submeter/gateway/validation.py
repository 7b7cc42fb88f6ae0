"""Checks a client's request, and gives it the endpoint's defaults."""

from typing import Any

from msgspec.structs import replace

from submeter.core.errors import InvalidRequest
from submeter.core.records import Endpoint, Model
from submeter.core.requests import GATEWAY_FIELDS, HINTS, MAX_CHOICES, ChatRequest, EmbeddingRequest, Request

SHARED_MAX_TOKENS = 128


def default_max_tokens(endpoint: Endpoint) -> int | None:
    return endpoint.default_max_tokens or (SHARED_MAX_TOKENS if endpoint.shared else None)


def prepare(request: Request, endpoint: Endpoint, adapter: str | None) -> Request:
    for name in GATEWAY_FIELDS:
        if getattr(request, name) is not None:
            raise InvalidRequest(f"`{name}` is set by the server. Remove it.", param=name)
    if request.choices > MAX_CHOICES:
        message = f"This request asks for {request.choices} replies, and the limit is {MAX_CHOICES}. Split it."
        raise InvalidRequest(message, param="prompt")
    changes: dict[str, Any] = {name: None for name in HINTS if getattr(request, name, None) is not None}
    max_tokens = request.max_tokens
    if isinstance(request, ChatRequest):
        for index, said in enumerate(request.messages):
            if said.content is None and said.role != "assistant":
                raise InvalidRequest(f"`messages[{index}]` has no `content`. Add it.", param="messages")
        if request.store:
            raise InvalidRequest("Chat replies are not stored. Remove `store`, or use /v1/responses.", param="store")
        if request.safety_identifier:  # The newer name of `user`, which every server knows.
            changes |= {"user": request.user or request.safety_identifier, "safety_identifier": None}
        if request.top_logprobs and not request.logprobs:
            raise InvalidRequest("`top_logprobs` needs `logprobs: true`.", param="top_logprobs")
        if newer := request.max_completion_tokens:
            if max_tokens not in (None, newer):
                raise InvalidRequest("`max_tokens` and `max_completion_tokens` differ. Send one.", param="max_tokens")
            max_tokens, changes["max_completion_tokens"] = newer, None
    if max_tokens is None:
        max_tokens = default_max_tokens(endpoint)
        changes["fit_context"] = True
    return replace(request, max_tokens=max_tokens, adapter=adapter, **changes)


def check_inputs(request: EmbeddingRequest, endpoint: Endpoint, model: Model) -> None:
    texts = request.texts
    if len(texts) > endpoint.max_inputs:
        message = f"This call has {len(texts):,} inputs, and the limit is {endpoint.max_inputs}. Split it"
        raise InvalidRequest(f"{message}: in LangChain, set `chunk_size`.", code="too_many_inputs", param="input")
    if "" in texts:
        raise InvalidRequest(f"Input {texts.index('')} is empty. Leave it out.", param=f"input[{texts.index('')}]")
    if request.dimensions not in (None, model.facts and model.facts.dimensions) and not model.matryoshka:
        message = "This model is not marked `matryoshka`, so its vectors cannot be shortened. Remove `dimensions`."
        raise InvalidRequest(message, param="dimensions")
