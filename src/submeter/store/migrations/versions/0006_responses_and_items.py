"""Stored responses, and a conversation's messages as items."""

import json
import secrets
from collections.abc import Iterator
from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Column, Double, LargeBinary, String, text

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.create_table(
        "responses",
        Column("id", String, primary_key=True),
        Column("tenant_id", String, nullable=False),
        *(Column(name, String) for name in ("previous_id", "conversation_id")),
        Column("used_at", Double, nullable=False),
        Column("bytes", BigInteger, nullable=False),
        *(Column(name, LargeBinary, nullable=False) for name in ("input", "output", "body")),
    )
    op.create_index("responses_by_use", "responses", ["used_at"])
    op.create_index("responses_by_tenant", "responses", ["tenant_id"])
    op.create_table(
        "response_totals", Column("tenant_id", String, primary_key=True), Column("bytes", BigInteger, nullable=False)
    )
    run = op.get_bind().execute
    for name in run(text("SELECT DISTINCT conversation_id FROM messages")).scalars().all():
        which = {"name": name}
        old = run(text("SELECT body FROM messages WHERE conversation_id = :name ORDER BY id"), which).scalars().all()
        new = [json.dumps(item, ensure_ascii=False).encode() for body in old for item in _items(json.loads(body))]
        run(text("DELETE FROM messages WHERE conversation_id = :name"), which)
        rows = [{**which, "body": body} for body in new]
        run(text("INSERT INTO messages (conversation_id, body) VALUES (:name, :body)"), rows)
        grown = sum(map(len, new)) - sum(map(len, old))
        run(text("UPDATE conversations SET bytes = bytes + :grown WHERE id = :name"), {**which, "grown": grown})


def _items(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """As `core.items.itemize` stood at this revision."""
    reasoning, calls = message.pop("reasoning_content", None), message.pop("tool_calls", None) or ()
    parts = [("rs", {"role": "assistant", "reasoning_content": reasoning})] if reasoning else []
    parts += [("msg", {"content": ""} | message)] if message.get("content") or not (reasoning or calls) else []
    parts += [("fc", {"role": "assistant", "tool_calls": [call]}) for call in calls]
    return ({"id": f"{kind}_{secrets.token_hex(16)}", "message": part} for kind, part in parts)
