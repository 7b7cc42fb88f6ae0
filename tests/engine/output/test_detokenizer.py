import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from submeter.engine.output.detokenizer import IncrementalDetokenizer


def decode_chunks(chunks, stop_strings):
    detokenizer, texts = IncrementalDetokenizer(stop_strings), []
    for chunk in chunks:
        texts.append(detokenizer.decode_bytes(chunk))
        if detokenizer.matched_stop:
            break
    return "".join(texts) + detokenizer.flush_text()


@pytest.mark.parametrize(("output", "expected"), [("ok END HERE x", "ok "), ("ok END", "ok END")])
def test_stop_strings(output, expected):
    assert decode_chunks([character.encode() for character in output], ["END HERE"]) == expected


@given(st.text("ab🦉鬱"), st.lists(st.text("ab🦉鬱", min_size=1, max_size=4), max_size=3), st.data())
def test_the_text_does_not_depend_on_token_boundaries(text, stop_strings, data):
    encoded = text.encode()
    boundaries = [0, *sorted(data.draw(st.lists(st.integers(0, len(encoded))))), len(encoded)]
    result = decode_chunks([encoded[start:end] for start, end in itertools.pairwise(boundaries)], stop_strings)
    assert result == decode_chunks([encoded], stop_strings) and text.startswith(result)
    assert not any(stop in result for stop in stop_strings)
    assert result == text or text[len(result) :].startswith(tuple(stop_strings))
