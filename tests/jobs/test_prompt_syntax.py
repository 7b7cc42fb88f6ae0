import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from submeter.core.errors import InvalidRequest
from submeter.jobs.prompt import Columns, Template, parse, rows


def quoted(text):
    return "'" + text.replace("'", "''") + "'"


def prompts(text):
    query = parse(text)
    return [template.filler(Columns(row))(row) for row in rows(query) for template in query.templates]


def test_every_clause():
    query = parse("""\ufeffprompt 'It''s {a}' as one, 'b' AS "the ""2"\"" -- a comment
        With Options (MAX_NEW_TOKENS=32, temperature=0.1, seed=-1, stop=array['.', '!'], ignore_eos=true), metadata
        using deployment org/model-1.5:q4@v2, deployment-2, `given`
        given select * from "Ventes d'été 2024";""")
    assert query.templates == (Template("It's {a}", "one"), Template("b", 'the "2"'))
    assert query.options == {"max_tokens": 32, "temperature": 0.1, "seed": -1, "stop": [".", "!"], "ignore_eos": True}
    assert query.metadata
    assert query.models == ["org/model-1.5:q4@v2", "deployment-2", "given"]
    assert query.dataset == "Ventes d'été 2024"


def test_a_template_alone_is_one_empty_row():
    query = parse("PROMPT 'Hi'")
    assert (query.options, query.metadata, query.models, query.dataset, rows(query)) == ({}, False, [], None, [{}])


@pytest.mark.parametrize("name", ["2024-sales.v2", "données", "ग्राहक", "客户", "order"])
def test_dataset_names_need_no_quotes(name):
    assert parse(f"PROMPT 'x' GIVEN SELECT * FROM {name} LIMIT 1").dataset == name


def test_arrays_pair_up_and_scalars_repeat():
    text = "PROMPT '{A}{b}{select}' GIVEN select = '!', a = ARRAY['x', 'y'], b = ARRAY[007, 1.50]"
    assert prompts(text) == ["x007!", "y1.50!"]


@given(st.text())
def test_a_value_reaches_the_prompt_as_typed(value):
    assert prompts(f"PROMPT '{{{{{{a}}}}}} {{b.c}}' GIVEN a = {quoted(value)}, `b.c` = '{{a}}'") == [
        f"{{{value}}} {{a}}"
    ]


def test_an_error_points_at_the_place():
    with pytest.raises(InvalidRequest) as caught:
        parse("PROMPT 'a'\r\nOPTIONS (seed 3)")
    assert caught.value.param == "query"
    assert (
        caught.value.message == "Line 2, column 15: Expected '=', but found '3'.\n  OPTIONS (seed 3)\n                ^"
    )


SELECT = "PROMPT 'a' GIVEN SELECT * FROM t "
MISTAKES = {
    "": "column 1: Expected PROMPT, but found the end",
    "PROMPT 'a' USING": "column 17: Expected .*an endpoint's name",
    "PROMPT 'a' USINGchat": "found 'USINGchat'",
    "PROMPT 'abc": "column 8: This quote is never closed",
    'PROMPT "abc"': "Expected text in single quotes",
    "PROMPT 'What's up?'": "apostrophe",
    "PROMPT \u2018a\u2019": "curly",
    "PROMPT ' '": "empty",
    "PROMPT 'a\udc80'": "not valid Unicode",
    "PROMPT 'it''s {a'": "column 15: Expected a column's name",
    "PROMPT 'a' AS x, 'b' AS x": "'x' is given twice",
    "PROMPT 'a' USING x, x": "'x' is given twice",
    "PROMPT 'a'; PROMPT 'b'": "Expected the end of the query",
    "PROMPT 'a' OPTIONS (priority=0)": "no option 'priority'",
    "PROMPT 'a' OPTIONS (max_tokens=1, max_new_tokens=2)": "max_new_tokens is already set",
    "PROMPT 'a' OPTIONS (max_new_tokens=1.5)": "max_new_tokens has a wrong value",
    "PROMPT 'a' OPTIONS (temperature=1e999)": "temperature has a wrong value",
    "PROMPT 'a' GIVEN a = ARRAY[1, 2], b = ARRAY[1]": "'b' has 1 values, and 'a' has 2",
    "PROMPT '{c}' GIVEN a = 1, b = 2": "no column 'c'. The columns are 'a', 'b'",
    "PROMPT '{ab}' GIVEN Ab = 1, aB = 2": "could mean any of 'Ab', 'aB'",
    "PROMPT '{\"a\": 1}'": "write {{ or }}",
    SELECT: "no dataset 't'",
    SELECT + "WHERE a = NULL": "IS NULL",
    SELECT + "WHERE read_text('x') = ''": "no function 'read_text'",
    SELECT + "WHERE a IN (SELECT a FROM b)": "found 'SELECT'",
    SELECT + "WHERE replace(a, 'a', 'aa') = ''": "no longer than",
    SELECT + "LIMIT -1": "whole number",
    SELECT + "WHERE " + "(" * 100_000: "nest 32 deep",
    SELECT + "WHERE " + "a = 1 OR " * 1000: "500 conditions",
    "PROMPT " + "'a', " * 100 + "'a'": "100 templates",
    "PROMPT '" + "a" * 10**6 + "'": "1,000,000 characters",
    f"PROMPT '{'{a}' * 100_000}' GIVEN a = '{'x' * 100_000}'": "prompts come to over",
}


@pytest.mark.parametrize(("text", "message"), MISTAKES.items(), ids=MISTAKES.values())
def test_mistakes_are_named(text, message):
    with pytest.raises(InvalidRequest, match=message):
        rows(parse(text))


WHOLE = (
    "PROMPT 'a{b}' AS x WITH OPTIONS ( seed = 1 , stop = ARRAY [ 'a' ] ) , METADATA USING DEPLOYMENT m "
    "GIVEN SELECT a AS b FROM t WHERE NOT ( lower ( a ) LIKE 'a' ESCAPE '!' "
    "OR a IN ( 1 ) ) AND a IS NULL ORDER BY a DESC LIMIT 1 ;"
)


@given(st.lists(st.tuples(st.integers(0, 70), st.sampled_from(WHOLE.split()) | st.text(max_size=3)), max_size=3))
def test_a_damaged_query_parses_or_points(edits):
    words = WHOLE.split()
    for at, word in edits:
        words[at : at + 1] = [word]
    try:
        assert parse(" ".join(words)).templates
    except InvalidRequest as error:
        assert error.message.startswith("Line ") and error.message.endswith("^")


def test_importing_loads_no_heavy_library():
    code = "import sys, submeter.jobs.prompt, submeter.tables; print({'lark', 'duckdb', 'openpyxl'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
