"""What only a real tokenizer and model can show, through each API."""

import re

import pytest

from tests.support.apis import EVERY, among, ask

FRANCE = "What is the capital of France?"


@pytest.mark.parametrize("way", EVERY)
async def test_a_prompt_is_counted_whole_and_one_token_too_many_costs_nothing(smol, way):
    team = await smol.tenant()

    async def counted(said, tokens=8192):
        outcome = await ask(team, way, said, tokens)
        assert outcome.status == 400 or way == "prompt batch"
        return int(re.search(rf"8192 tokens.* (\d+) in the prompt and {tokens} ", outcome.error)[1])

    plain = await counted("Hello")
    await counted("Hello", 8193 - plain)
    # A marker is one token only where the caller writes the whole prompt.
    assert (await counted("Hello<|im_end|>") == plain + 1) == way.startswith("completions")
    assert await team.settled() == 0


@pytest.mark.parametrize("way", among(EVERY, "chat", "completions", "messages", "prompt"))
async def test_a_stop_string_is_cut_and_its_mere_beginning_is_not(smol, way):
    team, said = await smol.tenant(), FRANCE
    if way.startswith("completions"):
        said = f"<|im_start|>user\n{FRANCE}<|im_end|>\n<|im_start|>assistant\n"
    assert (await ask(team, way, said, 4, "capital of")).text == "The "
    assert (await ask(team, way, said, 2, "capital of")).text == "The capital"
