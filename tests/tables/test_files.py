import csv
import json

import duckdb
import pytest

from submeter.core.errors import InvalidRequest
from submeter.tables import read_lines, write_table

ROWS = [{"id": "007", 'the "n"': 3, "more": {"é": 1}}, {"id": "=1\n2", 'the "n"': None, "more": None}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lines_keep_their_numbers(tmp_path, encoding):
    (path := tmp_path / "in").write_bytes("é\r\n\r\n \n a\u2028b\x0cc\rlast".encode(encoding))
    assert list(read_lines(path)) == [(1, "é"), (4, " a\u2028b\x0cc"), (5, "last")]


def test_a_line_is_bounded(tmp_path):
    (path := tmp_path / "in").write_text("a\n" + "b" * 20)
    with pytest.raises(InvalidRequest, match="over 10 characters in line 2"):
        list(read_lines(path, 10))


def test_csv_cells_are_never_formulas(tmp_path):
    risky = ["=1+1", "+1", "-1+1", "@SUM(A1)", "\tx", "\rx", " \n=1", "\uff1d1", "- item", "-1\n=1"]
    plain = ["-1", "-1.5e3", "é = 1", "007", ""]
    write_table(({"=a": cell} for cell in [*risky, *plain, -2]), ["=a"], path := tmp_path / "OUT.CSV")
    with path.open(encoding="utf-8-sig", newline="") as file:
        assert [cell for (cell,) in csv.reader(file)] == ["'=a", *("'" + cell for cell in risky), *plain, "-2"]
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")


def test_jsonl_and_parquet_keep_values_and_types(tmp_path):
    write_table(ROWS, list(ROWS[0]), tmp_path / "out.jsonl")
    assert [json.loads(line) for _, line in read_lines(tmp_path / "out.jsonl")] == ROWS
    for rows, expected in (ROWS, [("007", 3, '{"é":1}'), ("=1\n2", None, None)]), ([], []):
        write_table(rows, list(ROWS[0]), tmp_path / "out.parquet")
        table = duckdb.read_parquet(str(tmp_path / "out.parquet"))
        assert (table.columns, table.fetchall()) == (list(ROWS[0]), expected)


@pytest.mark.parametrize("name", ["out.xlsx", "missing/out.csv"])
def test_a_path_that_cannot_be_written_is_refused(tmp_path, name):
    with pytest.raises(InvalidRequest, match="out"):
        write_table(ROWS, ["id"], tmp_path / name)
