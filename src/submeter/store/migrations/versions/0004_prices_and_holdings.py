"""Token prices, and cluster time."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, String

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    for name in ("input_price", "output_price"):
        op.add_column("ledger", Column(name, String))
    op.create_table(
        "holdings",
        Column("cluster_id", String, primary_key=True),
        Column("closing", Boolean, primary_key=True),
        Column("began_ms", BigInteger, primary_key=True),
        Column("ms", BigInteger, nullable=False),
        *(Column(name, String, nullable=False) for name in ("day", "tenant_id", "tenant", "cluster", "product")),
        *(Column(name, BigInteger, nullable=False) for name in ("replicas", "units")),
        *(Column(name, String, nullable=False) for name in ("price_per_hour", "minimum_hours")),
        sqlite_with_rowid=False,
    )
    op.create_index("holdings_by_day", "holdings", ["day", "tenant_id"])
