"""Parses a query, and points at the place where it goes wrong."""

import re
import unicodedata
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from submeter.core.errors import InvalidRequest
from submeter.jobs.prompt.builder import Builder, Misplaced
from submeter.jobs.prompt.names import shown
from submeter.jobs.prompt.query import Query

if TYPE_CHECKING:
    from lark import Lark

MAX_QUERY_CHARACTERS = 1_000_000
MAX_DEPTH = 32
BUDGETS = {
    "words and symbols": (200_000, None),
    "conditions and functions": (500, {"_AND", "_OR", "_OPEN"}),
}
"""How many tokens of some types, or of any, a query may have."""
DESCRIPTIONS = {
    "$END": "the end of the query",
    "STRING": "text in single quotes",
    "NUMBER": "a number",
    "NAME": "a name",
    "QUOTED": "a name in double quotes",
    "DATASET": "a dataset's name",
    "ENDPOINT": "an endpoint's name",
    "COMPARISON": "a comparison such as > or <>",
    "_ORDER": "ORDER BY",
}
CURLY_QUOTES = "\u2018\u2019\u201c\u201d"


@cache
def _parser() -> Lark:
    from lark import Lark

    return Lark(files(__package__).joinpath("grammar.lark").read_text("utf-8"), parser="lalr", transformer=Builder())


def parse(text: str) -> Query:
    from lark import UnexpectedInput

    if len(text) > MAX_QUERY_CHARACTERS:
        message = f"A query may have {MAX_QUERY_CHARACTERS:,} characters. Upload long lists of values as a dataset."
        raise InvalidRequest(message, param="query")
    parser: Any = _parser().parse_interactive(text)
    spent = dict.fromkeys(BUDGETS, 0)
    depth = end = 0
    try:
        if broken := re.search("[\ud800-\udfff]", text):
            raise Misplaced(broken.start(), "This character is not valid Unicode. Send the query as UTF-8.")
        try:
            for token in parser.lexer_thread.lex(parser.parser_state):
                depth += (token.type == "_OPEN") - (token.type == "_CLOSE")
                if depth > MAX_DEPTH:
                    raise Misplaced(token.start_pos, f"Parentheses may nest {MAX_DEPTH} deep. Simplify the condition.")
                for what, (limit, types) in BUDGETS.items():
                    spent[what] += types is None or token.type in types
                    if spent[what] > limit:
                        raise Misplaced(token.start_pos, f"A query may have {limit:,} {what}. Use IN, or a dataset.")
                parser.feed_token(token)
                end = token.end_pos
            query: Query = parser.feed_eof()
        except UnexpectedInput as error:
            ended = getattr(getattr(error, "token", None), "type", None) == "$END"
            at = end if ended else error.pos_in_stream or 0
            raise Misplaced(at, _unexpected("" if ended else text[at:], parser.accepts())) from None
    except Misplaced as error:
        raise InvalidRequest(_pointing(text, error.at, error.message), param="query") from None
    return query


def _unexpected(rest: str, terminals: Iterable[str]) -> str:
    if rest[:1] in ("'", '"', "`") and re.fullmatch(f"{rest[0]}(?:[^{rest[0]}]++|{rest[0] * 2})*+", rest):
        return f"This quote is never closed. Close it, and write a quote inside it as {rest[0] * 2}."
    *others, last = sorted(map(_describe, terminals), key=lambda words: (words.islower(), words))
    expected = f"{', '.join(others)} or {last}" if others else last
    found = (
        shown(word[0]) if (word := re.match(r"\w+|'[^']*'|\"[^\"]*\"|.", rest, re.DOTALL)) else "the end of the query"
    )
    hint = " Retype the curly quote as a straight one." if rest and rest[0] in CURLY_QUOTES else ""
    if rest[:1].isalnum() and rest.count("'") % 2:
        hint = " Inside text, write an apostrophe as ''."
    return f"Expected {expected}, but found {found}.{hint}"


def _describe(terminal: str) -> str:
    if terminal in DESCRIPTIONS:
        return DESCRIPTIONS[terminal]
    pattern = _parser().get_terminal(terminal).pattern
    return f"'{pattern.value}'" if pattern.type == "str" else terminal.lstrip("_")


def _pointing(text: str, at: int, message: str) -> str:
    lines = re.split(r"\r\n|\r|\n", text[:at])
    after = re.split(r"[\r\n]", text[at : at + 40])[0]
    before = lines[-1] if len(lines[-1]) <= 60 else "…" + lines[-1][-60:]
    line = "".join(character if character.isprintable() else " " for character in before + after)
    width = sum(2 if unicodedata.east_asian_width(c) in "WF" else not unicodedata.combining(c) for c in before)
    return f"Line {len(lines)}, column {len(lines[-1]) + 1}: {message}\n  {line}\n  {' ' * width}^"
