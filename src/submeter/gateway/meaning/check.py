"""The index key of a text, and the verdict on a pair."""

import re
from hashlib import blake2b

from submeter.gateway.meaning import order, phrases, questions, scope, sentences, terms, verbs, vocabulary
from submeter.gateway.meaning.terms import Term

_RULES = tuple((re.compile(pattern), replacement) for pattern, replacement in phrases.RULES + questions.RULES)


def signature(text: str) -> str | None:
    """A key shared by all texts that may mean the same, or None if this text can only be matched exactly."""
    reading = _read(text)
    if not reading:
        return None
    return blake2b(" ".join(term.stem for term in reading).encode(), digest_size=16).hexdigest()


def same_meaning(a: str, b: str) -> bool:
    """Whether every difference between the texts is harmless. If so, they have the same signature.

    This is symmetric but not transitive: "map of Peru" may stand for "a map of Peru" or "the map of Peru", which
    differ from each other. That is why equal signatures are not enough.
    """
    first, second = _read(a), _read(b)
    return 0 < len(first) == len(second) and all(map(terms.agree, first, second, strict=True))


def _read(text: str) -> list[Term]:
    if not scope.can_judge(text):
        return []
    parts = [part for sentence in sentences.split(text) if (part := _simplify(sentence)).strip()]
    # Another sentence may point back at the order, as in "Who came first?".
    if len(parts) == 1:
        parts = [order.sort_lists(parts[0])]
    parts = [*map(_join, parts[:-1]), *parts[-1:]]
    return [term for part in parts for term in terms.read(part)]


def _join(sentence: str) -> str:
    """A full stop between two statements is as good as "and", unless a negation or a condition would reach across."""
    if re.search(" (?:if|never|no|not|or|unless|when) ", sentence):
        return sentence
    return re.sub(r" \. $", " and ", sentence)


def _simplify(sentence: str) -> str:
    sentence = order.place_opening(" ".join(vocabulary.plain_forms(sentence.split(" "))))
    sentence = verbs.to_infinitives(sentence)
    for pattern, replacement in _RULES:
        sentence = pattern.sub(replacement, sentence)
    return order.place_times(sentence)
