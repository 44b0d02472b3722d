"""A ledger in PostgreSQL, with advisory locks."""

import atexit
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import sqlalchemy as sa

from forge_dagster.digest import digest
from forge_dagster.errors import InvalidError, OutageError, Place, needing_extra
from forge_dagster.store import schema
from forge_dagster.store.database import Database

SCHEMA = "forge"
#: Each side notices within two minutes that the other's machine is gone, and the server then frees its locks.
_PATIENCE = {"keepalives_idle": "60", "keepalives_interval": "10", "keepalives_count": "6"}
_LOCKED = """
    SELECT count(*) > 0 FROM pg_locks JOIN pg_database d ON d.oid = database
    WHERE locktype = 'advisory' AND datname = current_database() AND (classid::bigint << 32 | objid::bigint) = :key"""


def address(url: str) -> str:
    """For SQLAlchemy. The driver finds the password by itself, so no URL or message holds it."""
    given = sa.make_url(url)
    settings = {"search_path": SCHEMA, **{f"tcp_{name}": value for name, value in _PATIENCE.items()}}
    options = " ".join(
        [*(f"-c{name}={value}" for name, value in settings.items()), str(given.query.get("options", ""))]
    )
    query = {"connect_timeout": "10", "application_name": "forge", **_PATIENCE, **given.query, "options": options}
    return given.set(drivername="postgresql+psycopg", query=query).render_as_string()


@cache
def engine_of(url: str) -> sa.Engine:
    with needing_extra("postgres", "PostgreSQL"):
        engine = sa.create_engine(address(url), pool_pre_ping=True, pool_size=2, max_overflow=-1)
    atexit.register(engine.dispose)
    return engine


def _key(name: str) -> int:
    return int(digest("forge", name)[:15], 16)


class PostgresDatabase(Database):
    """While it holds a lock, all goes through the lock's connection. Who loses that can publish nothing more."""

    way_out = "Check the server and PGPASSWORD, and try again."

    def __init__(self, url: str, warehouse: str) -> None:
        super().__init__(url)
        self._warehouse = warehouse
        self._exists = False
        self._holder: sa.Connection | None = None
        self._held: Counter[str] = Counter()

    def exists(self) -> bool:
        if not self._exists:
            with self._connected() as connection:
                self._exists = self._is_made(connection)
        return self._exists

    @staticmethod
    def _is_made(connection: sa.Connection) -> bool:
        return sa.inspect(connection).has_table(schema.formats.name, SCHEMA)

    @contextmanager
    def _begin(self) -> Iterator[sa.Connection]:
        if self._holder is None:
            with engine_of(self.label).begin() as connection:
                yield connection
        elif self._holder.invalidated:
            raise OutageError(f"The connection to the ledger {self.label} was lost.", hint=self.way_out)
        else:
            with self._holder.begin():
                yield self._holder

    def _vet(self, connection: sa.Connection) -> None:
        if (known := connection.scalar(sa.select(schema.warehouses.c.url))) != self._warehouse:
            what = f"The ledger {self.label} belongs to the warehouse {known}, not to {self._warehouse}."
            raise InvalidError(what, Place("forge.yaml"), "Mend one of them. Each project needs a database of its own.")

    @contextmanager
    def creating(self) -> Iterator[sa.Connection | None]:
        with self._connected() as connection:
            self._be_alone(connection)
            if self._is_made(connection):
                yield None
                return
            # Creating one takes a right that the owner of a prepared schema may lack.
            if not sa.inspect(connection).has_schema(SCHEMA):
                connection.execute(sa.schema.CreateSchema(SCHEMA))
            self._make_tables(connection)
            connection.execute(schema.warehouses.insert().values(url=self._warehouse))
            yield connection

    @contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        with self.transaction() as connection:
            connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            yield connection

    @staticmethod
    def _be_alone(connection: sa.Connection) -> None:
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_key(":format"))))

    def _before_migrating(self, connection: sa.Connection, found: int) -> None:
        self._be_alone(connection)

    def acquire(self, name: str) -> bool:
        with self._guarded():
            self._holder = self._holder or engine_of(self.label).connect()
        try:
            with self._connected() as connection:
                self._held[name] += self._held[name] > 0 or connection.scalar(
                    sa.select(sa.func.pg_try_advisory_lock(_key(name)))
                )
        finally:
            self._close_if_idle()
        return self._held[name] > 0

    def release(self, name: str) -> None:
        self._held[name] -= 1
        try:
            if not self._held[name]:
                with suppress(OutageError), self._connected() as connection:
                    connection.execute(sa.select(sa.func.pg_advisory_unlock(_key(name))))
        finally:
            self._close_if_idle()

    def _close_if_idle(self) -> None:
        """For good, so that no lock can go back to the pool with it."""
        if self._holder and not self._held.total():
            self._holder.invalidate()
            self._holder.close()
            self._holder = None

    def is_locked(self, name: str) -> bool:
        with self._connected() as connection:
            return bool(connection.scalar(sa.text(_LOCKED), {"key": _key(name)}))
