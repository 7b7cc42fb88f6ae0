"""What gateways share, the history of demand, and daily sums of the ledger."""

import secrets

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, LargeBinary, String

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    for table in ("replies", "messages") if op.get_bind().dialect.name == "postgresql" else ():
        op.execute(f"ALTER TABLE {table} ALTER id TYPE bigint; ALTER SEQUENCE {table}_id_seq AS bigint")
    installation = op.create_table("installation", Column("id", String, primary_key=True), Column("mark", String))
    op.bulk_insert(installation, [{"id": secrets.token_hex(8)}])
    op.create_table(
        "touched",
        Column("revision", Integer, primary_key=True, autoincrement=False),
        Column("record_id", String, primary_key=True),
    )
    op.create_table(
        "gateways",
        Column("id", String, primary_key=True),
        Column("seat", String, nullable=False),
        Column("leads", Boolean, nullable=False),
        Column("beat", BigInteger, nullable=False),
        Column("report", LargeBinary, nullable=False),
    )
    op.create_table("claims", Column("name", String, primary_key=True), Column("gateway", String, nullable=False))
    op.create_table(
        "notices",
        *(Column(name, String, primary_key=True) for name in ("topic", "subject")),
        Column("number", BigInteger, nullable=False),
        Column("at", Double, nullable=False),
        Column("body", LargeBinary, nullable=False),
    )
    op.create_index("notices_by_number", "notices", ["number"])
    op.create_table(
        "demands",
        Column("cluster_id", String, primary_key=True),
        Column("minute", BigInteger, primary_key=True),
        *(Column(name, Double, nullable=False) for name in ("tokens_per_s", "replicas")),
        Column("provisioned", Double),
        sqlite_with_rowid=False,
    )
    _keep_sums(
        "daily_tokens",
        "ledger",
        ("tenant_id", "day", "tenant", "endpoint", "model", "cache", "batch", "input_price", "output_price"),
        ("requests", "prompt_tokens", "completion_tokens", "allowance_tokens"),
    )
    _keep_sums(
        "daily_time",
        "holdings",
        ("tenant_id", "day", "tenant", "cluster_id", "cluster", "closing", "product", "price_per_hour", "units"),
        ("ms",),
    )


def _keep_sums(table: str, source: str, keys: tuple[str, ...], sums: tuple[str, ...]) -> None:
    kinds = {"batch": Boolean, "closing": Boolean, "units": BigInteger}
    op.create_table(
        table,
        *(Column(name, kinds.get(name, String), primary_key=True) for name in keys),
        *(Column(name, BigInteger, nullable=False) for name in sums),
        sqlite_with_rowid=False,
    )
    row = "new" if op.get_bind().dialect.name == "sqlite" else "added"
    groups = [f"{row}.{name}" if name in kinds else f"coalesce({row}.{name}, '')" for name in keys]
    amounts = ["1" if name == "requests" else f"{row}.{name}" for name in sums]
    totals = f"INSERT INTO {table} SELECT {', '.join(groups + [f'sum({each})' for each in amounts])}"
    grouped = f"GROUP BY {', '.join(groups)}"
    increments = ", ".join(f"{name} = {table}.{name} + excluded.{name}" for name in sums)
    adding = f"ON CONFLICT ({', '.join(keys)}) DO UPDATE SET {increments}"
    op.execute(f"{totals} FROM {source} AS {row} {grouped}")
    trigger = f"CREATE TRIGGER keep_{table} AFTER INSERT ON {source}"
    if row == "new":
        op.execute(f"{trigger} BEGIN INSERT INTO {table} VALUES ({', '.join(groups + amounts)}) {adding}; END")
    else:
        body = f"BEGIN {totals} FROM added {grouped} {adding}; RETURN NULL; END"
        op.execute(f"CREATE FUNCTION keep_{table}() RETURNS trigger LANGUAGE plpgsql AS $$ {body} $$")
        op.execute(f"{trigger} REFERENCING NEW TABLE AS added FOR EACH STATEMENT EXECUTE FUNCTION keep_{table}()")
