import anthropic
import pytest

from tests.support.scripts import CITY, breaks_off, call, ends, forecaster
from tests.support.site import HELLO
from tests.support.upstream import delta, says

WEATHER = {"name": "weather", "description": "Today's", "input_schema": CITY}
ASKED = {"model": "chat", "max_tokens": 50, "messages": HELLO}


def client_of(user):
    client = anthropic.AsyncAnthropic(base_url=user.site.url, api_key=user.key, max_retries=0)
    user.site.stack.push_async_callback(client.close)
    return client


@pytest.fixture(params=["whole", "streamed"])
def ask(request, team):
    async def ask(**fields):
        if request.param == "whole":
            return await client_of(team).messages.create(**ASKED | fields)
        async with client_of(team).messages.stream(**ASKED | fields) as stream:
            return await stream.get_final_message()

    return ask


async def test_a_message_is_the_chat_request_that_it_means(ask, team, upstream):
    upstream.script = says("The ", "Nile")
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    reply = await ask(
        system=[{"type": "text", "text": "Be brief", "cache_control": {"type": "ephemeral"}}],
        messages=[{"role": "user", "content": [picture, {"type": "text", "text": "Which?"}]}],
        stop_sequences=["END"],
        metadata={"user_id": "ann"},
        extra_body={"top_k": 5},
    )
    assert ([block.text for block in reply.content], reply.stop_reason) == (["The Nile"], "end_turn")
    assert (reply.usage.input_tokens, reply.usage.output_tokens, await team.quota()) == (7, 2, (2, 0))
    (sent,) = upstream.bodies
    assert [sent[name] for name in ("stop", "top_k", "user", "max_tokens")] == [["END"], 5, "ann", 50]
    assert sent["messages"][0] == {"role": "system", "content": "Be brief"}
    assert sent["messages"][1]["content"][0]["image_url"] == {"url": "data:image/png;base64,AAAA"}


async def test_a_tool_loop_with_thinking(ask, upstream):
    upstream.script, fields = forecaster, {"tools": [WEATHER], "thinking": {"type": "adaptive"}}
    first = await ask(**fields, tool_choice={"type": "any", "disable_parallel_tool_use": True})
    thought, text, oslo, rome = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Two cities.", "Let me look.", "tool_use")
    assert (oslo.input, rome.input) == ({"city": "Oslo"}, {"city": "Rome"})
    assert (upstream.bodies[0]["tool_choice"], upstream.bodies[0]["parallel_tool_calls"]) == ("required", False)
    results = [
        {"type": "tool_result", "tool_use_id": oslo.id, "content": [{"type": "text", "text": "Sun"}]},
        {"type": "tool_result", "tool_use_id": rome.id, "content": "No data", "is_error": True},
    ]
    said = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    assert (await ask(**fields, messages=said)).content[0].text == "Sun, Error: No data"
    turn = upstream.bodies[1]["messages"][1]
    assert (turn["reasoning_content"], turn["content"]) == ("Two cities.", "Let me look.")
    assert [each["function"]["arguments"] for each in turn["tool_calls"]] == ['{"city": "Oslo"}', '{"city": "Rome"}']


async def test_thinking_is_shown_only_when_asked_for(ask, upstream):
    upstream.script = ends(delta(reasoning_content="Hm"), delta("Yes"))
    assert [block.type for block in (await ask()).content] == ["text"]


async def test_a_reply_that_is_cut_short_says_why(ask, site, upstream):
    upstream.script = ends(call(0, '{"ci', "weather"), finish="length")
    assert (await ask(tools=[WEATHER])).stop_reason == "max_tokens"
    await site.set(keywords="zephyr")
    upstream.script = says("A ", "zeph", "yr", ".")
    reply = await ask()
    assert (reply.content[0].text, reply.stop_reason) == ("A ", "refusal")


async def test_a_failure_midway_raises(ask, upstream):
    upstream.script = breaks_off
    with pytest.raises(anthropic.APIStatusError) as raised:
        await ask()
    assert raised.value.body["error"]["type"] == "api_error"


async def test_a_call_that_is_not_json_is_never_given_as_an_empty_one(team, upstream):
    upstream.script = ends(call(0, "Oslo", "weather"), finish="tool_calls")
    with pytest.raises(anthropic.InternalServerError, match="not a JSON object"):
        await client_of(team).messages.create(**ASKED, tools=[WEATHER])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0]"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
        ({"messages": [*HELLO, {"role": "assistant", "content": "{"}]}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "messages[0].content[0]"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0].text"),
        ({"container": "box"}, "container"),
        ({"priority": 0}, "priority"),
    ],
)
async def test_what_cannot_be_honoured_is_refused_by_name(team, upstream, fields, param):
    answer = await team.call("POST", "/v1/messages", ASKED | fields)
    assert (answer.status, answer["type"], answer["error"]["param"], upstream.bodies) == (400, "error", param, [])


async def test_errors_have_anthropics_shape(site):
    poor = await site.tenant(daily_tokens=10)
    with pytest.raises(anthropic.RateLimitError) as raised:
        await client_of(poor).messages.create(**ASKED)
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "rate_limit_error")
    assert raised.value.request_id
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        await client_of(poor).messages.batches.list()
    poor.key = "wrong"
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        await client_of(poor).messages.create(**ASKED)


async def test_tokens_are_estimated_for_another_engine_at_no_cost(team, upstream):
    count = client_of(team).messages.count_tokens
    bare, armed = [(await count(model="chat", messages=HELLO, tools=tools)).input_tokens for tools in ([], [WEATHER])]
    assert 0 < bare < armed
    assert (await team.quota(), upstream.bodies) == ((0, 0), [])


async def test_the_built_in_engine_counts_exactly(smol):
    messages, asked = client_of(await smol.tenant()).messages, {"model": "chat", "system": "Hi", "messages": HELLO}
    used = (await messages.create(**asked, max_tokens=1)).usage
    assert (await messages.count_tokens(**asked)).input_tokens == used.input_tokens + used.cache_read_input_tokens


async def test_the_built_in_engine_names_the_stop_sequence(smol):
    asked = {"model": "chat", "messages": [{"role": "user", "content": "What is the capital of France?"}]}
    client = client_of(await smol.tenant())
    reply = await client.messages.create(
        **asked, max_tokens=30, stop_sequences=["Paris"], extra_body={"temperature": 0}
    )
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "Paris")
