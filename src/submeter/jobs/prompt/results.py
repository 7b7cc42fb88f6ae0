"""The rows of a query's result. Each starts from the cells that are known before the model is called."""

from submeter.core.errors import SubmeterError
from submeter.core.replies import Chunk, Usage
from submeter.core.requests import Object
from submeter.gateway.call import Call


def answered_row(known: Object, call: Call, reply: Chunk) -> Object:
    (said,), usage = reply.pieces, reply.usage or Usage()
    hit = call.cache == "hit"
    row = known | {
        "response": said.text,
        "finish_reason": said.finish_reason,
        "tokens": usage.completion_tokens * (not hit),
    }
    return row | ({"prompt_tokens": usage.prompt_tokens, "cached": hit} if "given" in known else {})


def failed_row(known: Object, error: SubmeterError) -> Object:
    return known | {"response": None, "finish_reason": "error", "tokens": 0, "error": error.message}
