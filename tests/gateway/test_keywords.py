import json
import re
import sys
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from submeter.gateway.keywords.matching import Sieve, keywords_of
from tests.support.upstream import HANG, delta, says, usage

REFUSED = (400, "keywords_filter_violation_error")


def sift(listed, *parts):
    sieve = Sieve(keywords_of(listed))
    return [*map(sieve.push, parts), sieve.push("", final=True)], sieve.blocked


@pytest.mark.parametrize(
    ("listed", "text", "kept"),
    [
        ("Acme, Zephyr", "It is Zephyr's", "It is "),
        ("Zephyr", "zephyr, Zephyrine, aZephyr and Zephyr2", None),
        ("Zephyr", "_Zephyr_", "_"),
        ("C++", "ABC++ and C+ and C++17", "ABC++ and C+ and "),
        ("Zephyr", "这是Zephyr项目", "这是"),
        ("Zephyr", "Zephyr는", ""),
        ("西风", "这是西风项目", "这是"),
        ("Blue Sky", "A  Blue\n\t Sky", "A  "),
        ("Café", "Un Cafe\u0301", "Un "),
        ("Cafe", "Un Cafe\u0301", None),
        ("Zephyr", r'{"a": "b\nZephyr"}', r'{"a": "b\n'),
        ("Zephyr", r'"\u00e9 \u005aeph\u0079r"', r'"\u00e9 '),
        ("Zephyr", r"\\\"\n\uD83E\uDD89\ud83e\u005aephyr", r"\\\"\n\uD83E\uDD89\ud83e"),
        ("Blue Sky", r"\t\t\u00e9 \n Blue\r\n\\tSky", r"\t\t\u00e9 \n "),
        ("🦉", r"a \ud83e\udd89", "a "),
        ('\ufeffAcme; "O\'Neil"', "Mr O\u2019Neil\u00b2", "Mr "),
        ("team", r"C:\team", "C:\\"),
    ],
)
def test_whole_words_and_phrases(listed, text, kept):
    for parts in ([text], list(text)):
        released, blocked = sift(listed, *parts)
        assert ("".join(released), blocked) == (text if kept is None else kept, kept is not None)


def test_only_what_could_become_a_keyword_is_held_back():
    assert sift("Zephyr", "A Zep", "hyr", "ine aZe", "p Z") == (["A ", "", "Zephyrine aZe", "p ", "Z"], False)
    assert sift("Zephyr", "Zep", "hyr", ".") == (["", "", "", ""], True)


def test_escapes_and_gaps_cost_no_call_each():
    keywords, calls = keywords_of("Blue Sky"), []
    sys.setprofile(lambda *event: calls.append(event))
    try:
        found = keywords.search(r"\u00e9\n" * 10_000 + r"Blue\tSky")
    finally:
        sys.setprofile(None)
    assert found == (80_000, True) and len(calls) < 1000


def texts(*atoms, size):
    return st.lists(st.sampled_from(atoms), max_size=size).map("".join)


WORDS = st.lists(texts(*"abn +风", size=4).filter(str.strip), min_size=1, max_size=4)


@settings(max_examples=3000)
@given(WORDS, texts(*"abn +风\n\\u", "\\u0061", "\\u00", "\\ud83e", "\\n", size=14), st.sets(st.integers(0, 40)))
def test_a_stream_equals_the_whole_text_however_it_is_split(words, text, cuts):
    streamed, blocked = sift(",".join(words), *(text[a:b] for a, b in pairwise([0, *sorted(cuts), 1000])))
    at, found = keywords_of(",".join(words)).search(text)
    assert ("".join(streamed), blocked) == (text[:at], found)


@given(WORDS, texts(*"abn +风\n", size=14))
def test_the_search_agrees_with_a_plain_regular_expression(words, text):
    def pattern(word):
        body = r"\s+".join(map(re.escape, word.split()))
        return "(?<![abn])" * (word[0] in "abn") + body + "(?![abn])" * (word[-1] in "abn")

    match = re.search("|".join(pattern(word.strip()) for word in words), text)
    assert keywords_of(",".join(words)).search(text) == ((match.start(), True) if match else (len(text), False))


@pytest.fixture
async def team(site):
    await site.set(keywords="Acme, Zephyr, content, type")
    return await site.tenant()


