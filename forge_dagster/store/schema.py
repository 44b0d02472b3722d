"""The ledger's tables. Apart from `mirrors`, production's rows are only ever added."""

from datetime import UTC, datetime

import sqlalchemy as sa


class Instant(sa.TypeDecorator[datetime]):
    """An aware time, stored as UTC."""

    impl = sa.DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


def _branch(primary_key: bool = True) -> sa.Column[str]:
    """Empty for production. A branch numbers its entries and decisions on from those that it shares."""
    return sa.Column("branch", sa.Text, primary_key=primary_key, nullable=False)


metadata = sa.MetaData()

formats = sa.Table("formats", metadata, sa.Column("version", sa.Integer, primary_key=True))

runs = sa.Table(
    "runs",
    metadata,
    _branch(primary_key=False),
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("started_at", Instant, nullable=False),
    sa.Column("commit", sa.Text),
    sa.Column("dirty", sa.Boolean, nullable=False),
    sa.Column("dagster_run", sa.Text),
    sa.Column("after_entry", sa.Integer, nullable=False),
)

entries = sa.Table(
    "entries",
    metadata,
    _branch(),
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("run", sa.Text, sa.ForeignKey("runs.id"), nullable=False),
    sa.Column("dataset", sa.Text, nullable=False),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("in_force", sa.Boolean, nullable=False),
    sa.Column("reason", sa.Text, nullable=False),
    sa.Column("started_at", Instant, nullable=False),
    sa.Column("finished_at", Instant, nullable=False),
    sa.Column("mode", sa.Text),
    sa.Column("rows", sa.BigInteger),
    sa.Column("code", sa.JSON, nullable=False),
    sa.Column("inputs", sa.JSON, nullable=False),
    sa.Column("checks", sa.JSON, nullable=False),
    sa.Column("warnings", sa.JSON, nullable=False),
    sa.Column("error", sa.Text),
    sa.Column("attempt", sa.Text, nullable=False),
    sa.Column("restores", sa.Integer),
    # When it finished, or when the release or rollback that it is part of took effect.
    sa.Column("known_at", Instant, nullable=False),
    sa.Index("entries_by_dataset", "branch", "dataset", "in_force", "id"),
)

# A state without a body says that the table left the project.
states = sa.Table(
    "states",
    metadata,
    _branch(),
    sa.Column("table", sa.Text, primary_key=True),
    sa.Column("entry", sa.Integer, primary_key=True),
    sa.Column("id", sa.Text, index=True),
    sa.Column("body", sa.JSON(none_as_null=True)),
    # The entry that published these rows. Compacting them makes a state, and leaves this as it is.
    sa.Column("origin", sa.Integer, nullable=False),
)

files = sa.Table(
    "files",
    metadata,
    _branch(primary_key=False),
    sa.Column("entry", sa.Integer, nullable=False),
    sa.Column("table", sa.Text, nullable=False),
    sa.Column("path", sa.Text, nullable=False),
    sa.Column("size", sa.BigInteger, nullable=False),
    sa.Column("crc32", sa.BigInteger, nullable=False),
)

deliveries = sa.Table(
    "deliveries",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    _branch(primary_key=False),
    sa.Column("entry", sa.Integer, nullable=False),
    sa.Column("source", sa.Text, nullable=False),
    sa.Column("number", sa.Integer),
    sa.Column("path", sa.Text, nullable=False),
    sa.Column("sha256", sa.Text, nullable=False),
    sa.Column("size", sa.BigInteger, nullable=False),
    sa.Column("arrived_at", Instant, nullable=False),
    sa.Column("rows", sa.BigInteger),
    sa.Column("columns", sa.JSON, nullable=False),
    sa.Column("reading", sa.JSON, nullable=False),
    sa.Column("error", sa.Text),
    sa.UniqueConstraint("branch", "source", "number"),
)

decisions = sa.Table(
    "decisions",
    metadata,
    _branch(),
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("dataset", sa.Text, nullable=False, index=True),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("about", sa.JSON, nullable=False),
    sa.Column("decided_by", sa.Text, nullable=False),
    sa.Column("decided_at", Instant, nullable=False),
    sa.Column("reason", sa.Text, nullable=False),
    sa.Column("undoes", sa.Integer),
)

# Only production has messages.
messages = sa.Table(
    "messages",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("decision", sa.Integer, nullable=False, unique=True),
    sa.Column("webhook", sa.JSON, nullable=False),
    sa.Column("body", sa.JSON, nullable=False),
)

attempts = sa.Table(
    "attempts",
    metadata,
    sa.Column("message", sa.Text, sa.ForeignKey("messages.id"), nullable=False, index=True),
    sa.Column("at", Instant, nullable=False),
    sa.Column("error", sa.Text),
)

branches = sa.Table(
    "branches",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("entry", sa.Integer, nullable=False),
    sa.Column("decision", sa.Integer, nullable=False),
    sa.Column("begun_at", Instant, nullable=False),
)

releases = sa.Table(
    "releases",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("commit", sa.Text, nullable=False),
    sa.Column("archive", sa.Text, nullable=False),
    sa.Column("made_by", sa.Text, nullable=False),
    sa.Column("made_at", Instant, nullable=False),
    sa.Column("reason", sa.Text, nullable=False),
    sa.Column("run", sa.Text, sa.ForeignKey("runs.id"), nullable=False),
    sa.Column("after_entry", sa.Integer, nullable=False),
    sa.Column("restores", sa.Integer, sa.ForeignKey("releases.id")),
)

# Which state each Iceberg table shows, and in which warehouse it was written.
mirrors = sa.Table(
    "mirrors",
    metadata,
    _branch(),
    sa.Column("table", sa.Text, primary_key=True),
    sa.Column("state", sa.Text, nullable=False),
    sa.Column("warehouse", sa.Text, nullable=False),
)
