"""Cached replies and conversations."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Column, Double, ForeignKey, Integer, LargeBinary, String, Text

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("ledger", Column("cache", String))
    op.create_table(
        "replies",
        Column("id", Integer, primary_key=True),
        Column("key", LargeBinary, nullable=False),
        Column("tenant_id", String, nullable=False),
        *(Column(name, Double, nullable=False) for name in ("asked_at", "expires_at")),
        Column("size", Integer, nullable=False),
        Column("body", LargeBinary, nullable=False),
        Column("scope", LargeBinary),
        Column("signature", String),
        Column("question", Text),
        *(Column(name, LargeBinary) for name in ("vector", "sketch")),
        sqlite_autoincrement=True,
    )
    op.create_index("replies_by_key", "replies", ["key"], unique=True)
    op.create_index("replies_by_expiry", "replies", ["expires_at"])
    op.create_index("replies_by_tenant", "replies", ["tenant_id", "expires_at", "size"])
    op.create_index("replies_by_signature", "replies", ["scope", "signature"])
    op.create_index("replies_by_scope", "replies", ["scope", "id", "expires_at", "sketch"])
    op.create_table(
        "conversations",
        Column("id", String, primary_key=True),
        Column("tenant_id", String, nullable=False),
        *(Column(name, Double, nullable=False) for name in ("created_at", "used_at")),
        Column("metadata", JSON, nullable=False),
        Column("bytes", BigInteger, nullable=False),
    )
    op.create_index("conversations_by_use", "conversations", ["used_at"])
    op.create_index("conversations_by_tenant", "conversations", ["tenant_id", "bytes"])
    op.create_table(
        "messages",
        Column("id", Integer, primary_key=True),
        Column("conversation_id", String, ForeignKey("conversations.id", ondelete="CASCADE"), nullable=False),
        Column("body", LargeBinary, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_index("messages_by_conversation", "messages", ["conversation_id"])
