"""OpenAI's schema, and a caller whose every answer is checked against it."""

import json
import re
from dataclasses import dataclass

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from ruamel.yaml import YAML

from tests.support.site import User

OVERLAY = {("OpenAIFile", "purpose"): ["dataset"], ("FineTuneMethod", "type"): ["lora", "t-few"]}
"""The values that Submeter adds."""


def _with_nulls(node):
    """`nullable` is OpenAPI 3.0's, and means nothing to JSON Schema."""
    if isinstance(node, list):
        return list(map(_with_nulls, node))
    if not isinstance(node, dict):
        return node
    plain = {name: _with_nulls(value) for name, value in node.items()}
    return {"anyOf": [plain, {"type": "null"}]} if node.get("nullable") is True else plain


class Schema:
    def __init__(self, path):
        document = YAML(typ="safe").load(path)
        for (name, field), values in OVERLAY.items():
            document["components"]["schemas"][name]["properties"][field]["enum"] += values
        self._paths, self._components = document["paths"], _with_nulls(document["components"])

    def check(self, value, schema):
        schema = {"$ref": f"#/components/schemas/{schema}"} if isinstance(schema, str) else _with_nulls(schema)
        error = best_match(Draft202012Validator(schema | {"components": self._components}).iter_errors(value))
        assert error is None, f"{error.json_path}: {error.message[-300:]} in {json.dumps(value)[:1500]}"

    def answers(self, method, path):
        """By content type."""
        path = path.removeprefix("/v1").partition("?")[0]
        (route,) = (each for each in self._paths if re.fullmatch(re.sub(r"{\w+}", "[^/]+", each), path))
        content = self._paths[route][method.lower()]["responses"]["200"].get("content", {})
        return {kind: each["schema"] for kind, each in content.items()}


@dataclass
class Checked:
    user: User
    schema: Schema

    async def __call__(self, method, path, body=None, status=200, **options):
        answer = await self.user.call(method, f"/v1{path}", body, **options)
        assert answer.status == status, answer.text
        kind = answer.headers["Content-Type"].partition(";")[0]
        if status != 200:
            self.schema.check(json.loads(answer.text), "ErrorResponse")
        elif kind == "text/event-stream":
            self._check_stream(path, answer.events, self.schema.answers(method, path))
        elif documented := self.schema.answers(method, path):
            self.schema.check(json.loads(answer.text), documented[kind])
        return answer

    def _check_stream(self, path, events, documented):
        assert events
        for event in events:
            if "error" in event and "type" not in event:
                self.schema.check(event, "ErrorResponse")
            elif path == "/completions":
                # The schema has one shape for a chunk and a whole reply, so it lacks the null of an unfinished one.
                choices = [each | {"finish_reason": each["finish_reason"] or "stop"} for each in event["choices"]]
                self.schema.check(event | {"choices": choices}, documented["application/json"])
            else:
                self.schema.check(event, documented["text/event-stream"])
