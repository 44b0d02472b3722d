"""The connection to the ledger's database."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from forge_dagster.errors import ForgeError
from forge_dagster.store import schema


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
        draft.unlink(missing_ok=True)
        with Database(draft)._engine.begin() as connection:
            schema.metadata.create_all(connection)
            connection.execute(schema.formats.insert().values(version=schema.FORMAT))
        draft.replace(self._path)

    @contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        try:
            with self._engine.begin() as connection:
                if not self._opened:
                    found = connection.scalar(sa.select(sa.func.max(schema.formats.c.version)))
                    if found != schema.FORMAT:
                        what = f"{self._path} has format {found}, and this FORGE reads format {schema.FORMAT}."
                        raise ForgeError(what, hint="Upgrade FORGE.")
                    self._opened = True
                yield connection
        except sa.exc.DBAPIError as error:
            hint = "Check the disk and the file's permissions, or restore the folder from a backup."
            raise ForgeError(f"The ledger {self._path} cannot be used: {error.orig}.", hint=hint) from None

    def select(self, query: sa.Select[Any]) -> Sequence[sa.RowMapping]:
        if not self.exists():
            return []
        with self.transaction() as connection:
            return connection.execute(query).mappings().all()

    def scalar(self, query: sa.Select[Any]) -> Any:
        return next((value for row in self.select(query) for value in row.values()), None)
