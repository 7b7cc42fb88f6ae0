"""Builds a `Query` as the parser reduces each rule, so that no tree is walked and nothing recurses."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any

import msgspec

from submeter.core.requests import Generation
from submeter.jobs.prompt import query as nodes
from submeter.jobs.prompt.names import shown
from submeter.jobs.prompt.template import BRACES, PIECE, Template

MAX_ITEMS = {"templates": 100, "models": 100, "columns": 1000, "values": nodes.MAX_ROWS}
MAX_PATTERN_CHARACTERS = 1000
SAMPLING = ("max_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "ignore_eos")
PENALTIES = ("presence_penalty", "frequency_penalty", "repetition_penalty")
OPTIONS = {"max_new_tokens": "max_tokens"} | {name: name for name in SAMPLING + PENALTIES}
FUNCTIONS = {"lower": 1, "upper": 1, "trim": 1, "length": 1, "text": 1, "replace": 3}
"""With how many arguments each takes."""

Token = Any
"""Lark's: a string that knows its `type` and its `start_pos`."""
type Parts = list[Any]


class Misplaced(Exception):
    def __init__(self, at: int, message: str) -> None:
        self.at, self.message = at, message


def _unquote(token: Token) -> str:
    text = str(token)
    return text[1:-1].replace(text[0] * 2, text[0]) if token.type in ("STRING", "QUOTED") else text


def _constant(token: Token) -> nodes.Constant:
    if token.type == "NUMBER":
        return nodes.Constant("number", str(token))
    return nodes.Constant("text" if token.type == "STRING" else "boolean", _unquote(token))


def _json(token: Token) -> object:
    if token.type == "NUMBER":
        return int(token) if re.fullmatch(r"[+-]?\d{1,30}", token) else float(token)
    return _unquote(token) if token.type == "STRING" else token.type == "TRUE"


def _count(token: Token) -> int:
    if not re.fullmatch(r"\d{1,18}", token):
        raise Misplaced(token.start_pos, "Expected a whole number of rows.")
    return int(token)


def _few(tokens: list[Token], what: str) -> None:
    if len(tokens) > (limit := MAX_ITEMS[what]):
        raise Misplaced(tokens[limit].start_pos, f"The limit is {limit:,} {what}. Split the query.")


def _distinct(tokens: Iterable[Token]) -> list[str]:
    names: dict[str, None] = {}
    for token in tokens:
        if (name := _unquote(token)) in names:
            raise Misplaced(token.start_pos, f"{shown(name)} is given twice. Remove or rename one.")
        names[name] = None
    return list(names)


def _negated(condition: nodes.Condition, negate: object) -> nodes.Condition:
    return nodes.Not(condition) if negate else condition


