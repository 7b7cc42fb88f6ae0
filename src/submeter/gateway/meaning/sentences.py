"""Splits a text into sentences of tokens.

A sentence is a string with one space before and after every token, so that later rules are plain patterns. Its last
token is ".", "?" or "!".
"""

import re
from collections.abc import Iterator
from urllib.parse import quote

from submeter.gateway.meaning.grammar import FUNCTION_WORDS, REQUEST_VERBS, words

# A quotation, and all that follows a colon or a line break, is material to work on: one token, compared as written.
# An unclosed quotation runs to the end, which keeps the scan linear.
# A mark ends a sentence only where prose would put it, so the "?" of "What does ? do" stays a symbol.
_TOKEN = r"""(?xs)
      (?P<material> "[^"]*"? | (?<!\w)'(?!s\b)(?![ ]).*?(?:'(?!\w)|$) | (?::(?=\s)|\n).* )
    | (?P<end> (?<=[\w)"'%+#]) (?:[?!]{1,3}|\.) (?=[ ]+[A-Z]|$) | (?<=[ ]) (?:\?$ | \.(?=[ ]+[A-Z]|$)) )
    | (?:[^\W\d_]\.){2,}
    | [-.]?\w+(?:(?:[-'./:@&]|(?<=\d),(?=\d))\w+)*[+#]*
    | 's\b
    | \S
"""
_TYPOGRAPHY = (
    ("[\u2018\u2019]", "'"),
    ("[\u201c\u201d]", '"'),
    (r"(?:``|'') ?([^`\n]{1,200}?) ?(?:``|'')", r'"\1"'),
    (r'""(\w[^"\n]{0,200})""', r'"\1"'),
    (r"(?<=\d) ?(?:--|\u2013) ?(?=\d)", "-"),
    (r"\b(Mr|Mrs|Ms|Dr|St|Jr|Sr|Prof|vs|(?<=[a-z] )[A-Z](?=\. [A-Z][a-z]{3}))\.", r"\1"),
)
_OPENERS = FUNCTION_WORDS | REQUEST_VERBS | words("according hello hey hi however kindly later thank thanks")
_NEVER_NAMES = words("And Are At Best For From In Is Of The To With")


def split(text: str) -> Iterator[str]:
    for pattern, replacement in _TYPOGRAPHY:
        text = re.sub(pattern, replacement, text)
    tokens: list[str] = []
    for match in re.finditer(_TOKEN, text.strip()):
        if match["end"]:
            yield _sentence(tokens, "?" if "?" in match[0] else match[0][0])
            tokens = []
        elif match["material"]:
            tokens.append('"' + quote(match[0]))
        else:
            tokens += _expand(match[0])
    if tokens:
        yield _sentence(tokens, ".")


def _sentence(tokens: list[str], end: str) -> str:
    if tokens and (tokens[0].istitle() or len(tokens[0]) > 3) and tokens[0].lower() in _OPENERS:
        tokens = [tokens[0].lower(), *tokens[1:]]
    return " ".join(["", *(token.lower() if token in _NEVER_NAMES else token for token in tokens), end, ""])


def _expand(token: str) -> list[str]:
    """The words in a contraction or a compound. Only context can tell what "'s" stands for, so that stays."""
    if re.fullmatch(r"(?!day|week|month|year)(?:\d+|[A-Za-z]{3,})(?:-[A-Za-z]{3,})+", token):
        return token.split("-")
    match token.lower():
        case "cannot" | "can't":
            return ["can", "not"]
        case "won't":
            return ["will", "not"]
        case "whats":
            return ["what", "is"]
    for ending, word in (("n't", "not"), ("'re", "are"), ("'m", "am"), ("'ve", "have"), ("'ll", "will"), ("'s", "'s")):
        if token.endswith(ending) and token != ending:
            return [token.removesuffix(ending), word]
    return [token]
