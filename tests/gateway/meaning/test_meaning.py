from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from submeter.gateway.meaning import same_meaning, signature


def load(name: str) -> list[tuple[str, str]]:
    pairs = []
    for line in Path(__file__).with_name(name).read_text(encoding="utf-8").splitlines():
        if line and not line.startswith(("#", "[")):
            a, b = line.replace("\\n", "\n").split(" | ")
            pairs.append((a, b))
    return pairs


NEAR_MISSES = load("near_misses.txt")
SAME_MEANING = load("same_meaning.txt")


def test_no_near_miss_is_accepted() -> None:
    assert len(set(NEAR_MISSES)) >= 200
    assert [(a, b) for a, b in NEAR_MISSES if same_meaning(a, b) or same_meaning(b, a)] == []


@pytest.mark.parametrize(("a", "b"), SAME_MEANING)
def test_a_rewording_is_accepted_and_shares_the_key(a: str, b: str) -> None:
    assert same_meaning(a, b)
    assert signature(a) == signature(b) is not None


@pytest.mark.parametrize(
    "text",
    [
        "",
        " \n",
        "???",
        "Why does items[0] fail?",
        "What does ls -la do?",
        "What is 17 + 4?",
        "Wie spät ist es in Berlin?",
        "¿Dónde está la estación?",
        "What does 寿司 taste like?",
        "Translate the menu",
        "What is \ud800?",
        pytest.param("Why is the sky " + "very " * 400 + "blue?", id="too many characters"),
        pytest.param("Why not? " * 41, id="too many sentences"),
    ],
)
def test_a_text_that_cannot_be_judged_has_no_key_and_matches_nothing(text: str) -> None:
    assert signature(text) is None
    assert not same_meaning(text, text)


def test_the_key_changes_with_a_word_name_number_or_role() -> None:
    texts = [
        "Find 2 flights from Paris to Rome",
        "Find 2 trains from Paris to Rome",
        "Find 2 flights from Paris to Roma",
        "Find 3 flights from Paris to Rome",
        "Find 2 flights from Rome to Paris",
    ]
    assert len({signature(text) for text in texts} - {None}) == len(texts)


def test_a_shared_key_is_not_enough() -> None:
    a, b = "Delete the file", "Delete the files"
    assert signature(a) == signature(b)
    assert not same_meaning(a, b)


FRAGMENTS = st.sampled_from(
    ["a", "the", "please", "and", "not", "'s", "in 1990", "Ann", ",", ".", "?", "!", '"', "'", ":", "\n", ""]
) | st.text(max_size=3)


@st.composite
def edited(draw: st.DrawFn, text: str) -> str:
    tokens = text.split(" ")
    for _ in range(draw(st.integers(0, 2))):
        at = draw(st.integers(0, len(tokens)))
        tokens[at : at + draw(st.integers(0, 2))] = [draw(FRAGMENTS)]
    return " ".join(tokens)


# Unrelated texts almost never match, so most pairs start out close.
PAIRS = st.one_of(
    st.tuples(st.text(), st.text()),
    st.tuples(st.lists(FRAGMENTS).map(" ".join), st.lists(FRAGMENTS).map("".join)),
    st.sampled_from(SAME_MEANING).flatmap(lambda pair: st.tuples(*map(edited, pair))),
    st.sampled_from(NEAR_MISSES).flatmap(lambda pair: st.tuples(*map(edited, pair))),
)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(PAIRS)
def test_the_verdict_is_symmetric_and_implies_equal_keys(pair: tuple[str, str]) -> None:
    a, b = pair
    assert same_meaning(a, b) == same_meaning(b, a)
    assert same_meaning(a, a) == (signature(a) is not None)
    if same_meaning(a, b):
        assert signature(a) == signature(b) is not None
