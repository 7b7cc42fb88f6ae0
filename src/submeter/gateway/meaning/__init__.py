"""Decides whether two English texts differ only in harmless ways.

A text passes through `scope` (can it be judged?), `sentences` (tokens), `vocabulary`, `verbs`, `phrases` and
`questions` (one wording for what has several), `order` (one order for what may move) and `terms` (what is compared).
Whatever no rule names must be equal, so an unforeseen difference is a miss and not a wrong answer.
"""

from submeter.gateway.meaning.check import same_meaning, signature
from submeter.gateway.meaning.scope import leaves_wording_aside

__all__ = ["leaves_wording_aside", "same_meaning", "signature"]
