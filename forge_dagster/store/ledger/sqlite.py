"""The embedded ledger: an SQLite file, with lock files beside it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import sqlalchemy as sa
from filelock import FileLock, Timeout

from forge_dagster.core.errors import InvalidError
from forge_dagster.store.ledger import migrations
from forge_dagster.store.ledger.database import Database
from forge_dagster.store.warehouse.disk import fsync_paths


class SqliteDatabase(Database):
    """A lock is named after its folder, relative to the file's."""

    recovery_hint = "Check the disk and the file's permissions, or restore the folder from a backup."

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self._path = path
        #: Once its history has gone to a shared store, this file holds that one's address.
        self.moved_marker = path.with_name("MOVED")
        url = sa.URL.create("sqlite", database=str(path))
        self._engine = sa.create_engine(url, poolclass=sa.NullPool, connect_args={"timeout": 60})
        self._locks: dict[str, FileLock] = {}

    def exists(self) -> bool:
        return self._path.exists()

    @contextmanager
    def _begin(self) -> Iterator[sa.Connection]:
        with self._engine.begin() as connection:
            yield connection
            # At the end, for a writer that has waited for the move.
            if self.moved_marker.exists():
                message = f"This store has moved to {self.moved_marker.read_text().strip()}, but forge.yaml names none."
                raise InvalidError(
                    message, hint=f"Add store to it. To use the old one as it was, delete {self.moved_marker}."
                )

    @contextmanager
    def create(self) -> Iterator[sa.Connection | None]:
        with FileLock(self._path.with_name("creation.lock")):
            if self.exists():
                yield None
                return
            draft = self._path.with_suffix(".new")
            for leftover in (draft, Path(f"{draft}-journal")):
                leftover.unlink(missing_ok=True)
            with SqliteDatabase(draft)._connected() as connection:
                self._make_tables(connection)
                yield connection
            draft.replace(self._path)
            fsync_paths([self._path.parent, self._path.parent.parent])

    @contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        """Of a copy, since a long read would hold up the writers."""
        self.open()
        with TemporaryDirectory(prefix="forge-") as folder:
            self._copy_to(copy := Path(folder, "ledger.db"))
            with SqliteDatabase(copy)._connected() as connection:
                yield connection

    @contextmanager
    def block_writers(self) -> Iterator[None]:
        """Keep every other writer waiting, also those who decide without a lock."""
        with self._guarded(), self._engine.begin() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield

    def _copy_to(self, target: Path) -> None:
        target.unlink(missing_ok=True)
        with self._connected() as connection:
            connection.exec_driver_sql("VACUUM INTO ?", (str(target),))

    def _before_migrating(self, connection: sa.Connection, found: int) -> None:
        """It also leaves a copy of the file as it was."""
        # The driver would begin no transaction for a change to a table's form.
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        if migrations.stored_format(connection) == found:
            self._copy_to(self._path.with_suffix(f".format-{found}.db"))

    def _lock(self, name: str) -> FileLock:
        return FileLock(self._path.parent / name / "lock", thread_local=False, blocking=False)

    def try_lock(self, name: str) -> bool:
        try:
            self._locks.setdefault(name, self._lock(name)).acquire()
        except Timeout:
            return False
        return True

    def unlock(self, name: str) -> None:
        self._locks[name].release()

    def is_locked(self, name: str) -> bool:
        if not (self._path.parent / name).exists():
            return False
        try:
            with self._lock(name):
                return False
        except Timeout:
            return True