class Builder:
    """Each method is a rule of grammar.lark, and is given the rule's parts."""

    def start(self, parts: Parts) -> nodes.Query:
        templates, settings, models, given = parts
        options, metadata = settings or ({}, False)
        return nodes.Query(templates, options, metadata, models or [], given or {})

    def templates(self, parts: Parts) -> tuple[Template, ...]:
        _few([text for text, _ in parts], "templates")
        _distinct(alias for _, alias in parts if alias)
        return tuple(Template(_unquote(text), alias and _unquote(alias)) for text, alias in parts)

    def template(self, parts: Parts) -> Parts:
        text = parts[0]
        if not _unquote(text).strip():
            raise Misplaced(text.start_pos, "This template is empty. Write the prompt between the quotes.")
        if stray := next((piece for piece in PIECE.finditer(text) if piece[2]), None):
            raise Misplaced(text.start_pos + stray.start(), f"Expected a column's name between two braces. {BRACES}")
        return parts

    def settings(self, parts: Parts) -> tuple[dict[str, Any], bool]:
        return parts[0], parts[1] is not None

    def metadata_alone(self, parts: Parts) -> tuple[dict[str, Any], bool]:
        return {}, True

    def options(self, parts: Parts) -> dict[str, Any]:
        options: dict[str, Any] = {}
        for name, _, given in parts:
            if not (field := OPTIONS.get(name.lower())):
                raise Misplaced(name.start_pos, f"There is no option {shown(str(name))}. Use {', '.join(OPTIONS)}.")
            if field in options:
                raise Misplaced(name.start_pos, f"The option {name} is already set. Remove one of the two.")
            value = list(map(_json, given)) if isinstance(given, list) else _json(given)
            try:
                options[field] = getattr(msgspec.convert({"model": "", field: value}, Generation), field)
            except msgspec.ValidationError as error:
                reason = str(error).partition(" - at")[0].replace(" | null", "")
                raise Misplaced(name.start_pos, f"The option {name} has a wrong value. {reason}.") from None
        return options

    def models(self, parts: Parts) -> list[str]:
        _few(parts, "models")
        return _distinct(parts)

    def bindings(self, parts: Parts) -> dict[str, str | tuple[str, ...]]:
        tokens = [name for name, _, _ in parts]
        _few(tokens, "columns")
        arrays = [(name, len(value)) for name, _, value in parts if isinstance(value, list)]
        for name, length in arrays:
            if length != arrays[0][1]:
                raise Misplaced(
                    name.start_pos,
                    f"{shown(_unquote(name))} has {length} values, and {shown(_unquote(arrays[0][0]))} has "
                    f"{arrays[0][1]}. Arrays pair up row by row, so give them the same length.",
                )
        values = [tuple(map(_unquote, value)) if isinstance(value, list) else _unquote(value) for _, _, value in parts]
        return dict(zip(_distinct(tokens), values, strict=True))

    def array(self, parts: Parts) -> Parts:
        _few(parts, "values")
        return parts

    def select(self, parts: Parts) -> nodes.Select:
        outputs, dataset, where, order, limit, offset = parts
        counts = _count(limit) if limit else None, _count(offset) if offset else 0
        return nodes.Select(tuple(outputs), _unquote(dataset), where, tuple(order or ()), *counts)

    def output(self, parts: Parts) -> nodes.Output:
        return nodes.Output(_unquote(parts[0]), parts[1] and _unquote(parts[1]))

    def everything(self, parts: Parts) -> nodes.Output:
        return nodes.Output(None)

    def key(self, parts: Parts) -> nodes.Key:
        return nodes.Key(parts[0], parts[1] is not None and parts[1].type == "DESC")

    def either(self, parts: Parts) -> nodes.Condition:
        return nodes.Junction("OR", tuple(parts))

    def both(self, parts: Parts) -> nodes.Condition:
        return nodes.Junction("AND", tuple(parts))

    def negation(self, parts: Parts) -> nodes.Condition:
        return _negated(parts[-1], (len(parts) - 1) % 2)

    def comparison(self, parts: Parts) -> nodes.Condition:
        left, operator, right = parts
        return nodes.Comparison(left, {"==": "=", "!=": "<>"}.get(operator, str(operator)), right)

    def between(self, parts: Parts) -> nodes.Condition:
        value, negate, low, high = parts
        bounds = nodes.Comparison(value, ">=", low), nodes.Comparison(value, "<=", high)
        return _negated(nodes.Junction("AND", bounds), negate)

    def among(self, parts: Parts) -> nodes.Condition:
        value, negate, *choices = parts
        _few(choices, "values")
        return _negated(nodes.Among(value, tuple(map(_constant, choices))), negate)

    def like(self, parts: Parts) -> nodes.Condition:
        """As a regular expression, which DuckDB matches in linear time. Its own LIKE backtracks."""
        value, negate, operator, pattern, escape = parts
        if len(_unquote(pattern)) > MAX_PATTERN_CHARACTERS:
            raise Misplaced(pattern.start_pos, f"A pattern may have {MAX_PATTERN_CHARACTERS:,} characters. Shorten it.")
        if escape and len(_unquote(escape)) != 1:
            raise Misplaced(escape.start_pos, "Expected one character after ESCAPE.")
        escaped = re.escape(_unquote(escape)) + ".|" if escape else ""
        pieces = re.findall(escaped + ".", unicodedata.normalize("NFC", _unquote(pattern)), re.DOTALL)
        regex = "".join({"%": ".*", "_": "."}.get(piece) or f"\\x{{{ord(piece[-1]):x}}}" for piece in pieces)
        return _negated(nodes.Match(value, ("(?si)" if operator.type == "ILIKE" else "(?s)") + regex), negate)

    def blank(self, parts: Parts) -> nodes.Condition:
        return _negated(nodes.Blank(parts[0]), parts[1])

    def value(self, parts: Parts) -> nodes.Value:
        if (token := parts[0]).type == "NULL":
            raise Misplaced(token.start_pos, "Nothing is equal to NULL. Write IS NULL or IS NOT NULL.")
        return nodes.Column(_unquote(token)) if token.type in ("NAME", "QUOTED") else _constant(token)

    def call(self, parts: Parts) -> nodes.Value:
        name, *arguments = parts
        if (function := name.lower()) not in FUNCTIONS:
            raise Misplaced(name.start_pos, f"There is no function {shown(str(name))}. Use {', '.join(FUNCTIONS)}.")
        if len(arguments) != FUNCTIONS[function]:
            raise Misplaced(name.start_pos, f"Expected {FUNCTIONS[function]} argument(s) for {function}.")
        if function == "replace":  # If text could grow, nested calls would grow it exponentially.
            old, new = arguments[1:]
            if not (
                isinstance(old, nodes.Constant) and isinstance(new, nodes.Constant) and len(new.text) <= len(old.text)
            ):
                raise Misplaced(
                    name.start_pos, "Expected replace(value, 'old', 'new'), with 'new' no longer than 'old'."
                )
        return nodes.Call(function, tuple(arguments))

    def _as_they_are(self, parts: Parts) -> Parts:
        return parts

    option = binding = outputs = ordering = _as_they_are
