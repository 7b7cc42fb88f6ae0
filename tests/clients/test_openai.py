import openai
import pytest
from pydantic import BaseModel

from tests.support.scripts import CITY, breaks_off, call, ends, forecaster, thinks_and_calls
from tests.support.site import HELLO
from tests.support.upstream import delta, says

WEATHER = {"type": "function", "name": "weather", "parameters": CITY}


@pytest.fixture(params=["whole", "streamed"])
def ask(request, team):
    async def ask(**fields):
        fields = {"model": "chat", "input": "Hello"} | fields
        if request.param == "whole":
            return await team.sdk.responses.create(**fields)
        async with team.sdk.responses.stream(**fields) as stream:
            return [event async for event in stream][-1].response

    return ask


async def test_chats_stream_helper_assembles_calls(team, upstream):
    upstream.script = thinks_and_calls
    async with team.sdk.chat.completions.stream(model="chat", messages=HELLO) as stream:
        calls = (await stream.get_final_completion()).choices[0].message.tool_calls
    assert [each.function.arguments for each in calls] == ['{"city": "Oslo"}', '{"city": "Rome"}']


async def test_a_response_is_the_chat_request_that_it_means(ask, team, upstream):
    upstream.script = says("The ", "Nile")
    reply = await ask(instructions="Be brief", max_output_tokens=20, temperature=0.5, reasoning={"effort": "low"})
    assert (reply.status, reply.output_text, reply.usage.total_tokens) == ("completed", "The Nile", 9)
    assert await team.quota() == (2, 0)
    (sent,) = upstream.bodies
    assert sent["messages"] == [{"role": "system", "content": "Be brief"}, *HELLO]
    assert [sent[name] for name in ("max_tokens", "temperature", "reasoning_effort")] == [20, 0.5, "low"]
    assert (await team.sdk.responses.retrieve(reply.id)).output_text == "The Nile"


@pytest.mark.parametrize("stored", [False, True])
async def test_a_tool_loop(ask, upstream, stored):
    upstream.script = forecaster
    first = await ask(tools=[WEATHER], tool_choice={"type": "function", "name": "weather"}, store=stored)
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
    assert upstream.bodies[0]["tool_choice"] == {"type": "function", "function": {"name": "weather"}}
    results = [{"type": "function_call_output", "call_id": each.call_id, "output": "Sun"} for each in first.output[2:]]
    history = {"previous_response_id": first.id, "input": results} if stored else {}
    assert (await ask(**history or {"input": [*HELLO, *first.output, *results]})).output_text == "Sun, Sun"
    _, turn, *told = upstream.bodies[1]["messages"]
    assert (turn["reasoning_content"], turn["content"]) == ("Two cities.", "Let me look.")
    assert (
        [each["id"] for each in turn["tool_calls"]] == [each["tool_call_id"] for each in told] == ["call_0", "call_1"]
    )


async def test_a_typed_reply(team, upstream):
    class Choice(BaseModel):
        city: str

    upstream.script = says('{"city": "Oslo"}')
    assert (await team.sdk.responses.parse(model="chat", input="?", text_format=Choice)).output_parsed.city == "Oslo"
    described = upstream.bodies[0]["response_format"]["json_schema"]
    assert (described["name"], described["strict"], described["schema"]["required"]) == ("Choice", True, ["city"])


async def test_a_reply_that_is_cut_short_is_incomplete(ask, site, upstream):
    reply = await ask(max_output_tokens=3)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (reply.output_text, reply.output[0].status) == (" w w w", "incomplete")
    await site.set(keywords="zephyr")
    upstream.script = says("A ", "zeph", "yr", ".")
    reply = await ask()
    assert (reply.output_text, reply.incomplete_details.reason) == ("A ", "content_filter")


async def test_a_call_without_arguments_keeps_its_place(ask, upstream):
    upstream.script = ends(call(0, "", "time"), call(1, '{"city": "Oslo"}', "weather"), finish="tool_calls")
    calls = [(each.name, each.arguments) for each in (await ask()).output]
    assert calls == [("time", "{}"), ("weather", '{"city": "Oslo"}')]


async def test_log_probabilities(ask, upstream):
    scored = delta("Yes")
    scored["choices"][0]["logprobs"] = {"content": [{"token": "Yes", "logprob": -0.5}]}
    upstream.script = ends(scored)
    (entry,) = (await ask(include=["message.output_text.logprobs"])).output[0].content[0].logprobs
    assert (entry.token, entry.logprob, upstream.bodies[0]["logprobs"]) == ("Yes", -0.5, True)


async def test_a_failure_midway_raises(ask, upstream):
    upstream.script = breaks_off
    with pytest.raises(openai.APIError, match="stopped answering"):
        await ask()
