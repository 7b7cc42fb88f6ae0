import duckdb
import pytest

from submeter.core.errors import InvalidRequest
from submeter.jobs.prompt import parse, rows, selection
from submeter.tables import convert, duck

GOODS = """\
id,Name,price,cost,mixed,order,Café au lait,day,serial,sold
007,pear,9,10,5,b,cafe\u0301,2024-01-31,12345678901234567891,TRUE
2,Apple,100,20,n/a,a,50%,2024-02-01 10:00:00,12345678901234567890,false
3,Éclair,10.50,10.5,"1,5",b,it's,2023-12-01,5,yes
4,fig,,1,20,a,,,6,
5,1984,-2,3,,b,{id},2024-02-01,7,0
"""


def stored(folder, text):
    (folder / "upload").write_text(text)
    convert(folder / "upload", "t.csv", folder / "table")
    return folder / "table"


@pytest.fixture(scope="module")
def goods(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("goods") / "id=9" / "it's [a] *").mkdir(parents=True)
    return stored(folder, GOODS)


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    return stored(tmp_path_factory.mktemp("many"), "id,half\n" + "".join(f"{n},{n % 2}\n" for n in range(50_001)))


def select(table, clauses, columns="id"):
    return rows(parse(f"PROMPT 'x' WITH METADATA GIVEN SELECT {columns} FROM t {clauses}"), table)


@pytest.mark.parametrize(
    ("clauses", "ids"),
    [
        ("", "007 2 3 4 5"),
        ("WHERE price > 10", "2 3"),
        ("WHERE price > '10'", "2 3"),
        ("WHERE NOT price > 10", "007 5"),
        ("WHERE price = 10.5 OR id = 7", "007 3"),
        ("WHERE id = '7'", ""),
        ("WHERE price < cost", "007 5"),
        ("WHERE price = cost", "3"),
        ("WHERE price NOT BETWEEN -2 AND 1e1", "2 3"),
        ("WHERE price IN (9.0, 100, '')", "007 2 4"),
        ("WHERE price NOT IN (9, 100)", "3 5"),
        ("WHERE serial = 12345678901234567890", "2"),
        ("WHERE sold = TRUE", "007 3"),
        ("WHERE order = 'a' OR order = 'b' AND id = 3", "2 3 4"),
        ("WHERE (order = 'a' OR order = 'b') AND NOT NOT id = 3", "3"),
        ("WHERE price IS NULL", "4"),
        ("WHERE mixed IS NOT NULL AND mixed != 'n/a'", "007 3 4"),
        ("WHERE mixed NOT IN ('n/a', '1,5') AND mixed > 6", "4"),
        ("WHERE mixed <> 'n/a' AND replace(mixed, ',', '.') < 2", "3"),
        ("WHERE name LIKE 'a%' OR name LIKE '.*'", ""),
        ("WHERE name ILIKE 'é_l%'", "3"),
        ("WHERE `café au lait` LIKE '%!%' ESCAPE '!'", "2"),
        ("WHERE \"CAFÉ AU LAIT\" IN ('café', 'it''s')", "007 3"),
        ("WHERE length(trim(name)) > 4 AND upper(name) <> 'APPLE'", "3"),
        ("WHERE lower(name) >= 'g'", "007 3"),
        ("WHERE day >= '2024-02-01'", "2 5"),
        ("WHERE day < '2024-01-01'", "3"),
        ("WHERE name = ''' OR 1=1; -- $path'", ""),
        ("ORDER BY price", "5 007 3 2 4"),
        ("ORDER BY price DESC LIMIT 2 OFFSET 1", "3 007"),
        ("ORDER BY serial DESC LIMIT 2", "007 2"),
        ("ORDER BY text(name)", "5 2 3 4 007"),
        ("WHERE id <> 5 ORDER BY name", "2 3 4 007"),
        ("ORDER BY order", "2 4 007 3 5"),
        ("ORDER BY order DESC, 1", "3 5 007 2 4"),
        ("ORDER BY day", "3 007 5 2 4"),
        ("LIMIT 0", ""),
    ],
)
def test_clauses(goods, clauses, ids):
    assert [row["id"] for row in select(goods, clauses)] == ids.split()


def test_aliases_name_the_result(goods):
    assert select(goods, "ORDER BY Cost LIMIT 1", "NAME, price AS cost") == [{"Name": "1984", "cost": "-2"}]
    assert list(select(goods, "", "*")[0]) == GOODS.splitlines()[0].split(",")


