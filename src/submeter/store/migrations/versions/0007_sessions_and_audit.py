"""Sessions, and the audit log, which starts with what the revisions say."""

import json

from alembic import op
from sqlalchemy import JSON, BigInteger, Column, Double, Integer, String, text

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.create_table(
        "sessions",
        Column("digest", String, primary_key=True),
        Column("expires_at", Double, nullable=False),
        Column("tenant_id", String, nullable=False),
        Column("name", String, nullable=False),
        Column("key_id", String),
        Column("groups", JSON, nullable=False),
    )
    op.create_index("sessions_by_holder", "sessions", ["tenant_id", "name", "expires_at"])
    audit = op.create_table(
        "audit",
        Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
        Column("at", Double, nullable=False),
        *(Column(name, String, nullable=False) for name in ("actor", "action", "kind", "name", "tenant_id")),
        Column("tenant", String),
        Column("fields", JSON, nullable=False),
    )
    op.create_index("audit_by_tenant", "audit", ["tenant_id", "id"])

    # Revisions know tenants by name. Going back in time, a name means today's tenant until that one's creation.
    run, rows = op.get_bind().execute, []
    tenants = map(json.loads, run(text("SELECT body FROM records WHERE kind = 'tenant'")).scalars())
    ids = {None: "operator"} | {tenant["name"]: tenant["id"] for tenant in tenants}
    history = text("SELECT at, actor, changes FROM revisions ORDER BY revision DESC").columns(changes=JSON)
    for at, actor, changes in run(history).all():
        for change in reversed(changes):
            tenant = change["name" if change["kind"] == "tenant" else "tenant"]
            if change["fields"] or change["action"] != "update" or change["kind"] == "limit-request":
                rows.append(change | {"at": at, "actor": actor, "tenant": tenant, "tenant_id": ids.get(tenant, "")})
            if (change["action"], change["kind"]) == ("create", "tenant"):
                ids.pop(tenant, None)
    op.bulk_insert(audit, rows[::-1])
