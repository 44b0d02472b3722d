"""A ledger in PostgreSQL, with advisory locks.

Nothing here outlasts a transaction: no startup option, session setting, prepared statement or session lock. So it
works the same through a pooler such as PgBouncer, in session mode and in transaction mode.

A lock is an advisory lock in a transaction that stays open on a connection of its own. A builder that has lost that
connection must not commit any more, and a second advisory lock, the fence, sees to that. Just before it commits, each
transaction of the builder takes the fence and then makes sure that the lock's connection still answers. Whoever gets
the lock next waits for the fence once. So every commit either fails, or ends before the next holder begins.
"""

import atexit
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import sqlalchemy as sa

from forge_dagster.core.digest import digest
from forge_dagster.core.errors import ErrorCode, InvalidError, Location, OutageError, require_extra
from forge_dagster.store.ledger import schema
from forge_dagster.store.ledger.database import Database

SCHEMA = "forge"
_INSUFFICIENT_PRIVILEGE = "42501"
#: On a direct connection, each side notices within two minutes that the other's machine is gone, and the server then
#: frees its locks. Behind a pooler the server only probes the pooler, which needs its own settings to probe a builder.
_KEEPALIVES = {"keepalives_idle": "60", "keepalives_interval": "10", "keepalives_count": "6"}
_SETTINGS = {"search_path": SCHEMA, **{f"tcp_{name}": value for name, value in _KEEPALIVES.items()}}
#: A lock's transaction is idle for as long as a step takes. Not every version of PostgreSQL has both settings.
_DISABLE_TIMEOUTS_SQL = """
    SELECT set_config(name, '0', true) FROM pg_settings
    WHERE name IN ('idle_in_transaction_session_timeout', 'transaction_timeout')"""
_IS_LOCKED_SQL = """
    SELECT count(*) > 0 FROM pg_locks JOIN pg_database d ON d.oid = database
    WHERE locktype = 'advisory' AND datname = current_database() AND (classid::bigint << 32 | objid::bigint) = :key"""

#: Steps that run side by side read the ledger from several threads, but a connection serves only one at a time.
_LOCK_CONNECTIONS_IN_USE = threading.Lock()


@cache
def get_sqlalchemy_engine(url: str) -> sa.Engine:
    """Return this process's connection pool for a database. The driver finds the password, so no URL holds it."""
    parsed = sa.make_url(url)
    query = {"connect_timeout": "10", "application_name": "forge", **_KEEPALIVES, **parsed.query}
    with require_extra("postgres", "PostgreSQL"):
        engine = sa.create_engine(
            parsed.set(drivername="postgresql+psycopg", query=query),
            connect_args={"prepare_threshold": None},
            # At a stricter level, a lock's open transaction would keep VACUUM from removing old rows.
            isolation_level="READ COMMITTED",
            pool_pre_ping=True,
            pool_size=2,
            max_overflow=-1,
        )
    sa.event.listen(engine, "begin", _apply_settings)
    atexit.register(engine.dispose)
    return engine


def _apply_settings(connection: sa.Connection) -> None:
    connection.exec_driver_sql("; ".join(f"SET LOCAL {name} = {value}" for name, value in _SETTINGS.items()))


def _lock_key(name: str) -> int:
    """Return the number of the advisory lock with this name."""
    return int(digest("forge", name)[:15], 16)


def _fence_key(name: str) -> int:
    return _lock_key(f":fence {name}")


@dataclass
class _Lock:
    """A lock that this process holds."""

    #: Its open transaction holds the advisory lock.
    connection: sa.Connection
    #: How often it has been taken and not yet released.
    depth: int = 1


