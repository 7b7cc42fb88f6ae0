"""How one request uses the cache: the endpoint's settings, with the client's headers on top."""

import math
from dataclasses import dataclass

from submeter.core.errors import InvalidRequest
from submeter.core.specs import MAX_TTL_S, MIN_TTL_S, CacheSpec

VERIFIED_THRESHOLD = 0.75
"""It only backs up the check of meaning."""
PLAIN_THRESHOLD = 0.9


@dataclass(frozen=True, slots=True)
class Options:
    semantic: bool
    threshold: float
    ttl_s: float
    labels: list[tuple[str, str]]


def read_options(cache: CacheSpec | None, asked: dict[str, str]) -> Options | None:
    """None if the cache is to be neither read nor written."""
    modes = () if cache is None else ("standard", "semantic") if cache.mode == "both" else (cache.mode,)
    mode = asked.get("cache", "").lower()
    if mode not in ("", "none", *modes):
        message = f"This endpoint has no cache mode `{mode[:50]}`. Send X-cb-cache: {' or '.join([*modes, 'none'])}."
        raise InvalidRequest(message, param="X-cb-cache")
    if cache is None or mode == "none":
        return None
    usual = VERIFIED_THRESHOLD if cache.verify else PLAIN_THRESHOLD
    highest = math.inf if cache.metric == "dot_product" else 1
    return Options(
        semantic=(mode or cache.default or cache.mode) == "semantic",
        threshold=_number(asked, "cache-threshold", usual if cache.threshold is None else cache.threshold, 0, highest),
        ttl_s=_number(asked, "cache-expiry-duration", cache.ttl_s, MIN_TTL_S, MAX_TTL_S),
        labels=sorted(item for item in asked.items() if item[0].startswith("attr-")),
    )


def _number(asked: dict[str, str], name: str, default: float, lowest: float, highest: float) -> float:
    try:
        if lowest <= (value := float(asked.get(name, default))) <= highest:
            return value
    except ValueError:
        pass
    raise InvalidRequest(f"X-cb-{name} must be a number from {lowest} to {highest}.", param=f"X-cb-{name}")
