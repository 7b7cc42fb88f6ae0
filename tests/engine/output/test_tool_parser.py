import json

from hypothesis import given
from hypothesis import strategies as st

from submeter.engine.input.tool_formats import HERMES_FORMAT
from submeter.engine.output.tool_parser import ToolCallParser

TEXT = st.text('"\\{}a', max_size=4)
ARGUMENTS = st.dictionaries(TEXT, TEXT | st.dictionaries(TEXT, TEXT, max_size=2), max_size=2)


@given(st.lists(ARGUMENTS, max_size=3), st.integers(1, 30))
def test_arguments_are_complete_however_the_text_is_split(expected, chunk_size):
    text = HERMES_FORMAT.separator.join(json.dumps({"name": "f", "arguments": arguments}) for arguments in expected)
    parser, actual = ToolCallParser(HERMES_FORMAT), [""] * len(expected)
    for start in range(0, len(text), chunk_size):
        for delta in parser.parse_text(text[start : start + chunk_size]):
            actual[delta["index"]] += delta["function"]["arguments"]
    assert list(map(json.loads, actual)) == expected