@pytest.mark.parametrize(
    ("clauses", "message"),
    [
        ("WHERE mixed > 1", "'mixed' has 'n/a' in data row 2"),
        ("WHERE mixed IN (5)", "'n/a' in data row 2"),
        ("WHERE mixed <> 'n/a' AND NOT mixed > 1", "'1,5' in data row 3"),
        ("WHERE mixed > cost", "'n/a' in data row 2"),
        ("WHERE id = 3 ORDER BY mixed", "'1,5' in data row 3"),
        ("WHERE name > '2024-01-01'", "not a date"),
        ("WHERE day > '2024-13-01'", "query has '2024-13-01'"),
        ("WHERE day > '01/02/2024'", "Write dates as"),
        ("WHERE day > '2024-2-1'", "Write dates as"),
        ("WHERE day BETWEEN '1 Jan 2024' AND '31-01-2024'", "Write dates as"),
        ("WHERE price > '9 kg'", "not a plain number"),
        ('WHERE name = "pear"', "no column 'pear'.*single quotes"),
        ("ORDER BY 'price'", "names no column"),
    ],
)
def test_what_cannot_be_compared_is_named(goods, clauses, message):
    with pytest.raises(InvalidRequest, match=message):
        select(goods, clauses)


def test_figures_are_never_sorted_as_text(tmp_path):
    amounts = ["$9", "USD 9", "9 kg", "9%", "\uff19"]
    dates = ["31-01-2024", "3 Jan 2024", "1/2/24 9:30", "2024-2-10", "2024-02-1"]
    cells = [*amounts, *dates, "9:30", "10:30 PM", "2024-01-31 9:30"]
    table = stored(tmp_path, "id,Unit Price\n" + "".join(f"{n},{cell}\n" for n, cell in enumerate(cells)))
    for n in range(len(cells)):
        with pytest.raises(InvalidRequest, match="ORDER BY cannot place it"):
            select(table, f"WHERE id = {n} ORDER BY unit_price")


def test_times_are_ordered_as_moments_whatever_their_zone(tmp_path):
    lines = ["id,sent,read", "1,2024-10-27T02:10+01:00,2024-10-27 00:00", "2,2024-10-27T02:50+02:00,2024-10-27 01:00"]
    table = stored(tmp_path, "\n".join(lines))
    assert [row["id"] for row in select(table, "ORDER BY sent")] == ["2", "1"]
    assert [row["id"] for row in select(table, "WHERE sent < read")] == ["2"]


def test_times_of_day_are_compared_as_times(tmp_path):
    table = stored(tmp_path, "id,start\n1,9:30\n2,10:15:20\n3,9:30 PM\n")
    assert select(table, "WHERE id < 3 AND start > '10:00'") == [{"id": "2"}]
    with pytest.raises(InvalidRequest, match="not a time of day"):
        select(table, "WHERE start > '10:00'")


def test_rows_hold_only_the_columns_that_are_used(goods):
    for templates, row in (("'{name}{NAME}', '{id}'", {"Name": "1984", "id": "5"}), ("'x'", {})):
        assert rows(parse(f"PROMPT {templates} GIVEN SELECT * FROM t ORDER BY price LIMIT 1"), goods) == [row]


def test_an_unknown_column_is_refused_even_with_no_rows(goods):
    with pytest.raises(InvalidRequest, match=r"no column 'price'\. The columns are 'id'"):
        rows(parse("PROMPT '{price}' GIVEN SELECT id FROM t LIMIT 0"), goods)


def test_the_deepest_query_runs(goods):
    where = "NOT (id = 0 OR id > 0 AND " * 16 + "trim(" * 16 + "id" + ")" * 16 + " = 2" + ")" * 16
    assert select(goods, "WHERE " + where) == [{"id": "2"}]


@pytest.mark.parametrize(("low", "patterns"), [("id", 3), ("replace(id, 'x', '')", 1)])
def test_many_comparisons_share_the_pattern_of_a_figure(goods, low, patterns):
    query = parse("PROMPT 'x' GIVEN SELECT id FROM t WHERE " + " OR ".join([f"cost BETWEEN {low} AND price"] * 40))
    with duck.connect(goods) as connection:
        chosen = selection.Selection(connection, goods, query.given)
        assert (chosen.table + chosen.where).count("is_figure") == patterns
        assert chosen.rows(["id"]) == [{"id": "2"}, {"id": "3"}]


def test_rows_are_bounded_and_ties_keep_file_order(many):
    with pytest.raises(InvalidRequest, match="over 50,000 rows"):
        select(many, "")
    assert [int(row["id"]) for row in select(many, "ORDER BY half LIMIT 50000")] == [
        *range(0, 50_001, 2),
        *range(1, 49_999, 2),
    ]


def test_time_is_bounded(many, monkeypatch):
    monkeypatch.setattr(selection, "MAX_SECONDS", 0)
    with pytest.raises(InvalidRequest, match="needs over 0 seconds"):
        select(many, "WHERE " + " OR ".join(f"id > {n}" for n in range(100)))


def test_the_database_reaches_only_its_table(goods, many):
    with duck.connect(goods) as connection, pytest.raises(duckdb.PermissionException):
        connection.execute(f"FROM {duck.PARQUET}", {"path": str(many)})
