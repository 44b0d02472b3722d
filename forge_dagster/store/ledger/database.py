"""The interface of the ledger's database: transactions, locks and upgrades. SQLite and PostgreSQL implement it."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar

import sqlalchemy as sa

from forge_dagster.core.errors import InvalidError, OutageError
from forge_dagster.store.ledger import migrations, schema

logger = logging.getLogger(__name__)


class Database(ABC):
    """The database that holds a ledger. Reading one that does not exist yet finds nothing, and creates nothing."""

    #: What the user can do if it cannot be used.
    recovery_hint: ClassVar[str]

    def __init__(self, label: str) -> None:
        #: Its path or URL, for messages.
        self.label = label
        self._opened = False

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def create(self) -> AbstractContextManager[sa.Connection | None]:
        """Create the ledger's tables, and yield a transaction on them. The database exists once the block succeeds.

        Yields None if another process has created it first.
        """

    @abstractmethod
    def snapshot(self) -> AbstractContextManager[sa.Connection]:
        """Yield a connection that sees the whole database as it was at one instant, whoever writes meanwhile."""

    @abstractmethod
    def try_lock(self, name: str) -> bool:
        """Take a named lock without waiting, and return whether that worked.

        The holder may take it again. The lock of a process that dies is freed.
        """

    @abstractmethod
    def unlock(self, name: str) -> None:
        """Undo one successful `try_lock`."""

    @abstractmethod
    def is_locked(self, name: str) -> bool: ...

    def keep_connections(self) -> None:
        """Keep connections open between transactions, as a server should. One with a pool does so anyway."""
        return

    def identity(self) -> object:
        """Return a value that changes if the database is replaced in a way that open connections do not notice."""
        return None

    @abstractmethod
    def wipe_free_space(self) -> None:
        """Overwrite what is left of the rows that have been changed or deleted, as far as a client can."""

    def open(self) -> None:
        """Check the ledger's format on first use. Refuse a newer one, and upgrade an older one in one transaction."""
        if self._opened:
            return
        with self._connected() as connection:
            stored, current = migrations.stored_format(connection), migrations.current_format()
        if not 0 < stored <= current:
            message = f"{self.label} has format {stored}, and this FORGE reads formats up to {current}."
            raise InvalidError(message, hint="Upgrade FORGE. Nothing was changed.")
        with self._connected() as connection:
            if stored < current:
                logger.info("Upgrading the ledger %s from format %d to %d", self.label, stored, current)
                self._prepare_migration(connection, stored)
                self._migrate(connection, stored)
            self._validate(connection)
        self._opened = True

    @contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        """Yield a connection that commits when the block succeeds, and rolls back otherwise."""
        self.open()
        with self._connected() as connection:
            yield connection

    def select(self, query: sa.Select[Any]) -> Sequence[sa.RowMapping]:
        """Run a query in a transaction of its own, and return its rows."""
        if not self.exists():
            return []
        with self.transaction() as connection:
            return connection.execute(query).mappings().all()

    def scalar(self, query: sa.Select[Any]) -> Any:
        """Return the first value of a query's first row, or None."""
        rows = self.select(query)
        return next(iter(rows[0].values())) if rows else None

    @abstractmethod
    def _begin(self) -> AbstractContextManager[sa.Connection]:
        """Begin a transaction."""

    @abstractmethod
    def _prepare_migration(self, connection: sa.Connection, stored_format: int) -> None:
        """Keep other writers out for the rest of the transaction."""

    def _migrate(self, connection: sa.Connection, stored_format: int) -> None:
        """Upgrade the tables to the current format."""
        migrations.migrate(connection)

    def _validate(self, connection: sa.Connection) -> None:
        """Raise if the database belongs to another project. By default there is nothing to check."""
        return

    @staticmethod
    def _create_tables(connection: sa.Connection) -> None:
        schema.metadata.create_all(connection, checkfirst=False)
        connection.execute(schema.formats.insert().values(version=migrations.current_format()))

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Turn the driver's errors into an OutageError."""
        try:
            yield
        except sa.exc.DBAPIError as error:
            cause = str(error.orig).strip().partition("\n")[0].rstrip(".")
            raise OutageError(f"The ledger {self.label} cannot be used: {cause}.", hint=self.recovery_hint) from None

    @contextmanager
    def _connected(self) -> Iterator[sa.Connection]:
        """Like `transaction`, but without checking the format first."""
        with self._translate_errors(), self._begin() as connection:
            yield connection
