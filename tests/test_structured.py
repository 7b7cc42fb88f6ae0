"""Tool calls and JSON from the real model."""

import asyncio
import json

import jsonschema
import pydantic
import pytest

WORD = {"type": "string", "maxLength": 12}
SMALL = {"type": "integer", "minimum": -5, "maximum": 99}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMAS = [
    record(),
    record(name=WORD, age=SMALL),
    record(ok={"type": "boolean"}, nothing={"type": "null"}),
    record(price={"type": "number", "exclusiveMinimum": 0, "maximum": 1.5}),
    record(step={"type": "integer", "multipleOf": 7, "minimum": 10, "maximum": 500}),
    record(colour={"enum": ["red", "grün", '"q"', 3, None]}),
    record(marker={"const": "<|im_end|> 🦉"}),
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(day={"type": "string", "format": "date"}),
    record(either={"anyOf": [WORD, SMALL]}, maybe={"type": ["string", "null"], "maxLength": 3}),
    record(pet={"oneOf": [record(kind={"const": "cat"}), record(kind={"const": "dog"}, tricks=SMALL)]}),
    record(both={"allOf": [{"type": "integer", "minimum": 3}, {"maximum": 5}]}),
    record(inner=record(deeper=record(deepest=WORD))),
    record(**{'a "key"\n': SMALL}),
    {"type": "array", "items": SMALL, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [WORD, {"type": "boolean"}], "items": False, "minItems": 2},
    {"type": "object", "properties": {"a": SMALL, "b": WORD}, "additionalProperties": False},
    {"type": "object", "additionalProperties": SMALL},
    {"$defs": {"node": record(next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})}, "$ref": "#/$defs/node"},
    {"type": "string", "minLength": 2, "maxLength": 8},
]
WEATHER = {"name": "get_weather", "description": "The weather in a city.", "parameters": record(city=WORD)}
TOOLS = [{"type": "function", "function": WEATHER}, {"type": "function", "function": {"name": "get_time"}}]
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]


@pytest.fixture
async def team(smol):
    return await smol.tenant()


async def test_two_hundred_generations_fit_their_schemas_or_run_out_of_tokens(team):
    async def generate(seed, schema):
        form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        answer = await team.chat("Answer in JSON.", response_format=form, n=10, seed=seed, max_tokens=48)
        assert answer.status == 200, answer.text
        ended = [choice["message"]["content"] for choice in answer["choices"] if choice["finish_reason"] != "length"]
        for text in ended:
            jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
        return len(ended)

    assert sum(await asyncio.gather(*(generate(*each) for each in enumerate(SCHEMAS)))) > 150


async def test_the_sdk_parses_a_model_class_and_json_mode_gives_an_object(team):
    class Capital(pydantic.BaseModel):
        capital: str

    messages = [{"role": "user", "content": "What is the capital of France?"}]
    reply = await team.sdk.chat.completions.parse(
        model="chat", messages=messages, response_format=Capital, temperature=0
    )
    assert "Paris" in reply.choices[0].message.parsed.capital
    text, _ = (await team.chat(messages=messages, response_format={"type": "json_object"}, temperature=0)).said
    assert isinstance(json.loads(text), dict)


async def test_a_required_call_streams_and_its_result_is_used(team):
    asked = {"model": "chat", "tools": TOOLS, "temperature": 0, "parallel_tool_calls": False}
    async with team.sdk.chat.completions.stream(messages=QUESTION, tool_choice="required", **asked) as stream:
        (choice,) = (await stream.get_final_completion()).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    result = {"role": "tool", "tool_call_id": call.id, "content": "Paris has 17 degrees and rain."}
    messages = [*QUESTION, choice.message.model_dump(exclude_none=True), result]
    assert "17" in (await team.chat(messages=messages, **asked, tool_choice="none")).said[0]


async def test_a_named_tool_is_the_one_called(team):
    (choice,) = (await team.chat(messages=QUESTION, tools=TOOLS, tool_choice=TOOLS[1]))["choices"]
    assert [call["function"] for call in choice["message"]["tool_calls"]] == [{"name": "get_time", "arguments": "{}"}]


CHAIN = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(2000)} | {"d2000": {}}


@pytest.mark.parametrize(
    ("schema", "fields", "says"),
    [
        ({"$defs": CHAIN, "$ref": "#/$defs/d0"}, {}, "too complex"),
        ({"$defs": {"x": {"$ref": "#/$defs/x"}}, **record(a={"$ref": "#/$defs/x"})}, {}, "dead end"),
        (record(a={"const": 10**22 + 1}), {}, "15 digits"),
        (record(a=WORD), {"stop": ","}, "truncate the JSON"),
    ],
)
async def test_what_could_give_broken_json_is_an_error_and_the_model_goes_on(team, schema, fields, says):
    answer = await team.chat(response_format={"type": "json_schema", "json_schema": {"schema": schema}}, **fields)
    assert answer.status == 400 and says in answer.message
    assert (await team.chat(max_tokens=1)).status == 200
