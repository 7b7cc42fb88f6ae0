"""Whether a batch is welcome on its endpoints, and whether it fits in its window."""

from collections import Counter

from submeter.core.errors import InvalidRequest, NotFound
from submeter.core.jobs import Batch
from submeter.core.records import Endpoint
from submeter.gateway.access import Access, Caller
from submeter.gateway.quota import Quota
from submeter.gateway.validation import default_max_tokens


def check_async(endpoint: Endpoint) -> None:
    if not endpoint.takes_batches:
        message = f"The endpoint `{endpoint.name}` takes no batches. Ask for `async: true` on it, or call it directly."
        raise InvalidRequest(message, code="async_disabled", param="model")


def expected_tokens(access: Access, caller: Caller, asked: Counter[tuple[str, int | None]]) -> int:
    expected = 0
    for (name, max_tokens), replies in asked.items():
        try:
            endpoint = access.route(caller, name).endpoint
        except NotFound:  # Its lines are refused as they run.
            continue
        check_async(endpoint)
        if endpoint.shared:
            expected += replies * (default_max_tokens(endpoint) or 0 if max_tokens is None else max_tokens)
    return expected


async def forecast(quota: Quota, caller: Caller, batch: Batch, unfinished: list[Batch]) -> str | None:
    """Returns a warning, if one is due."""
    report = await quota.report(caller.tenant, batch.created_at)
    if report["limit"] is None or not batch.expected_tokens:
        return None
    resets = len(range(report["resets_at"], batch.expires_at, 86_400))
    available, others = report["remaining"] + resets * report["limit"], sum(each.tokens_to_come for each in unfinished)
    if batch.expected_tokens + others <= available:
        return None
    rivals = f", your other batches {others:,} more" if others else ""
    return (
        f"This batch may not finish in {batch.completion_window}: it can generate {batch.expected_tokens:,} tokens"
        f"{rivals}, and your allowance gives {available:,} in that time. Lower max_tokens, use a window of 168h, or "
        "ask for more."
    )