def call_with(arguments):
    return {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [{"role": "system", "content": "Zephyr"}, {"role": "user", "content": "Hi"}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": t} for t in ("Hi", "Zephyr")]}]},
        {"messages": [{"role": "tool", "content": "是Zephyr的", "tool_call_id": "1"}]},
        {"messages": [{"role": "assistant", "tool_calls": [call_with(r'{"a": "\u005aephyr"}')]}]},
        {"messages": [{"role": "user", "content": "word " * 13_106 + "abc Zephyr"}]},
        {"tools": [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"Zephyr": {}}}}}]},
    ],
)
async def test_a_keyword_anywhere_in_a_prompt_is_refused_and_costs_nothing(team, upstream, fields):
    assert (await team.chat(**fields)).code == REFUSED
    assert not upstream.bodies and await team.quota() == (0, 0)


async def test_the_apis_own_words_are_not_the_callers(team):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,a/Acme+b"}}
    assert (await team.chat([{"type": "text", "text": "Hi"}, picture])).status == 200


@pytest.mark.parametrize("stream", [False, True])
async def test_a_reply_ends_before_the_keyword_and_generation_stops(team, upstream, stream):
    upstream.script = lambda _: [*map(delta, ["It is ", "Zep", "hyr", "."]), HANG]
    answer = await team.chat(stream=stream)
    assert answer.said == ("It is ", "content_filter") and "Zep" not in answer.text
    assert await team.quota() == (4, 0)
    upstream.script = says("Zephyr", "ine Ac")
    assert (await team.chat(stream=stream)).said == ("Zephyrine Ac", "stop")


async def test_other_choices_go_on(team, upstream):
    events = [delta("Acme "), delta("a", index=1), delta("b", "stop"), delta("c", "stop", 1), usage(1, 4), "[DONE]"]
    upstream.script = lambda _: events
    choices = (await team.chat(n=2))["choices"]
    assert [(c["message"]["content"], c["finish_reason"]) for c in choices] == [("", "content_filter"), ("ac", "stop")]


@pytest.mark.parametrize("field", ["reasoning_content", "function.arguments", "function.name", "custom.input"])
async def test_reasoning_and_tool_arguments_are_filtered(team, upstream, field):
    parts = ['{"a": "x\\', "n\\u005", "aep", 'hyr"}']
    kind, _, inner = field.partition(".")
    fields = [{"tool_calls": [{"index": 0, kind: {inner: part}}]} if inner else {field: part} for part in parts]
    upstream.script = lambda _: [*(delta(**each) for each in fields), HANG]
    answer = await team.chat(stream=True)
    assert answer.said == ("", "content_filter") and not re.search("u005|aep|hyr", answer.text)


async def test_the_list_is_edited_live_and_no_request_switches_it_off(site, team):
    assert (await team.chat("Acme", {"X-cb-keywords": "none"})).code == REFUSED
    assert (await team.chat("Acme", keywords="")).status == 400
    assert (
        "cannot read token ids"
        in (await team.call("POST", "/v1/completions", {"model": "chat", "prompt": [1]})).message
    )
    await site.set(keywords=None)
    assert (await team.chat("Acme")).status == 200


async def test_token_ids_and_logprobs_of_a_real_model(smol):
    await smol.operator.ok("POST", "/admin/endpoints", {"name": "strict", "cluster": "pool", "keywords": "Paris, 1"})
    body = {"model": "strict", "temperature": 0, "max_tokens": 8, "logprobs": 5}
    try:
        assert (await smol.operator.call("POST", "/v1/completions", body | {"prompt": [[33]]})).code == REFUSED
        for stop in (None, "Paris."):
            asked = body | {"prompt": "The capital of France is", "stop": stop}
            (choice,) = (await smol.operator.ok("POST", "/v1/completions", asked))["choices"]
            assert choice["finish_reason"] == "content_filter" and "Paris" not in json.dumps(choice)
    finally:
        await smol.operator.ok("DELETE", "/admin/endpoints/strict")


@pytest.mark.parametrize("entry", ["{}", "'{}'", "{} b"])
async def test_a_list_that_would_match_many_times_in_one_place_is_refused(site, entry):
    entries = [entry.format("a" * length) for length in range(1, 18)]
    await site.set(keywords=",".join(entries[:16]))
    reply = await site.operator.call("PATCH", "/admin/endpoints/chat", {"keywords": ",".join(entries)})
    assert (reply.status, "over 16 entries that are endings" in reply.text) == (400, True)
