"""Files, and batches with their lines and answers."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Boolean, Column, Integer, LargeBinary, String, Text, false

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("ledger", Column("batch", Boolean, nullable=False, server_default=false()))
    op.create_table(
        "files",
        Column("id", String, primary_key=True),
        *(Column(name, String, nullable=False) for name in ("tenant_id", "filename", "purpose")),
        *(Column(name, BigInteger, nullable=False) for name in ("bytes", "created_at")),
        Column("expires_at", BigInteger),
        Column("dataset", JSON),
    )
    op.create_index("files_by_tenant", "files", ["tenant_id", "id"])
    op.create_table(
        "batches",
        Column("id", String, primary_key=True),
        Column("tenant_id", String, nullable=False),
        Column("held_bytes", BigInteger, nullable=False),
        Column("body", LargeBinary, nullable=False),
    )
    op.create_index("batches_by_tenant", "batches", ["tenant_id", "id"])
    op.create_index("batches_unfinished", "batches", ["held_bytes"])
    op.create_table(
        "lines",
        Column("batch_id", String, primary_key=True),
        Column("number", Integer, primary_key=True),
        Column("label", Text, nullable=False),
        Column("body", LargeBinary, nullable=False),
    )
    op.create_table(
        "answers",
        Column("batch_id", String, primary_key=True),
        Column("number", Integer, primary_key=True),
        Column("ok", Boolean, nullable=False),
        *(Column(f"{name}_tokens", BigInteger, nullable=False) for name in ("prompt", "completion")),
        Column("body", LargeBinary, nullable=False),
    )
    op.create_index("answers_counted", "answers", ["batch_id", "ok", "prompt_tokens", "completion_tokens"])