class PostgresDatabase(Database):
    """The shared ledger, in the schema `forge` of a PostgreSQL database. It belongs to one warehouse."""

    recovery_hint = "Check the server and PGPASSWORD, and try again."

    def __init__(self, url: str, warehouse: str) -> None:
        super().__init__(url)
        self._warehouse = warehouse
        self._exists = False
        self._locks: dict[str, _Lock] = {}

    def exists(self) -> bool:
        if not self._exists:
            with self._connected() as connection:
                self._exists = self._has_tables(connection)
                if not self._exists:
                    self._refuse_misplaced_tables(connection)
        return self._exists

    @staticmethod
    def _has_tables(connection: sa.Connection) -> bool:
        return sa.inspect(connection).has_table(schema.formats.name, SCHEMA)

    def _refuse_misplaced_tables(self, connection: sa.Connection) -> None:
        """Raise if the ledger's tables are in the default schema.

        An older FORGE made them there if a pooler ignored its startup options.
        """
        inspector = sa.inspect(connection)
        default = inspector.default_schema_name or SCHEMA
        names = sorted(schema.metadata.tables.keys() & set(inspector.get_table_names(default)))
        if {schema.formats.name, schema.warehouses.name, schema.mirrors.name} <= set(names):
            quoted = connection.dialect.identifier_preparer.quote(default)
            moves = " ".join(f"ALTER TABLE {quoted}.{name} SET SCHEMA {SCHEMA};" for name in names)
            message = f"The ledger {self.label} has its tables in the schema {default}, not in {SCHEMA}."
            statements = f"CREATE SCHEMA IF NOT EXISTS {SCHEMA}; {moves} DELETE FROM {SCHEMA}.{schema.mirrors.name};"
            raise InvalidError(message, hint=f"To move them with all their history, run this SQL there: {statements}")

    @contextmanager
    def _begin(self) -> Iterator[sa.Connection]:
        """Begin a transaction that commits only while this process still holds its locks."""
        with get_sqlalchemy_engine(self.label).begin() as connection:
            yield connection
            for name, lock in list(self._locks.items()):
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock_shared(_fence_key(name))))
                self._require_alive(lock)

    def _require_alive(self, lock: _Lock) -> None:
        """Raise if the connection that holds a lock has been lost."""
        if not lock.connection.invalidated:
            with _LOCK_CONNECTIONS_IN_USE, suppress(sa.exc.DBAPIError):
                lock.connection.exec_driver_sql("SELECT 1")
                return
        message = f"The ledger {self.label} cannot be used: the connection that held its lock was lost."
        hint = (
            "Try again. If it recurs, see whether a pooler or a job on the server ends idle transactions. "
            "In PgBouncer, both idle_transaction_timeout and query_timeout do."
        )
        raise OutageError(message, hint=hint)

    def _validate(self, connection: sa.Connection) -> None:
        """Raise if the ledger belongs to another warehouse than forge.yaml names."""
        known = connection.scalar(sa.select(schema.warehouses.c.url))
        if known != self._warehouse:
            message = f"The ledger {self.label} belongs to the warehouse {known}, not to {self._warehouse}."
            raise InvalidError(
                message,
                Location("forge.yaml"),
                "Correct one of them. Each project needs a database of its own.",
                code=ErrorCode.INVALID_SETTING,
            )

    @contextmanager
    def create(self) -> Iterator[sa.Connection | None]:
        with self._connected() as connection:
            self._lock_format(connection)
            if self._has_tables(connection):
                yield None
                return
            # Creating a schema takes a right that the owner of a prepared schema may lack.
            if not sa.inspect(connection).has_schema(SCHEMA):
                connection.execute(sa.schema.CreateSchema(SCHEMA))
            self._create_tables(connection)
            connection.execute(schema.warehouses.insert().values(url=self._warehouse))
            yield connection

    @contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        with self.transaction() as connection:
            connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            yield connection

    def wipe_free_space(self) -> None:
        """Write the tables anew. For a role that does not own them, the server skips that with a warning."""
        names = ", ".join(f"{SCHEMA}.{name}" for name in schema.metadata.tables)
        with self._translate_errors(), closing(get_sqlalchemy_engine(self.label).raw_connection()) as pooled:
            connection: Any = pooled.driver_connection
            # VACUUM runs outside of any transaction, which the pool's other users do not expect.
            pooled.detach()
            connection.autocommit = True
            connection.execute(f"VACUUM (FULL, ANALYZE) {names}")

    @staticmethod
    def _lock_format(connection: sa.Connection) -> None:
        """Wait until no other process creates or upgrades the tables, and keep them out until the transaction ends."""
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_lock_key(":format"))))

    def _prepare_migration(self, connection: sa.Connection, stored_format: int) -> None:
        self._lock_format(connection)

    def _migrate(self, connection: sa.Connection, stored_format: int) -> None:
        try:
            super()._migrate(connection, stored_format)
        except sa.exc.DBAPIError as error:
            if getattr(error.orig, "sqlstate", None) != _INSUFFICIENT_PRIVILEGE:
                raise
            message = (
                f"The ledger {self.label} has format {stored_format}, "
                "and only the role that owns its tables can upgrade it."
            )
            hint = "The owner must run this version of FORGE once, as with forge status. Nothing was changed."
            raise InvalidError(message, hint=hint) from None

    def try_lock(self, name: str) -> bool:
        if name in self._locks:
            self._locks[name].depth += 1
            return True
        with self._translate_errors(), ExitStack() as stack:
            holder = stack.enter_context(get_sqlalchemy_engine(self.label).connect())
            if not holder.exec_driver_sql(f"SELECT pg_try_advisory_xact_lock({_lock_key(name)})").scalar():
                return False
            holder.exec_driver_sql(_DISABLE_TIMEOUTS_SQL)
            # The savepoint gives the fence back at once, and leaves the lock.
            holder.exec_driver_sql(f"SAVEPOINT s; SELECT pg_advisory_xact_lock({_fence_key(name)}); ROLLBACK TO s")
            stack.pop_all()
        self._locks[name] = _Lock(holder)
        return True

    def unlock(self, name: str) -> None:
        self._locks[name].depth -= 1
        if not self._locks[name].depth:
            # If the connection is lost, the lock has gone with it.
            with suppress(sa.exc.DBAPIError), self._locks.pop(name).connection as holder:
                holder.rollback()

    def is_locked(self, name: str) -> bool:
        with self._connected() as connection:
            return bool(connection.scalar(sa.text(_IS_LOCKED_SQL), {"key": _lock_key(name)}))
