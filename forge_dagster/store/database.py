"""The connection to the ledger's database."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from forge_dagster.errors import ForgeError, InvalidError
from forge_dagster.store import migrations, schema
from forge_dagster.store.disk import flush


class Database:
    """Reads of one that does not exist yet find nothing, and create nothing."""

    def __init__(self, path: Path) -> None:
        self._path = path
        url = sa.URL.create("sqlite", database=str(path))
        self._engine = sa.create_engine(url, poolclass=sa.NullPool, connect_args={"timeout": 60})
        self._opened = False

    def exists(self) -> bool:
        return self._path.exists()

    def create(self) -> None:
        draft = self._path.with_suffix(".new")
        for leftover in (draft, Path(f"{draft}-journal")):
            leftover.unlink(missing_ok=True)
        with Database(draft)._connected() as connection:
            schema.metadata.create_all(connection)
            connection.execute(schema.formats.insert().values(version=migrations.present()))
        draft.replace(self._path)
        flush([self._path.parent, self._path.parent.parent])

    def copy_to(self, target: Path) -> None:
        """As it is at one instant, whoever writes meanwhile."""
        self.open()
        self._copy_to(target)

    def _copy_to(self, target: Path) -> None:
        target.unlink(missing_ok=True)
        with self._connected() as connection:
            connection.exec_driver_sql("VACUUM INTO ?", (str(target),))

    @contextmanager
    def _connected(self) -> Iterator[sa.Connection]:
        try:
            with self._engine.begin() as connection:
                yield connection
        except sa.exc.DBAPIError as error:
            hint = "Check the disk and the file's permissions, or restore the folder from a backup."
            raise ForgeError(f"The ledger {self._path} cannot be used: {error.orig}.", hint=hint) from None

    def open(self) -> None:
        """Refuse a newer format. Bring an older one up to date, all or nothing, and leave a copy of it as it was."""
        if self._opened:
            return
        with self._connected() as connection:
            found, present = migrations.found_in(connection), migrations.present()
        if not 0 < found <= present:
            what = f"{self._path} has format {found}, and this FORGE reads formats up to {present}."
            raise InvalidError(what, hint="Upgrade FORGE. Nothing was changed.")
        if found < present:
            with self._connected() as connection:
                # The driver would begin no transaction for a change to a table's form.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
                if migrations.found_in(connection) == found:
                    self._copy_to(self._path.with_suffix(f".format-{found}.db"))
                migrations.migrate(connection)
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
