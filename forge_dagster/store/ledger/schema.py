"""The ledger's SQL tables. The classes in `store/records.py` explain most of their columns.

Apart from `mirrors`, a token's revocation and two columns of `entries`, production's rows are only ever added,
unless `rewriting.py` changes them. A change to these tables needs a step in `migrations.py`.
"""

import json
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa


class Instant(sa.TypeDecorator[datetime]):
    """A datetime with a time zone, stored as UTC."""

    impl = sa.DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


class Text(sa.TypeDecorator[str]):
    """Text in which NUL and lone surrogates are escaped.

    PostgreSQL refuses the first and both databases the second, and an error that quotes a bad cell may hold either.
    """

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return value and value.encode(errors="backslashreplace").decode().replace("\0", "\\0")


class Json(sa.TypeDecorator[Any]):
    """JSON stored as text, since PostgreSQL's own types refuse NaN or reorder keys."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str | None:
        return None if value is None else json.dumps(value)

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> Any:
        return None if value is None else json.loads(value)


def _branch(primary_key: bool = True) -> sa.Column[str]:
    """Return the column that names the data branch of a row. It is empty for production."""
    return sa.Column("branch", Text, primary_key=primary_key, nullable=False)


metadata = sa.MetaData()

# One row for each format that the ledger has had. The greatest is its present one.
formats = sa.Table("formats", metadata, sa.Column("version", sa.Integer, primary_key=True))

# The one warehouse to which a shared ledger belongs.
warehouses = sa.Table("warehouses", metadata, sa.Column("url", Text, primary_key=True))

runs = sa.Table(
    "runs",
    metadata,
    _branch(primary_key=False),
    sa.Column("id", Text, primary_key=True),
    sa.Column("started_at", Instant, nullable=False),
    sa.Column("commit", Text),
    sa.Column("dirty", sa.Boolean, nullable=False),
    sa.Column("dagster_run", Text),
    sa.Column("after_entry", sa.Integer, nullable=False),
)

entries = sa.Table(
    "entries",
    metadata,
    _branch(),
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("run", Text, sa.ForeignKey("runs.id"), nullable=False),
    sa.Column("dataset", Text, nullable=False),
    sa.Column("status", Text, nullable=False),
    sa.Column("in_force", sa.Boolean, nullable=False),
    sa.Column("reason", Text, nullable=False),
    sa.Column("started_at", Instant, nullable=False),
    sa.Column("finished_at", Instant, nullable=False),
    sa.Column("mode", Text),
    sa.Column("rows", sa.BigInteger),
    sa.Column("code", Json, nullable=False),
    sa.Column("inputs", Json, nullable=False),
    sa.Column("checks", Json, nullable=False),
    sa.Column("warnings", Json, nullable=False),
    sa.Column("error", Text),
    sa.Column("attempt", Text, nullable=False),
    sa.Column("restores", sa.Integer),
    # When it finished, or when the release or rollback that it is part of took effect.
    sa.Column("known_at", Instant, nullable=False),
    # An upgrade may set these two on an earlier release's entry.
    sa.Column("corrections", sa.Integer, nullable=False, server_default="0"),
    sa.Column("outdated", Text),
    # `reason` and `error` as data. Both are NULL in the entries of format 1.
    sa.Column("reasons", Json),
    sa.Column("problems", Json),
    sa.Index("entries_by_dataset", "branch", "dataset", "in_force", "id"),
)

# Each `body` is a TableState. A row without one says that the table left the project.
states = sa.Table(
    "states",
    metadata,
    _branch(),
    sa.Column("table", Text, primary_key=True),
    sa.Column("entry", sa.Integer, primary_key=True),
    sa.Column("id", Text, index=True),
    sa.Column("body", Json),
    # The entry that published these rows. Compaction makes a new state with the same origin.
    sa.Column("origin", sa.Integer, nullable=False),
)

files = sa.Table(
    "files",
    metadata,
    _branch(primary_key=False),
    sa.Column("entry", sa.Integer, nullable=False),
    sa.Column("table", Text, nullable=False),
    sa.Column("path", Text, nullable=False),
    sa.Column("size", sa.BigInteger, nullable=False),
    sa.Column("crc32", sa.BigInteger, nullable=False),
)

deliveries = sa.Table(
    "deliveries",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    _branch(primary_key=False),
    sa.Column("entry", sa.Integer, nullable=False),
    sa.Column("source", Text, nullable=False),
    sa.Column("number", sa.Integer),
    sa.Column("path", Text, nullable=False),
    sa.Column("sha256", Text, nullable=False),
    sa.Column("size", sa.BigInteger, nullable=False),
    sa.Column("arrived_at", Instant, nullable=False),
    sa.Column("rows", sa.BigInteger),
    sa.Column("columns", Json, nullable=False),
    sa.Column("reading", Json, nullable=False),
    sa.Column("error", Text),
    sa.UniqueConstraint("branch", "source", "number"),
)

fetches = sa.Table(
    "fetches",
    metadata,
    _branch(),
    sa.Column("source", Text, primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("folder", Text, nullable=False),
    sa.Column("fetched_at", Instant, nullable=False),
    sa.Column("is_full", sa.Boolean, nullable=False),
    sa.Column("sha256", Text),
    sa.Column("rows", sa.BigInteger, nullable=False),
    sa.Column("state", Json, nullable=False),
)

decisions = sa.Table(
    "decisions",
    metadata,
    _branch(),
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("dataset", Text, nullable=False, index=True),
    sa.Column("kind", Text, nullable=False),
    sa.Column("about", Json, nullable=False),
    sa.Column("decided_by", Text, nullable=False),
    sa.Column("decided_at", Instant, nullable=False),
    sa.Column("reason", Text, nullable=False),
    sa.Column("undoes", sa.Integer),
    sa.Column("feeds", Text),
)

# The outbox. Only production has messages.
messages = sa.Table(
    "messages",
    metadata,
    sa.Column("id", Text, primary_key=True),
    sa.Column("decision", sa.Integer, nullable=False, unique=True),
    sa.Column("webhook", Json, nullable=False),
    sa.Column("body", Json, nullable=False),
)

attempts = sa.Table(
    "attempts",
    metadata,
    sa.Column("message", Text, sa.ForeignKey("messages.id"), nullable=False, index=True),
    sa.Column("at", Instant, nullable=False),
    sa.Column("error", Text),
)

tokens = sa.Table(
    "tokens",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("name", Text, nullable=False),
    sa.Column("role", Text, nullable=False),
    sa.Column("sha256", Text, nullable=False),
    sa.Column("created_by", Text, nullable=False),
    sa.Column("created_at", Instant, nullable=False),
    sa.Column("expires_at", Instant),
    sa.Column("revoked_at", Instant),
)

erasures = sa.Table(
    "erasures",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("subject", Text, nullable=False),
    sa.Column("erased_by", Text, nullable=False),
    sa.Column("erased_at", Instant, nullable=False),
    sa.Column("reason", Text, nullable=False),
    sa.Column("objects", sa.BigInteger, nullable=False),
    sa.Column("rows", sa.BigInteger, nullable=False),
    sa.Column("stage", Text, nullable=False),
    sa.Column("keys", Json, nullable=False),
    sa.Column("lifted_by", Text),
    sa.Column("lifted_at", Instant),
)

suppressions = sa.Table(
    "suppressions",
    metadata,
    sa.Column("erasure", sa.Integer, sa.ForeignKey("erasures.id"), nullable=False),
    sa.Column("scope", Text, nullable=False),
    sa.Column("digest", Text, nullable=False),
    sa.Column("subject", sa.Integer),
)

# At most one row: the key of the hashes in `suppressions`.
erasure_secrets = sa.Table("erasure_secrets", metadata, sa.Column("secret", Text, primary_key=True))

branches = sa.Table(
    "branches",
    metadata,
    sa.Column("name", Text, primary_key=True),
    sa.Column("entry", sa.Integer, nullable=False),
    sa.Column("decision", sa.Integer, nullable=False),
    sa.Column("begun_at", Instant, nullable=False),
)

releases = sa.Table(
    "releases",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("commit", Text, nullable=False),
    sa.Column("archive", Text, nullable=False),
    sa.Column("made_by", Text, nullable=False),
    sa.Column("made_at", Instant, nullable=False),
    sa.Column("reason", Text, nullable=False),
    sa.Column("run", Text, sa.ForeignKey("runs.id"), nullable=False),
    sa.Column("after_entry", sa.Integer, nullable=False),
    sa.Column("restores", sa.Integer, sa.ForeignKey("releases.id")),
)

# Which state each Iceberg table shows, and in `place`, for which warehouse and catalog it was written.
mirrors = sa.Table(
    "mirrors",
    metadata,
    _branch(),
    sa.Column("table", Text, primary_key=True),
    sa.Column("state", Text, nullable=False),
    sa.Column("place", Text, nullable=False),
)

# The SHA-256 of each version of a landing file on S3, so that no machine has to read it a second time.
digests = sa.Table(
    "digests",
    metadata,
    sa.Column("signature", Text, nullable=False),
    sa.Column("sha256", Text, nullable=False),
)
