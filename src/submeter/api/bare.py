"""The routes that call a model. They bypass FastAPI, so their part of the OpenAPI document is written here."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from starlette.types import Send

from submeter.api import generation
from submeter.api.errors import ANTHROPIC_PATH
from submeter.api.messages import routes as messages
from submeter.api.messages.request import MessageRequest, Prompt
from submeter.api.responses import routes as responses
from submeter.api.responses.request import ResponseRequest
from submeter.core.requests import GATEWAY_FIELDS, ROUTES
from submeter.gateway.call import Call
from submeter.gateway.pipeline import Pipeline

BARE: dict[str, tuple[type, Callable[[Pipeline, Call, Any, Send], Awaitable[None]]]] = {
    **{path: (kind, generation.generate) for path, kind in ROUTES.items()},
    "/v1/responses": (ResponseRequest, responses.create_response),
    ANTHROPIC_PATH: (MessageRequest, messages.create_message),
    f"{ANTHROPIC_PATH}/count_tokens": (Prompt, messages.count_tokens),
}
"""What each takes by POST, and what answers it until the client leaves."""


def with_bare_routes(document: dict[str, Any]) -> dict[str, Any]:
    kinds = [kind for kind, _ in BARE.values()]
    bodies, parts = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/v1.{name}")
    for name, part in parts.items():
        for hidden in GATEWAY_FIELDS:
            part.get("properties", {}).pop(hidden, None)
        document["components"]["schemas"][f"v1.{name}"] = part
    for path, body in zip(BARE, bodies, strict=True):
        words = path.removeprefix("/v1/").replace("/", "_")
        document["paths"].setdefault(path, {})["post"] = {
            "tags": ["v1"],
            "summary": words.replace("_", " ").title(),
            "operationId": words,
            "security": [{"HTTPBearer": []}],
            "requestBody": {"required": True, "content": {"application/json": {"schema": body}}},
            "responses": {"200": {"description": "The reply, as events if `stream` is true."}},
        }
    return document
