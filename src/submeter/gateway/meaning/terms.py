"""Reduces a sentence to terms, and says when two terms agree.

Stems must be equal. An article, a comma, a plural ending or a capital is noted beside the stem, because whether it
matters depends on what the other text has in the same place.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from submeter.gateway.meaning.grammar import (
    DEMONSTRATIVES,
    FUNCTION_WORDS,
    POSSESSIVES,
    PREPOSITIONS,
    QUANTIFIERS,
    words,
)
from submeter.gateway.meaning.questions import DEFINE, HOW_TO, OWN
from submeter.gateway.meaning.vocabulary import ANY_NUMBER, CAPITONYMS, NEEDS_ITS_ARTICLE, singular

_DETERMINERS = POSSESSIVES | QUANTIFIERS | DEMONSTRATIVES | words("a the one best favorite")
_KEEPS_CAPITAL = CAPITONYMS | FUNCTION_WORDS
_NEEDS_IT_ANYWHERE = words("cubed few last little next plus minus squared times")
_LETTERED = words("class column grade group hepatitis letter option plan point section size type variable vitamin")
_COUNT_MATTERS = r" (?:combine|compare|join|merge|select) "
_CASE_MATTERS = r" (?i:rename|named|called|(?:password|username|name|title) (?:to|is)) "
_RANK = r"best|\d+(?:st|nd|rd|th)|(?!request|interest|contest|protest|harvest)[a-z]{4,}est"
_GENERAL = rf"""(?x) [ ] (?:
    {HOW_TO} | {DEFINE} | (?:(?:how|why|what|where)[ ])?do | (?:how|why|what|where)[ ]can | can(?![ ](?:i|we|you)[ ])
    | what[ ]is[ ](?:the[ ]best|the[ ]differences?|your[ ]favorite)
) [ ]"""


class Detail(NamedTuple):
    """Something about a word, and whether the other text may differ in it."""

    value: str | bool
    loose: bool

    def allows(self, other: Detail) -> bool:
        return self.value == other.value or (self.loose and other.loose)


class Term(NamedTuple):
    stem: str
    article: Detail
    comma: Detail
    plural: Detail
    capital: bool | None
    """None for the first word, whose capital says nothing."""


class _Word(NamedTuple):
    text: str
    article: str
    comma: bool
    determiner: str
    """Of the noun phrase that the word is in."""


_START = _Word("", "", False, "")


def read(sentence: str) -> Iterator[Term]:
    found = list(_words(sentence.split()))
    general = re.match(_GENERAL, sentence) is not None and re.search(_COUNT_MATTERS, sentence) is None
    asks = general or sentence.startswith(" what ")
    keeps_case = re.search(_CASE_MATTERS, sentence) is not None
    for at, word in enumerate(found):
        previous = found[at - 1] if at else _START
        ahead = [later.text for later in found[at + 1 : at + 3]] or [""]
        folded = word.text.lower() if _folds(previous.text, word.text) and not keeps_case else word.text
        stem = folded if folded in FUNCTION_WORDS else singular(folded)
        yield Term(
            stem=stem,
            article=_article(previous, word, ahead, general=general),
            comma=_comma(previous, word, ahead),
            plural=_plural(word, folded, stem, general=general, asks=asks),
            capital=folded != word.text if at else None,
        )


def agree(a: Term, b: Term) -> bool:
    if a.stem != b.stem or not (a.article.allows(b.article) and a.comma.allows(b.comma) and a.plural.allows(b.plural)):
        return False
    articles = {a.article.value, b.article.value}
    # Careless typing explains a missing capital or a missing article, but not "a python" beside "Python".
    if {a.capital, b.capital} == {True, False}:
        return len(articles) == 1
    return articles != {"a", "the"}


def _folds(previous: str, word: str) -> bool:
    """Whether a word is the same in any case. "5 Mb", "Co", "SAD", "LaTeX" and "Turkey" are not."""
    is_unit = previous[:1].isdigit() and not (word.istitle() and len(word) > 4)
    is_plain = word.istitle() or re.fullmatch("[B-DF-HJ-NP-TV-XZ]+", word) is not None
    return is_plain and word.isalpha() and len(word) > 2 and not is_unit and word.lower() not in _KEEPS_CAPITAL


def _words(tokens: list[str]) -> Iterator[_Word]:
    article, comma, determiner = "", False, ""
    for token, following in zip(tokens, [*tokens[1:], ""], strict=False):
        if token == OWN:
            determiner = "my"
            continue
        if token in _DETERMINERS or token[0].isdigit():
            determiner = determiner if determiner[:1].isdigit() else token
        elif token in FUNCTION_WORDS:
            determiner = ""
        if token == "," and not (comma or article):
            comma = True
        elif token in ("a", "the") and not article and following[:1].isalnum() and following not in FUNCTION_WORDS:
            article = token
        else:
            yield _Word(token, article, comma, determiner)
            article, comma = "", False


def _article(previous: _Word, word: _Word, ahead: list[str], *, general: bool) -> Detail:
    """An article may be missing, unless the word means something else without it."""
    is_head = not ahead[0][:1].isalnum() or ahead[0] in FUNCTION_WORDS
    if previous.text == DEFINE and is_head and singular(word.text) != word.text:
        return Detail(word.article or "a", loose=True)
    # "The Amazon" is not "Amazon", but a longer name is the same thing with or without its article.
    is_lone_name = word.text.istitle() and is_head and previous.text != ""
    is_definite = word.text.isupper() or re.fullmatch(_RANK, word.text) is not None or "of" in ahead
    needs_it = word.text in _NEEDS_IT_ANYWHERE or (is_head and word.text in NEEDS_ITS_ARTICLE)
    is_letter = word.article == "a" and previous.text in _LETTERED
    # "Is the water safe?" and "How do I delete the branch?" are about one in particular.
    is_particular = word.article == "the" and not is_definite and singular(word.text) not in ANY_NUMBER
    picks_out = is_particular and ((general and is_head) or previous.text in ("is", "do"))
    return Detail(word.article, loose=not (is_lone_name or needs_it or is_letter or picks_out))


def _comma(previous: _Word, word: _Word, ahead: list[str]) -> Detail:
    """A comma may be missing, unless it keeps apart two words that could be one phrase or follows a negation."""
    if (
        previous.text in ("no", "not")
        or word.text in ("not", "said")
        or (word.text == "who" and previous.text.islower())
    ):
        return Detail(word.comma, loose=False)
    kinds = {_kind(previous.text), _kind(word.text)}
    is_full_name = previous.text.islower() and word.text.istitle() and ahead[0].istitle()
    is_participle = word.text.endswith(("ed", "ing")) and (ahead[0] in PREPOSITIONS or ahead[0].istitle())
    pause = bool(word.article) or "grammar" in kinds or kinds == {"number", "word"} or is_full_name
    return Detail(word.comma, loose=pause or is_participle)


def _kind(text: str) -> str:
    if text in FUNCTION_WORDS or not text[:1].isalnum():
        return "grammar"
    return "number" if text[0].isdigit() else "word"


def _plural(word: _Word, folded: str, stem: str, *, general: bool, asks: bool) -> Detail:
    """In a general question "a cat" and "cats" both mean cats at large. "The cat" and "chicken" do not."""
    plural = stem != folded
    at_large = word.determiner in ("best", "favorite", "a") or (
        word.determiner == "" and (plural or stem not in NEEDS_ITS_ARTICLE)
    )
    listed = asks and stem in ANY_NUMBER and word.determiner in ("", "the", "my")
    return Detail(plural, loose=word.text.islower() and (listed or (general and at_large)))
