"""The ledger's database, whichever kind it is."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar

import sqlalchemy as sa

from forge_dagster.core.errors import InvalidError, OutageError
from forge_dagster.store.ledger import migrations, schema


class Database(ABC):
    """Reads of one that does not exist yet find nothing, and create nothing. `label` names it for people."""

    recovery_hint: ClassVar[str]

    def __init__(self, label: str) -> None:
        self.label = label
        self._opened = False

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def create(self) -> AbstractContextManager[sa.Connection | None]:
        """A transaction on the new tables, with which it comes to exist. None if another process was first."""

    @abstractmethod
    def snapshot(self) -> AbstractContextManager[sa.Connection]:
        """For reading all of it as it is at one instant, whoever writes meanwhile."""

    @abstractmethod
    def try_lock(self, name: str) -> bool:
        """Take a lock, also a second time, unless another holds it. That of a process that dies frees itself."""

    @abstractmethod
    def unlock(self, name: str) -> None: ...

    @abstractmethod
    def is_locked(self, name: str) -> bool: ...

    @abstractmethod
    def _begin(self) -> AbstractContextManager[sa.Connection]: ...

    @abstractmethod
    def _before_migrating(self, connection: sa.Connection, found: int) -> None:
        """Keep other writers out for the rest of the transaction."""

    def _migrate(self, connection: sa.Connection, found: int) -> None:
        """Bring the tables from the format `found` to the present one."""
        migrations.migrate(connection)

    def _validate(self, connection: sa.Connection) -> None:
        """Raise unless it is the one that was meant."""
        return

    @staticmethod
    def _make_tables(connection: sa.Connection) -> None:
        schema.metadata.create_all(connection)
        connection.execute(schema.formats.insert().values(version=migrations.current_format()))

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except sa.exc.DBAPIError as error:
            cause = str(error.orig).strip().partition("\n")[0].rstrip(".")
            raise OutageError(f"The ledger {self.label} cannot be used: {cause}.", hint=self.recovery_hint) from None

    @contextmanager
    def _connected(self) -> Iterator[sa.Connection]:
        with self._guarded(), self._begin() as connection:
            yield connection

    def open(self) -> None:
        """Refuse a newer format, and bring an older one up to date, all or nothing."""
        if self._opened:
            return
        with self._connected() as connection:
            found, present = migrations.stored_format(connection), migrations.current_format()
        if not 0 < found <= present:
            message = f"{self.label} has format {found}, and this FORGE reads formats up to {present}."
            raise InvalidError(message, hint="Upgrade FORGE. Nothing was changed.")
        with self._connected() as connection:
            if found < present:
                self._before_migrating(connection, found)
                self._migrate(connection, found)
            self._validate(connection)
        self._opened = True

    @contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        self.open()
        with self._connected() as connection:
            yield connection

    def select(self, query: sa.Select[Any]) -> Sequence[sa.RowMapping]:
        if not self.exists():
            return []
        with self.transaction() as connection:
            return connection.execute(query).mappings().all()

    def scalar(self, query: sa.Select[Any]) -> Any:
        return next((value for row in self.select(query) for value in row.values()), None)
