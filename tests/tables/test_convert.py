import io
import zipfile
from datetime import date, datetime, time, timedelta

import duckdb
import openpyxl
import pytest

from submeter.core.errors import InvalidRequest, TooLarge
from submeter.tables import convert, upload

CLEAN = 'id,text\n007,"Café, au lait"\n2,"a ""b""\nc"\n'
ROWS = [{"id": "007", "text": "Café, au lait"}, {"id": "2", "text": 'a "b"\nc'}]
SEMICOLONS = 'id;text\r\n007;Café, au lait\r\n2;"a ""b""\nc"\r\n'


@pytest.fixture
def read(tmp_path):
    def read(content, filename="t.csv"):
        (tmp_path / "upload").write_bytes(content.encode() if isinstance(content, str) else content)
        read.summary = summary = convert(tmp_path / "upload", filename, tmp_path / "table")
        table = duckdb.read_parquet(str(tmp_path / "table"))
        assert (table.columns, len(table)) == (summary.columns, summary.rows)
        return [dict(zip(table.columns, row, strict=True)) for row in table.fetchall()]

    return read


def workbook(**sheets):
    """A cell is a value, or a value and its format."""
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for y, row in enumerate(rows, 1):
            for x, cell in enumerate(row, 1):
                value, style = cell if isinstance(cell, tuple) else (cell, None)
                written = sheet.cell(y, x, value)
                written.number_format = style or written.number_format
    book.save(file := io.BytesIO())
    return file.getvalue()


CELLS = [["id", "text"], [(7, "000"), "Café, au lait"], [2, 'a "b"\nc']]
SAME = {
    "clean.csv": CLEAN,
    "BOM.CSV": "\ufeff" + SEMICOLONS,
    "sep.csv": "sep=;\r\n" + SEMICOLONS,
    "unicode.txt": SEMICOLONS.replace(";", "\t").encode("utf-16"),
    "title.csv": "Goods;\r\n" + SEMICOLONS + ";\r\n  \r\n",
    "details.csv": "Goods\nExported:,2024-01-01\n\n" + CLEAN,
    "spaced.csv": 'id, text\n007, "Café, au lait"\n\n2, "a ""b""\nc"',
    "margins.csv": ',id , text,\n,007,"Café, au lait",\n,2,"a ""b""\nc",,,\n',
    "lines.jsonl": '\ufeff{"id": "007", "text": "Caf\\u00e9, au lait"}\r\n\r\n{"text": "a \\"b\\"\\nc", "id": 2}',
    "clean.xlsx": workbook(data=CELLS),
    "notes.xlsx": workbook(notes=[["Read me"], ["Soon"]], data=[[None, "Goods"], [], *([None, *row] for row in CELLS)]),
}


@pytest.mark.parametrize("filename", SAME)
def test_files_as_people_save_them(read, filename):
    assert read(SAME[filename], filename) == ROWS


def test_files_that_were_joined_lose_their_byte_order_marks(read):
    assert read(("\ufeff" + CLEAN) * 2) == read((SAME["lines.jsonl"] + "\n") * 2, "t.jsonl") == ROWS * 2


@pytest.mark.parametrize(
    ("text", "cells"),
    [
        ('id,text\n1,"| a | b |\n|---|---|\n| 1 | 2 |\n| 3 | 4 |"\n', ["| a | b |\n|---|---|\n| 1 | 2 |\n| 3 | 4 |"]),
        ("id;text\n1;1,5;\n2;2,5;\n3;3,5;\n", ["1,5", "2,5", "3,5"]),
        ("id;text;remark\n1;1,5\n2;2,5\n3;3,5;so\n", ["1,5", "2,5", "3,5"]),
        ("Prices, 2024\nid;text\n1;1,5\n2;2,5\n", ["1,5", "2,5"]),
        ("Prices, net, 2024\ntext;Price, EUR\nPear;1,5\nFig;2,5\n", ["Pear", "Fig"]),
        ("text;Weight, kg;Price, EUR\nPear;1,5;2\nFig;2,5;3\nNet, in EUR\n", ["Pear", "Fig", "Net, in EUR"]),
    ],
)
def test_a_separator_inside_the_cells_is_not_taken_for_the_files(read, text, cells):
    assert [row["text"] for row in read(text)] == cells


def test_one_column_keeps_its_commas(read):
    assert read('q\nWell, why?\nHow?\n"So, then"\n') == [{"q": "Well, why?"}, {"q": "How?"}, {"q": "So, then"}]


def test_comments_above_the_header_are_left_out_however_wide(read):
    assert read("# Exported: today\n# Source: Acme, Inc\n# of cats\n3\n") == [{"# of cats": "3"}]
    assert "names are in row 3" in read.summary.notes[0]
    assert read("#1: Name,#2: City\nAl,Rome\n") == [{"#1: Name": "Al", "#2: City": "Rome"}]


def test_an_unnamed_index_is_not_a_title(read):
    assert read(",text\n0,a\n1,b\n")[0] == {"column_1": "0", "text": "a"}


