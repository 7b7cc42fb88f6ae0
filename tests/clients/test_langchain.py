import openai
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from pydantic import BaseModel

from tests.support.scripts import forecaster, lengths
from tests.support.site import config_for, in_process, remote, with_embedder
from tests.support.upstream import says


@tool
def weather(city: str) -> str:
    """Today's weather in a city."""
    return f"Sun in {city}"


@pytest.fixture(params=["chat", "responses", "messages"])
async def model(request, site, team):
    if request.param == "messages":
        model = ChatAnthropic(model="chat", base_url=site.url, api_key=team.key, max_tokens=50)
        yield model
        await model._async_client.close()
    else:
        responses = request.param == "responses"
        model = ChatOpenAI(
            model="chat", base_url=f"{site.url}/v1", api_key=team.key, use_responses_api=responses, stream_usage=True
        )
        yield model
        await model.root_async_client.close()


async def ask(model, messages, stream):
    if not stream:
        return await model.ainvoke(messages)
    first, *rest = [chunk async for chunk in model.astream(messages)]
    return sum(rest, first)


@pytest.mark.parametrize("stream", [False, True])
async def test_chat(model, upstream, stream):
    upstream.script = says("The ", "Nile")
    reply = await ask(model, [("system", "Be brief"), ("user", "A river?")], stream)
    assert (reply.text, reply.usage_metadata["total_tokens"]) == ("The Nile", 9)


@pytest.mark.parametrize("stream", [False, True])
async def test_tools(model, upstream, stream):
    upstream.script, model, said = forecaster, model.bind_tools([weather]), [HumanMessage("Oslo or Rome?")]
    said.append(reply := await ask(model, said, stream))
    said += [await weather.ainvoke(call) for call in reply.tool_calls]
    assert (await ask(model, said, stream)).text == "Sun in Oslo, Sun in Rome"


async def test_structured_output(model, upstream):
    class Choice(BaseModel):
        city: str

    upstream.script = says('{"city": "Oslo"}')
    assert await model.with_structured_output(Choice, method="json_schema").ainvoke("Which?") == Choice(city="Oslo")
    assert upstream.bodies[0]["response_format"]["type"] == "json_schema"


async def test_embeddings(tmp_path, upstream, clock):
    upstream.script = lengths
    async with in_process(tmp_path, with_embedder(config_for(remote(upstream)), remote(upstream)), clock) as site:
        team = await (await site.ready()).tenant()
        async with openai.DefaultAsyncHttpxClient() as http:
            embedder = OpenAIEmbeddings(
                model="embed",
                base_url=f"{site.url}/v1",
                api_key=team.key,
                check_embedding_ctx_length=False,
                http_async_client=http,
            )
            assert await embedder.aembed_documents(["a", "abc"]) == [[1, 1], [3, 1]]
            assert await embedder.aembed_query("ab") == [2, 1]
