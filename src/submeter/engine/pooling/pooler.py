"""Reduces each text's hidden states to one embedding, with operations that numpy and torch share."""

import math
from types import ModuleType
from typing import Any

from submeter.engine.pooling.config import PoolingConfig


def pool_hidden_states(xp: ModuleType, config: PoolingConfig, hidden_states: Any, mask: Any) -> Any:
    """Returns [texts, dimensions]. `xp` is `numpy` or `torch`.

    `hidden_states` is [texts, tokens, hidden_size]. `mask` is [texts, tokens]: 1 for a token, and 0 for the padding
    after it. Both are float32.
    """
    embeddings = xp.concatenate([_apply_mode(xp, mode, hidden_states, mask) for mode in config.pooling_modes], 1)
    if not config.normalize:
        return embeddings
    return embeddings / ((embeddings * embeddings).sum(1)[:, None] ** 0.5).clip(1e-12)


def _apply_mode(xp: ModuleType, mode: str, hidden_states: Any, mask: Any) -> Any:
    if mode == "cls":
        return hidden_states[:, 0]
    if mode == "max":
        return xp.amax(xp.where(mask[..., None] > 0, hidden_states, -math.inf), 1)
    if mode == "lasttoken":
        weights = mask * (mask.cumsum(1) == mask.sum(1)[:, None])
    else:
        weights = mask * mask.cumsum(1) if mode == "weightedmean" else mask
    totals = weights.sum(1)[:, None]
    return xp.einsum("nt,nth->nh", weights, hidden_states) / (totals**0.5 if mode == "mean_sqrt_len_tokens" else totals)
