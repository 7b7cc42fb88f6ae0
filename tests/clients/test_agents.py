import pytest
from agents import (
    Agent,
    ModelSettings,
    OpenAIChatCompletionsModel,
    OpenAIConversationsSession,
    OpenAIResponsesModel,
    Runner,
    function_tool,
)
from pydantic import BaseModel

from tests.support.scripts import forecaster
from tests.support.upstream import says

ANSWER = "Sun in Oslo, Sun in Rome"


@function_tool
def weather(city: str) -> str:
    """Today's weather in a city."""
    return f"Sun in {city}"


def agent_of(user, api=OpenAIResponsesModel, **fields):
    return Agent(
        name="Forecaster", instructions="Use the tool.", model=api("chat", user.sdk), tools=[weather], **fields
    )


async def run(agent, text, stream, **options):
    if not stream:
        return await Runner.run(agent, text, **options)
    result = Runner.run_streamed(agent, text, **options)
    assert [event async for event in result.stream_events()]
    return result


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", [OpenAIResponsesModel, OpenAIChatCompletionsModel])
async def test_a_tool_loop(team, upstream, api, stream):
    upstream.script = forecaster
    result = await run(agent_of(team, api, model_settings=ModelSettings(include_usage=True)), "Oslo or Rome?", stream)
    assert result.final_output == ANSWER
    assert result.context_wrapper.usage.output_tokens == await team.settled() == 9


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("memory", ["auto_previous_response_id", "conversation_id", "session"])
async def test_a_tool_loop_whose_history_is_on_the_server(site, team, upstream, memory, stream):
    await site.set(cache={"mode": "standard", "conversational": True})
    upstream.script = forecaster
    options = {
        "auto_previous_response_id": True,
        "conversation_id": (await team.sdk.conversations.create()).id,
        "session": OpenAIConversationsSession(openai_client=team.sdk),
    }
    assert (await run(agent_of(team), "Oslo or Rome?", stream, **{memory: options[memory]})).final_output == ANSWER
    assert [said["role"] for said in upstream.bodies[-1]["messages"]] == ["system", "user", "assistant", "tool", "tool"]
    if memory == "session":
        assert (await options["session"].pop_item())["content"][0]["text"] == ANSWER
        assert (await options["session"].get_items())[-1]["output"] == "Sun in Rome"


async def test_a_typed_result(team, upstream):
    class Choice(BaseModel):
        city: str

    upstream.script = says('{"city": "Oslo"}')
    assert (await Runner.run(agent_of(team, output_type=Choice), "Which?")).final_output == Choice(city="Oslo")
    assert upstream.bodies[0]["response_format"]["json_schema"]["schema"]["required"] == ["city"]


@pytest.mark.parametrize("api", [OpenAIResponsesModel, OpenAIChatCompletionsModel])
async def test_a_tool_loop_on_the_real_model(smol, api):
    """The SDK lifts `required` once the tool has run."""
    settings = ModelSettings(tool_choice="required", parallel_tool_calls=False, temperature=0, max_tokens=60)
    result = await run(
        agent_of(await smol.tenant(), api, model_settings=settings), "What is the weather in Oslo?", True
    )
    assert any("Sun in Oslo" in str(getattr(item, "output", "")) for item in result.new_items) and result.final_output