def test_names_are_made_distinct_and_short_rows_padded(read):
    assert read('a,A,,a_2,"x""y"\n1,2,3,4\n') == [{"a": "1", "A_3": "2", "column_3": "3", "a_2": "4", 'x"y': ""}]
    assert len(read.summary.notes) == 3


GOODS = "pear,1.5,2024-01-31\nfig,n/a,2024-02-01\nplum,20,2024-02-02\n"
NAMES = "item,net weight,day\n"


def as_file(text, suffix):
    if suffix == "xlsx":
        return workbook(data=[[cell or None for cell in line.split(",")] for line in text.splitlines()])
    return text.replace(",", "\t") if suffix == "tsv" else text


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("csv", NAMES + ",kg,\n" + GOODS),
        ("tsv", NAMES + "-,[g/100 ml],(UTC)\n" + GOODS),
        ("xlsx", NAMES + "Units,1/s,-\n" + GOODS),
        ("xlsx", NAMES + "Item,NET_WEIGHT,Day\n,$,\n" + GOODS),
        ("csv", NAMES + GOODS.replace("fig", NAMES + "fig")),
    ],
)
def test_units_and_repeated_names_are_left_out(read, suffix, text):
    assert read(as_file(text, suffix), f"t.{suffix}") == [
        dict(zip(NAMES.strip().split(","), line.split(","), strict=True)) for line in GOODS.splitlines()
    ]
    assert read.summary.notes and all("left out" in note for note in read.summary.notes)


@pytest.mark.parametrize(
    ("suffix", "text", "cause"),
    [
        ("csv", NAMES + "Ware,Gewicht,Tag\n" + GOODS, "Row 2 .* 'Gewicht' in column 2"),
        ("xlsx", NAMES + ",kg,\ntext,number,date\n" + GOODS, "Row 3 .* 'number' in column 2"),
        ("tsv", "item,weight\nname,kg\npear,1\n", "'kg' in column 2"),
        ("csv", "weight\nGewicht\n" + "1\n" * 10, "'Gewicht' in column 1"),
        ("xlsx", "Goods,,Sale\n" + NAMES + GOODS, "'net weight' in column 2, which the header leaves unnamed"),
        ("csv", "Asked,,Given\nwho,what,answer\nAl,Why?,So\n", "'what' in column 2"),
        ("csv", "item,Sales,\n,2023,2024\npear,1,2\n", "'2024' in column 3"),
    ],
)
def test_what_may_be_a_second_header_is_named(read, suffix, text, cause):
    with pytest.raises(InvalidRequest, match=cause):
        read(as_file(text, suffix), f"t.{suffix}")


@pytest.mark.parametrize(
    "text",
    [
        NAMES + "kiwi,N/A,unknown\n" + GOODS,
        NAMES + "kiwi,,\n" + GOODS,
        NAMES + "kiwi,(5),\n" + GOODS,
        NAMES + "kiwi,heavy,2024-01-01\n" + GOODS,
        NAMES + "fig,heavy,soon\n" + GOODS,
        "name,address\nAl,PO Box 3\n" + "Bo,12 Main Street\n" * 10,
        "size,sex\nS,M\nM,F\n",
        "0,1\n0,1\n1,1\n",
        "word\nword\nother\n",
        "size,stock\nS,-\nM,12\nL,7\n",
        "currency,rate\nUSD,-\nEUR,0.92\n",
        "Q1,Q2\n(5%),(3%)\n4%,2%\n",
        'input,output\n"[1, 2]","[2, 1]"\n1,1\n',
        "name,score\nAl,absent\nBo,absent\n" + "Cy,1\n" * 10,
        'name,day,score\nAl,"Jan 3, 2024",absent\n' + 'Bo,"May 5, 2024",1\n' * 10,
    ],
)
def test_an_unusual_first_row_is_still_data(read, text):
    assert len(read(text)) == text.count("\n") - 1 and not read.summary.notes


def test_a_remark_beside_the_first_row_is_no_second_header(read):
    rows = read("question,answer,\nWhy?,Because,check this\nHow?,So,\n")
    assert [row["column_3"] for row in rows] == ["check this", ""]


def test_rows_that_may_not_be_data_are_kept_and_noted(read):
    assert len(read("question,answer\nCapital?,Rome\na,1\nb,2\nTotal,3\n")) == 4
    units, total = read.summary.notes
    assert "Row 2 was kept" in units and "looks like a total" in total


def test_json_values_keep_their_spelling(read):
    assert read('{"a": 1.50, "b": null}\n{"c": [1, true], "a": "x\u2028y"}', "t.jsonl") == [
        {"a": "1.50", "b": "", "c": ""},
        {"a": "x\u2028y", "b": "", "c": "[1, true]"},
    ]


