"""Turns a gerund into an infinitive where English takes either, so "a way of saving" reads as "a way to save"."""

import re

from submeter.gateway.meaning.grammar import CONTENT_WORD, any_of, words

_AIDS = any_of(words("app apps book books course courses resource resources site sites tool tools website websites"))
_OBJECT = rf"(?!abroad |first |now |online |today |\w+ly )(?:a |the )?{CONTENT_WORD}"
_GERUND = r"(?!\w*thing |routing |dying )([a-z]*[aeiouy][a-z]*)ing(?= )"
# Each has one group, for the words that stay. "Stop", "remember" and "try" mean something else with an infinitive.
_FRAMES = (
    r"(^ (?:what|how) is it like)",
    r"(^ how (?:do|can|should) (?:i|one)) go about",
    r"(^ (?:what|which) is (?:\S+ ){0,3}ways?) (?:of|for)",
    r"(^ what is (?:some |the best )?tips) (?:on|for(?= \S+ (?:a|the|my) ))",
    r"( (?:begin|began|continue|continued))",
    # With no object, "a tool to learn" is the thing that gets learned.
    rf"( {_AIDS}) for(?= (?:learning|studying) {_OBJECT})",
)
_PATTERNS = tuple(re.compile(f"{frame} {_GERUND}") for frame in _FRAMES)
_DROPPED_AN_E = r"""(?x)
      ^(?:[^aeiou]*|qu)[aeiou][^aeiouwxy]$
    | (?: [cuvz] | [^aeiou](?:ag|ar|at|id|in|ir|l|ur|ut) | [aeio]s | ang | [dr]g )$
"""


def to_infinitives(sentence: str) -> str:
    if "ing " in sentence:
        for pattern in _PATTERNS:
            sentence = pattern.sub(_infinitive, sentence)
    return sentence


def _infinitive(match: re.Match[str]) -> str:
    to = "" if " go about " in match[0] else " to"
    return f"{match[1]}{to} {_base(match[2])}"


def _base(stem: str) -> str:
    """Undoes the spelling changes before "-ing". A wrong guess is seldom a word, so it only costs a hit."""
    if re.search(r"\w\w([bdgmnprt])\1$", stem):
        return stem[:-1]
    if stem == "be" or stem.endswith(("ll", "rl", "wl")):
        return stem
    return stem + "e" if re.search(_DROPPED_AN_E, stem) else stem
