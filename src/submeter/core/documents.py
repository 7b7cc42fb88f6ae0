"""YAML as people write it, from a file, an option or a request."""

import json
from functools import cache
from typing import Any

from submeter.core.errors import InvalidRequest, TooLarge

MAX_BYTES = 16 * 2**20
MAX_EXPANDED_CHARACTERS = 64 * 2**20
MAX_DEPTH = 20
_CHARACTERS_PER_VALUE = 16
"""What a value counts for beside its text, so that empty ones are bounded too."""


def read_yaml(source: str | bytes, name: str) -> Any:
    """Numbers and dates stay as they were typed, for the server to check. A field left blank is not given."""
    from ruamel.yaml import YAML
    from ruamel.yaml.constructor import SafeConstructor
    from ruamel.yaml.error import YAMLError

    class Literally(SafeConstructor):
        def construct_document(self, node: Any) -> Any:
            if _expanded(node) > MAX_EXPANDED_CHARACTERS:
                raise TooLarge(f"{name} is over {MAX_EXPANDED_CHARACTERS >> 20} MiB with its aliases. Split it.")
            return super().construct_document(node)

        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            node.value = [(key, value) for key, value in node.value if value.value or not value.tag.endswith(":null")]
            return super().construct_mapping(node, deep)

    if len(source) > MAX_BYTES:
        raise TooLarge(f"{name} is over {MAX_BYTES >> 20} MiB. Split it.")
    for kind in ("int", "float", "timestamp"):
        Literally.add_constructor(f"tag:yaml.org,2002:{kind}", SafeConstructor.construct_scalar)
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = Literally
    try:
        return json.loads(json.dumps(reader.load(source)))
    except RecursionError:
        raise InvalidRequest(f"{name} is nested over {MAX_DEPTH} deep. Check its brackets and aliases.") from None
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError) as error:
        raise InvalidRequest(f"{name} is not valid YAML{_fault(error)}") from None


def read_sections(source: bytes, name: str) -> dict[str, Any]:
    """A config file."""
    if not isinstance(config := read_yaml(source, name) or {}, dict):
        raise InvalidRequest(f"{name} must hold sections such as `models:` and `tenants:`.")
    return config


def _expanded(root: Any) -> int:
    """Its size once every alias is written out. Each node is measured once a level, however often it is named."""

    @cache
    def size(node: Any, depth: int) -> int:
        if depth > MAX_DEPTH:
            raise RecursionError
        if node.id == "scalar":
            return _CHARACTERS_PER_VALUE + len(node.value)
        inner = node.value if node.id == "sequence" else (each for pair in node.value for each in pair)
        return _CHARACTERS_PER_VALUE + sum(size(each, depth + 1) for each in inner)

    return size(root, 0)


def _fault(error: Exception) -> str:
    if mark := getattr(error, "problem_mark", None):
        problem = ", ".join(filter(None, (getattr(error, part, None) for part in ("context", "problem"))))
        return f" at line {mark.line + 1}, column {mark.column + 1}: {problem}."
    return f": {error}"