def test_excel_cells_read_as_typed(read):
    cells = {
        "2024-01-31": date(2024, 1, 31),
        "2024-01-31 09:30:00": datetime.fromisoformat("2024-01-31 09:30"),
        "09:30:00": time(9, 30),
        "26:00:00": timedelta(hours=26),
        "0.3": 0.1 + 0.2,
        "0.00001": 1e-5,
        "-1.50": (-1.5, "0.00"),
        "1.234": (1.234, "0.00"),
        "1234.5": (1234.5, '"$"#,##0.00'),
        "7%": (0.07, "0%"),
        "01234-5678": (12345678, "00000\\-0000"),
        "INV-0007": (7, '"INV-"0000'),
        "TRUE": True,
        "a\rb": "a_x000D_b",
    }
    found = read(workbook(data=[["value"], *([cell] for cell in cells.values())]), "t.xlsx")
    assert [row["value"] for row in found] == list(cells)


def test_parquet_of_any_type_becomes_text(read, tmp_path):
    columns = "'007' a, 1.50 b, NULL::INT c, DATE '2024-01-31' d, ['x'] e, {'k': 1} f, 'nan'::DOUBLE g, encode('é') h"
    duckdb.sql(f"SELECT {columns}").write_parquet(str(tmp_path / "typed"))
    [row] = read((tmp_path / "typed").read_bytes(), "t.parquet")
    assert list(row.values()) == ["007", "1.50", "", "2024-01-31", '["x"]', '{"k":1}', "", "é"]


REFUSED = {
    "old.xls": (CLEAN, "must end in one of"),
    "empty.csv": ("", "is empty"),
    "header.csv": ("a,b\n", "no rows"),
    "ansi.csv": (CLEAN.encode("cp1252"), "Line 2 is not UTF-8"),
    "long.csv": ('a,b\n1,"x\ny"\n1,2,3\n', "Line 4 has 3 cells"),
    "open.csv": ('a,b\n1,"x\n2,y\n', "Line 2 has a quoted cell"),
    "title.csv": ("Questions\n\nq\nWhy?\n", "could be a title"),
    "wide.csv": (("a," * 1001 + "\n") * 2, "over 1,000 columns"),
    "names.csv": (",".join(["a" * 1000] * 201) + "\n1", "characters in its columns' names"),
    "keys.jsonl": ("".join(f'{{"{key}": null}}\n' for key in range(1001)), "over 1,000 columns"),
    "array.jsonl": ('[{"a": 1}]', "Line 1 is not a JSON object"),
    "deep.jsonl": ('{"a": ' + "[" * 100_000, "Line 1 is not a JSON object"),
    "renamed.xlsx": (CLEAN, "not an xlsx workbook"),
    "renamed.parquet": (CLEAN, "not in the format"),
    "sheets.xlsx": (workbook(Jan=CELLS, Feb=CELLS), "Several sheets hold data: 'Jan', 'Feb'"),
    "formula.xlsx": (workbook(data=[["a", "b"], [1, "=A2+1"]]), "B2 holds a formula"),
}


@pytest.mark.parametrize("filename", REFUSED)
def test_a_refusal_names_the_cause_and_leaves_nothing(read, tmp_path, filename):
    content, message = REFUSED[filename]
    with pytest.raises(InvalidRequest, match=f"^{filename}: .*{message}") as caught:
        read(content, filename)
    assert str(tmp_path) not in caught.value.message
    assert [path.name for path in tmp_path.iterdir()] == ["upload"]


@pytest.mark.parametrize(("packed", "unpacked"), [(0, 2**25), (2**23, 2**30 + 1)])
def test_a_zip_bomb_is_refused_unread(read, packed, unpacked):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(packed))
        archive.filelist[0].file_size = unpacked
    with pytest.raises(TooLarge, match="when unpacked"):
        read(file.getvalue(), "t.xlsx")


def formatted_at(cells, sheets=1):
    book = openpyxl.Workbook()
    for row in (CELLS[0], [1, "a"]):
        book.active.append(row)
    for sheet in [book.active, *(book.create_sheet() for _ in range(sheets - 1))]:
        for cell in cells:
            sheet[cell].number_format = "0.0"
    book.save(file := io.BytesIO())
    return file.getvalue()


def test_far_formatting_is_ignored_up_to_a_limit(read):
    assert read(formatted_at(["XFD1", "XFD2", "A1048576"]), "t.xlsx") == [{"id": "1", "text": "a"}]
    with pytest.raises(TooLarge, match="empty cells before the ends"):
        read(formatted_at([f"XFD{row}" for row in range(1, 4200)], sheets=2), "t.xlsx")
    with pytest.raises(TooLarge, match="empty rows in its sheets"):
        read(formatted_at(["A1048576"], sheets=5), "t.xlsx")


@pytest.mark.parametrize("limit", ["MAX_MEMORY_BYTES", "MAX_SECONDS", "MAX_FILE_BYTES"])
def test_reading_is_bounded(read, monkeypatch, limit):
    monkeypatch.setattr(upload, limit, 0)
    with pytest.raises(TooLarge):
        read(CLEAN)
