"""Fine-tuning jobs and their events."""

from alembic import op
from sqlalchemy import Boolean, Column, ForeignKey, Integer, LargeBinary, String

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_table(
        "tuning_jobs",
        Column("id", String, primary_key=True),
        Column("tenant_id", String, nullable=False),
        Column("unfinished", Boolean, nullable=False),
        Column("body", LargeBinary, nullable=False),
    )
    op.create_index("tuning_jobs_by_tenant", "tuning_jobs", ["tenant_id", "id"])
    op.create_table(
        "tuning_events",
        Column("id", String, primary_key=True),
        Column("job_id", String, ForeignKey("tuning_jobs.id", ondelete="CASCADE"), nullable=False),
        Column("step", Integer, nullable=False),
        Column("checkpoint", Boolean, nullable=False),
        Column("body", LargeBinary, nullable=False),
    )
    op.create_index("tuning_events_by_job", "tuning_events", ["job_id", "id"])
    op.create_table(
        "versions",
        *(Column(name, String, primary_key=True) for name in ("tenant_id", "family")),
        Column("highest", Integer, nullable=False),
    )
