"""The tables as they are today. A change here needs a migration."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    Text,
    false,
)

metadata = MetaData()
_SERIAL = BigInteger().with_variant(Integer, "sqlite")

records = Table(
    "records",
    metadata,
    Column("id", String, primary_key=True),
    Column("kind", String, nullable=False),
    Column("body", Text, nullable=False),
)

# A writer names the revision that follows the one it read, so of two rivals the primary key stops one.
revisions = Table(
    "revisions",
    metadata,
    Column("revision", Integer, primary_key=True, autoincrement=False),
    Column("at", Double, nullable=False),
    Column("actor", String, nullable=False),
    Column("changes", JSON, nullable=False),
)

# A tenant's day is the sum of its rows. Each server process writes its own, and `reserved` lapses with its lease.
meters = Table(
    "meters",
    metadata,
    Column("tenant_id", String, primary_key=True),
    Column("day", String, primary_key=True),
    Column("process", String, primary_key=True),
    Column("used", BigInteger, nullable=False),
    Column("reserved", BigInteger, nullable=False),
    Column("lease_ends", Double, nullable=False),
    sqlite_with_rowid=False,
)

ledger = Table(
    "ledger",
    metadata,
    Column("id", String, primary_key=True),
    Column("at", Double, nullable=False),
    Column("day", String, nullable=False),
    Column("tenant_id", String, nullable=False),
    Column("tenant", String, nullable=False),
    Column("key", String, nullable=False),
    Column("endpoint", String, nullable=False),
    Column("model", String, nullable=False),
    Column("prompt_tokens", BigInteger, nullable=False),
    Column("completion_tokens", BigInteger, nullable=False),
    Column("allowance_tokens", BigInteger, nullable=False),
    Column("outcome", String, nullable=False),
    Column("cache", String),
    Column("batch", Boolean, nullable=False, server_default=false()),
    Column("input_price", String),
    Column("output_price", String),
    Index("ledger_by_day", "day", "tenant_id"),
    sqlite_with_rowid=False,
)

# The other half of the ledger: cluster time. Like it, rows are only ever added. Prices are exact, as text.
holdings = Table(
    "holdings",
    metadata,
    Column("cluster_id", String, primary_key=True),
    Column("closing", Boolean, primary_key=True),
    Column("began_ms", BigInteger, primary_key=True),
    Column("ms", BigInteger, nullable=False),
    *(Column(name, String, nullable=False) for name in ("day", "tenant_id", "tenant", "cluster", "product")),
    *(Column(name, BigInteger, nullable=False) for name in ("replicas", "units")),
    *(Column(name, String, nullable=False) for name in ("price_per_hour", "minimum_hours")),
    Index("holdings_by_day", "day", "tenant_id"),
    sqlite_with_rowid=False,
)

# The last five columns are set if the entry can be found by meaning.
replies = Table(
    "replies",
    metadata,
    Column("id", _SERIAL, primary_key=True),
    Column("key", LargeBinary, nullable=False),
    Column("tenant_id", String, nullable=False),
    Column("asked_at", Double, nullable=False),
    Column("expires_at", Double, nullable=False),
    Column("size", Integer, nullable=False),
    Column("body", LargeBinary, nullable=False),
    Column("scope", LargeBinary),
    Column("signature", String),
    Column("question", Text),
    Column("vector", LargeBinary),
    Column("sketch", LargeBinary),
    Index("replies_by_key", "key", unique=True),
    Index("replies_by_expiry", "expires_at"),
    Index("replies_by_tenant", "tenant_id", "expires_at", "size"),
    Index("replies_by_signature", "scope", "signature"),
    Index("replies_by_scope", "scope", "id", "expires_at", "sketch"),
    sqlite_autoincrement=True,
)

conversations = Table(
    "conversations",
    metadata,
    Column("id", String, primary_key=True),
    Column("tenant_id", String, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("used_at", Double, nullable=False),
    Column("metadata", JSON, nullable=False),
    Column("bytes", BigInteger, nullable=False),
    Index("conversations_by_use", "used_at"),
    Index("conversations_by_tenant", "tenant_id", "bytes"),
)

# Each body is an item.
messages = Table(
    "messages",
    metadata,
    Column("id", _SERIAL, primary_key=True),
    Column("conversation_id", String, ForeignKey("conversations.id", ondelete="CASCADE"), nullable=False),
    Column("body", LargeBinary, nullable=False),
    Index("messages_by_conversation", "conversation_id"),
    sqlite_autoincrement=True,
)

responses = Table(
    "responses",
    metadata,
    Column("id", String, primary_key=True),
    Column("tenant_id", String, nullable=False),
    *(Column(name, String) for name in ("previous_id", "conversation_id")),
    Column("used_at", Double, nullable=False),
    Column("bytes", BigInteger, nullable=False),
    *(Column(name, LargeBinary, nullable=False) for name in ("input", "output", "body")),
    Index("responses_by_use", "used_at"),
    Index("responses_by_tenant", "tenant_id"),
)

# The sum of each tenant's `responses.bytes`. Every new response asks for it, and there may be millions to add up.
response_totals = Table(
    "response_totals",
    metadata,
    Column("tenant_id", String, primary_key=True),
    Column("bytes", BigInteger, nullable=False),
)

# The ids of files and batches rise with time, which is the order of their lists.
files = Table(
    "files",
    metadata,
    Column("id", String, primary_key=True),
    Column("tenant_id", String, nullable=False),
    Column("filename", String, nullable=False),
    Column("purpose", String, nullable=False),
    Column("bytes", BigInteger, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("expires_at", BigInteger),
    Column("dataset", JSON(none_as_null=True)),
    Index("files_by_tenant", "tenant_id", "id"),
)

# `held_bytes` is what its lines take up. It is 0 once they are cleared away, and nothing is left to do.
batches = Table(
    "batches",
    metadata,
    Column("id", String, primary_key=True),
    Column("tenant_id", String, nullable=False),
    Column("held_bytes", BigInteger, nullable=False),
    Column("body", LargeBinary, nullable=False),
    Index("batches_by_tenant", "tenant_id", "id"),
    Index("batches_unfinished", "held_bytes"),
)

lines = Table(
    "lines",
    metadata,
    Column("batch_id", String, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("label", Text, nullable=False),
    Column("body", LargeBinary, nullable=False),
)

answers = Table(
    "answers",
    metadata,
    Column("batch_id", String, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("ok", Boolean, nullable=False),
    Column("prompt_tokens", BigInteger, nullable=False),
    Column("completion_tokens", BigInteger, nullable=False),
    Column("body", LargeBinary, nullable=False),
    Index("answers_counted", "batch_id", "ok", "prompt_tokens", "completion_tokens"),
)

tuning_jobs = Table(
    "tuning_jobs",
    metadata,
    Column("id", String, primary_key=True),
    Column("tenant_id", String, nullable=False),
    Column("unfinished", Boolean, nullable=False),
    Column("body", LargeBinary, nullable=False),
    Index("tuning_jobs_by_tenant", "tenant_id", "id"),
)

tuning_events = Table(
    "tuning_events",
    metadata,
    Column("id", String, primary_key=True),
    Column("job_id", String, ForeignKey("tuning_jobs.id", ondelete="CASCADE"), nullable=False),
    Column("step", Integer, nullable=False),
    Column("checkpoint", Boolean, nullable=False),
    Column("body", LargeBinary, nullable=False),
    Index("tuning_events_by_job", "job_id", "id"),
)

# The highest version that each family of custom models has had, so that no name is used twice.
versions = Table(
    "versions",
    metadata,
    Column("tenant_id", String, primary_key=True),
    Column("family", String, primary_key=True),
    Column("highest", Integer, nullable=False),
)

# A browser's sign-in. It rests on a key, on an OIDC provider's groups, or with neither on the operator's key.
sessions = Table(
    "sessions",
    metadata,
    Column("digest", String, primary_key=True),
    Column("expires_at", Double, nullable=False),
    Column("tenant_id", String, nullable=False),
    Column("name", String, nullable=False),
    Column("key_id", String),
    Column("groups", JSON, nullable=False),
    Index("sessions_by_holder", "tenant_id", "name", "expires_at"),
)

# Rows are only ever added, and outlive their tenant.
audit = Table(
    "audit",
    metadata,
    Column("id", _SERIAL, primary_key=True),
    Column("at", Double, nullable=False),
    *(Column(name, String, nullable=False) for name in ("actor", "action", "kind", "name", "tenant_id")),
    Column("tenant", String),
    Column("fields", JSON, nullable=False),
    Index("audit_by_tenant", "tenant_id", "id"),
)

installation = Table("installation", metadata, Column("id", String, primary_key=True), Column("mark", String))

# Which records each revision changed, so that a gateway catches up without reading them all.
touched = Table(
    "touched",
    metadata,
    Column("revision", Integer, primary_key=True, autoincrement=False),
    Column("record_id", String, primary_key=True),
)

# A gateway is alive for as long as it has a row. Another removes it when `beat` has stopped rising.
gateways = Table(
    "gateways",
    metadata,
    Column("id", String, primary_key=True),
    Column("seat", String, nullable=False),
    Column("leads", Boolean, nullable=False),
    Column("beat", BigInteger, nullable=False),
    Column("report", LargeBinary, nullable=False),
)

# Which gateway has a batch or a conversation in hand. A claim lapses with its gateway.
claims = Table("claims", metadata, Column("name", String, primary_key=True), Column("gateway", String, nullable=False))

# The latest word on each subject. Gateways hear those whose number is above the last that they heard.
notices = Table(
    "notices",
    metadata,
    *(Column(name, String, primary_key=True) for name in ("topic", "subject")),
    Column("number", BigInteger, nullable=False),
    Column("at", Double, nullable=False),
    Column("body", LargeBinary, nullable=False),
    Index("notices_by_number", "number"),
)

demands = Table(
    "demands",
    metadata,
    Column("cluster_id", String, primary_key=True),
    Column("minute", BigInteger, primary_key=True),
    *(Column(name, Double, nullable=False) for name in ("tokens_per_s", "replicas")),
    Column("provisioned", Double),
    sqlite_with_rowid=False,
)

# Triggers add each new row of `ledger` and `holdings` to these, so that a report reads days and not requests.
# An empty text stands for none.
daily_tokens = Table(
    "daily_tokens",
    metadata,
    *(Column(name, String, primary_key=True) for name in ("tenant_id", "day", "tenant", "endpoint", "model", "cache")),
    Column("batch", Boolean, primary_key=True),
    *(Column(name, String, primary_key=True) for name in ("input_price", "output_price")),
    Column("requests", BigInteger, nullable=False),
    *(Column(f"{name}_tokens", BigInteger, nullable=False) for name in ("prompt", "completion", "allowance")),
    sqlite_with_rowid=False,
)

daily_time = Table(
    "daily_time",
    metadata,
    *(Column(name, String, primary_key=True) for name in ("tenant_id", "day", "tenant", "cluster_id", "cluster")),
    Column("closing", Boolean, primary_key=True),
    *(Column(name, String, primary_key=True) for name in ("product", "price_per_hour")),
    Column("units", BigInteger, primary_key=True),
    Column("ms", BigInteger, nullable=False),
    sqlite_with_rowid=False,
)
