"""Records, their revisions, daily meters and the usage ledger."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Column, Double, Integer, String, Text

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "records",
        Column("id", String, primary_key=True),
        Column("kind", String, nullable=False),
        Column("body", Text, nullable=False),
    )
    op.create_table(
        "revisions",
        Column("revision", Integer, primary_key=True, autoincrement=False),
        Column("at", Double, nullable=False),
        Column("actor", String, nullable=False),
        Column("changes", JSON, nullable=False),
    )
    op.create_table(
        "meters",
        *(Column(name, String, primary_key=True) for name in ("tenant_id", "day", "process")),
        *(Column(name, BigInteger, nullable=False) for name in ("used", "reserved")),
        Column("lease_ends", Double, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "ledger",
        Column("id", String, primary_key=True),
        Column("at", Double, nullable=False),
        *(Column(name, String, nullable=False) for name in ("day", "tenant_id", "tenant", "key", "endpoint", "model")),
        *(Column(f"{name}_tokens", BigInteger, nullable=False) for name in ("prompt", "completion", "allowance")),
        Column("outcome", String, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_index("ledger_by_day", "ledger", ["day", "tenant_id"])
