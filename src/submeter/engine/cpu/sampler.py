"""Samples a sequence's next token from its logits, in numpy."""

import math
from collections import Counter

import numpy as np

from submeter.engine.arrays import FloatArray
from submeter.engine.core.model_runner import NON_FINITE_LOGITS, TokenLogprobs
from submeter.engine.core.sampling_params import MIN_TEMPERATURE
from submeter.engine.core.sequence import Sequence

_GROUP_SIZE = 256


class Sampler:
    """Each sequence has its own random stream, so a seeded completion does not depend on the rest of its batch."""

    def __init__(self, sequence: Sequence) -> None:
        self._params = params = sequence.sampling_params
        self._random = np.random.default_rng(params.seed)
        self._output_counts: Counter[int] = Counter()
        penalized_prompt = sequence.token_ids[: sequence.prompt_length] if params.repetition_penalty != 1 else []
        self._prompt_token_ids = np.unique(np.array(penalized_prompt, np.int64))
        self._bias_token_ids = np.fromiter(params.logit_bias, np.int64)
        self._bias_values = np.fromiter(params.logit_bias.values(), np.float32)

    def sample_token(self, logits: FloatArray, token_mask: bytes | None = None) -> tuple[int, TokenLogprobs | None]:
        """Overwrites `logits`, which is [vocab_size]."""
        if not math.isfinite(logits.max()):
            return NON_FINITE_LOGITS, None
        params = self._params
        logprobs = None if params.top_logprobs is None else _log_softmax(logits)
        if token_mask is not None:
            is_allowed = np.unpackbits(np.frombuffer(token_mask, np.uint8), count=len(logits), bitorder="little")
            np.putmask(logits, ~is_allowed.view(bool), -np.inf)
        if params.has_penalties:
            self._apply_penalties(logits)
        if params.logit_bias:
            logits[self._bias_token_ids] += self._bias_values
        token_id = int(logits.argmax())
        if params.temperature >= MIN_TEMPERATURE:
            weights = np.exp((logits - logits[token_id]) / params.temperature)
            token_id = self._draw_token(self._truncate_weights(weights))
        self._output_counts[token_id] += 1
        if logprobs is None:
            return token_id, None
        return token_id, TokenLogprobs(float(logprobs[token_id]), _select_top(logprobs, params.top_logprobs or 0))

    def _apply_penalties(self, logits: FloatArray) -> None:
        params = self._params
        output_ids = np.fromiter(self._output_counts, np.int64)
        counts = np.fromiter(self._output_counts.values(), np.float32)
        if (penalty := params.repetition_penalty) != 1:
            seen_ids = np.concatenate([self._prompt_token_ids, output_ids])
            logits[seen_ids] = np.where(logits[seen_ids] > 0, logits[seen_ids] / penalty, logits[seen_ids] * penalty)
        logits[output_ids] -= params.presence_penalty + params.frequency_penalty * counts

    def _truncate_weights(self, weights: FloatArray) -> FloatArray:
        """Zeroes what `top_k`, `top_p` and `min_p` exclude, in that order. The most likely token has the weight 1."""
        params, threshold, candidates = self._params, 0.0, weights
        if 0 < params.top_k < len(weights):
            candidates = np.partition(weights, -params.top_k)[-params.top_k :]
            threshold = candidates[0]
        if params.top_p < 1:
            total = candidates.sum()
            # The weights below this bound sum to less than the excluded mass, so they need no sorting.
            bound = np.minimum((1 - params.top_p) * total / len(candidates), 1)
            ranked = np.sort(candidates[candidates >= bound])[::-1]
            threshold = ranked[min(np.searchsorted(ranked.cumsum(), params.top_p * total), len(ranked) - 1)]
        threshold = max(threshold, params.min_p)
        return np.asarray(weights * (weights >= threshold)) if threshold else weights

    def _draw_token(self, weights: FloatArray) -> int:
        """Draws a group, then a token in it: two short cumulative sums instead of one over the whole vocabulary."""
        start = _GROUP_SIZE * self._draw_index(np.add.reduceat(weights, np.arange(0, len(weights), _GROUP_SIZE)))
        return start + self._draw_index(weights[start : start + _GROUP_SIZE])

    def _draw_index(self, weights: FloatArray) -> int:
        sums = weights.cumsum(dtype=np.float64)
        return int(np.searchsorted(sums, (1 - self._random.random()) * sums[-1]))


def _log_softmax(logits: FloatArray) -> FloatArray:
    shifted = logits - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def _select_top(logprobs: FloatArray, count: int) -> list[tuple[int, float]]:
    token_ids = np.argpartition(logprobs, -count)[-count:] if count else np.empty(0, np.int64)
    token_ids = token_ids[np.argsort(-logprobs[token_ids], kind="stable")]
    return list(zip(token_ids.tolist(), logprobs[token_ids].tolist(), strict=True))
