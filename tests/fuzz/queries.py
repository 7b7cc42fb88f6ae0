"""Runs PROMPT queries that follow the grammar, and damaged ones, over awkward cells. Each gives rows or a refusal."""

import argparse
import csv
import random
import re
import tempfile
import time
from collections import Counter
from pathlib import Path

from submeter import tables
from submeter.core.errors import InvalidRequest
from submeter.jobs import prompt
from submeter.jobs.prompt.builder import OPTIONS

CELLS = ["", " ", "1", "-0", ".5", "1e99", "1e999", "9" * 38, "9" * 400, "1,5", "$20", "nan", "inf", "٣", "true", "a"]
CELLS += ["2024-02-30", "2024-01-01 25:61+99", "0000-00-00", "9999-12-31T23:59:59.9999999-23:59", "2024-01-01"]
CELLS += ["İ", "ß", "e\u0301", "\u0301", "🦉", "\0", "\uffff", "\u2028", "\\", "%", "_", "%_" * 500, "$p0", "'", "{a}"]
RULES = {
    "query": ["PROMPT <template+> <settings?> <using?> GIVEN <given>"],
    "template": ["'{a}'", "'{A} {{ {B_c} }}' AS <column>", "'a'", "'b'", "<text>"],
    "settings": ["WITH METADATA", "OPTIONS (<option+>)", "WITH OPTIONS (), METADATA"],
    "option": [f"{name} = <{kind}>" for name in OPTIONS for kind in ("number", "literal", "array")],
    "using": ["USING chat", "USING DEPLOYMENT <text>, ft:a/b@1"],
    "given": ["a = <literal>, b_c = <array>", *9 * ["SELECT <outputs> FROM t <where?> <order?> <limit?>"]],
    "outputs": ["*", "*", "a, `b c`", "*, <column> AS <column>"],
    "where": ["WHERE <test>"],
    "test": [
        *(f"<value> {sign} <value>" for sign in ("=", "!=", "<", ">=")),
        *("(<test> AND <test>)", "<test> OR <test>", "NOT (<test>)", "<value> <not?> BETWEEN <value> AND <value>"),
        *("<value> <not?> IN (<literal+>)", "<value> <not?> LIKE <text>", "<value> ILIKE <text> ESCAPE '\\'"),
        "<value> IS <not?> NULL",
    ],
    "not": ["NOT"],
    "order": ["ORDER BY <value+>", "ORDER BY <value> DESC"],
    "limit": ["LIMIT <count>", "OFFSET <count>", "LIMIT <count> OFFSET <count>"],
    "count": ["0", "1", "2147483648", "9" * 18],
    "value": [*3 * ["<column>"], "<literal>", "<function>(<value>)", "replace(<value>, <text>, '')"],
    "function": ["lower", "UPPER", "trim", "length", "text"],
    "column": ["a", "A", '"b c"', "b_c", "n", "place", "c0"],
    "array": ["ARRAY[<literal+>]"],
    "literal": ["<text>", "<text>", "<number>", "TRUE"],
    "number": ["0", "1", "2", "-1.5", "1e99", "1e999", "9" * 38, "9" * 5000],
    "text": ["'" + cell.replace("'", "''") + "'" for cell in CELLS],
}


def expand(rule, chance):
    def part(match):
        count = {"": 1, "?": chance.randint(0, 1), "+": chance.choice([1, 1, 1, 2, 3])}[match[2]]
        return ", ".join(expand(match[1], chance) for _ in range(count))

    return re.sub(r"<(\w+)([?+]?)>", part, chance.choice(RULES[rule]))


def damage(text, chance):
    at, end = sorted(chance.randrange(len(text) + 1) for _ in range(2))
    sign = chance.choice([*"'\"`{}()[],;*-\n\ud800", "--", *CELLS])
    return (
        text[:at] + chance.choice(["", sign, sign + text[at:end], text[at:end] * chance.choice([2, 40])]) + text[end:]
    )


def main(folder, count, chance):
    with (folder / "t.csv").open("w", newline="") as file:
        rows = [[cell, chance.choice(CELLS), number, "2024-01-01", "x"] for number, cell in enumerate(CELLS)]
        csv.writer(file).writerows([["a", "b c", "n", "place", "c0"], *(row for row in rows if "\0" not in row)])
    tables.convert(folder / "t.csv", "t.csv", folder / "table")
    outcomes, slowest_s = Counter(), 0
    for _ in range(count):
        text, began, stage = expand("query", chance), time.monotonic(), "not parsed"
        for _ in range(chance.choice([0, 0, 1, 3])):
            text = damage(text, chance)
        try:
            query, stage = prompt.parse(text), "refused"
            for row in prompt.rows(query, folder / "table"):
                "".join(template.filler(prompt.Columns(row))(row) for template in query.templates).encode()
            outcomes["run"] += 1
        except InvalidRequest:
            outcomes[stage] += 1
        except Exception as error:
            outcomes["FAILED"] += 1
            print(f"{error!r:.300}\n  {text!r:.1000}")
        slowest_s = max(slowest_s, time.monotonic() - began)
    print(f"Queries: {dict(outcomes)}. The slowest took {slowest_s:.1f} s")
    return bool(outcomes["FAILED"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        raise SystemExit(main(Path(folder), options.count, random.Random(options.seed)))
