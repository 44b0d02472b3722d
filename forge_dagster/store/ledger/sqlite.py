"""The embedded ledger: an SQLite file, with lock files beside it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

import sqlalchemy as sa
from filelock import FileLock, Timeout

from forge_dagster.core.errors import InvalidError
from forge_dagster.store.ledger import migrations
from forge_dagster.store.ledger.database import Database
from forge_dagster.store.warehouse.disk import fsync_paths


@lru_cache(maxsize=16)
def _engine_for(path: Path) -> sa.Engine:
    """Return the engine for a file. It holds no connection, and is kept for the statements that it has compiled."""
    url = sa.URL.create("sqlite", database=str(path))
    return sa.create_engine(url, poolclass=sa.NullPool, connect_args={"timeout": 60, "check_same_thread": False})


class SqliteDatabase(Database):
    """The ledger in a SQLite file. The lock named `x` is the file `x/lock` in the same folder."""

    recovery_hint = "Check the disk and the file's permissions, or restore the folder from a backup."

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self._path = path
        #: `forge store move` writes the shared ledger's address into this file. From then on, every use fails.
        self.moved_marker = path.with_name("MOVED")
        self._engine = _engine_for(path)
        self._locks: dict[str, FileLock] = {}
        #: A build runs many transactions, so connections stay open for as long as it holds its lock.
        self._idle_connections: list[sa.Connection] = []
        self._keeps_connections = False

    def keep_connections(self) -> None:
        self._keeps_connections = True

    def identity(self) -> object:
        return self._path.stat().st_ino if self.exists() else None

    def exists(self) -> bool:
        return self._path.exists()

    @contextmanager
    def _begin(self) -> Iterator[sa.Connection]:
        with self._connection() as connection, connection.begin():
            yield connection
            # This is checked last, to catch a writer that was waiting while the store moved.
            if self.moved_marker.exists():
                message = f"This store has moved to {self.moved_marker.read_text().strip()}, but forge.yaml names none."
                raise InvalidError(
                    message, hint=f"Add store to it. To use the old one as it was, delete {self.moved_marker}."
                )

    @contextmanager
    def _connection(self) -> Iterator[sa.Connection]:
        try:
            connection = self._idle_connections.pop()
        except IndexError:
            connection = self._engine.connect()
        with ExitStack() as closing:
            closing.enter_context(connection)
            yield connection
            if self._keeps_connections or any(lock.is_locked for lock in list(self._locks.values())):
                closing.pop_all()
                self._idle_connections.append(connection)

    @contextmanager
    def create(self) -> Iterator[sa.Connection | None]:
        """Build the database under another name and then rename it, so that it never exists half made."""
        with FileLock(self._path.with_name("creation.lock")):
            if self.exists():
                yield None
                return
            temporary = self._path.with_suffix(".new")
            for leftover in (temporary, Path(f"{temporary}-journal")):
                leftover.unlink(missing_ok=True)
            with SqliteDatabase(temporary)._connected() as connection:
                # The driver would commit each CREATE TABLE by itself.
                connection.exec_driver_sql("BEGIN")
                self._create_tables(connection)
                yield connection
            temporary.replace(self._path)
            fsync_paths([self._path.parent, self._path.parent.parent])

    @contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        """Yield a connection to a temporary copy, since a long read of the file itself would hold up writers."""
        self.open()
        with TemporaryDirectory(prefix="forge-") as folder:
            copy = Path(folder, "ledger.db")
            self._copy_to(copy)
            with SqliteDatabase(copy)._connected() as connection:
                yield connection

    @contextmanager
    def block_writers(self) -> Iterator[None]:
        """Keep every other writer waiting, also those who record a decision, which takes no lock."""
        with self._translate_errors(), self._engine.begin() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield

    def wipe_free_space(self) -> None:
        for copy in self._path.parent.glob(f"{self._path.stem}.format-*.db"):
            copy.unlink()
        with self._connected() as connection:
            connection.exec_driver_sql("VACUUM")

    def _copy_to(self, target: Path) -> None:
        target.unlink(missing_ok=True)
        with self._connected() as connection:
            connection.exec_driver_sql("VACUUM INTO ?", (str(target),))

    def _prepare_migration(self, connection: sa.Connection, stored_format: int) -> None:
        """Keep other writers out, and leave a copy of the file in its old format."""
        # The driver would begin no transaction for ALTER TABLE.
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        if migrations.stored_format(connection) == stored_format:
            self._copy_to(self._path.with_suffix(f".format-{stored_format}.db"))

    def _file_lock(self, name: str) -> FileLock:
        return FileLock(self._path.parent / name / "lock", thread_local=False, blocking=False)

    def try_lock(self, name: str) -> bool:
        try:
            self._locks.setdefault(name, self._file_lock(name)).acquire()
        except Timeout:
            return False
        return True

    def unlock(self, name: str) -> None:
        self._locks[name].release()
        while self._idle_connections:
            self._idle_connections.pop().close()

    def is_locked(self, name: str) -> bool:
        if not (self._path.parent / name).exists():
            return False
        try:
            with self._file_lock(name):
                return False
        except Timeout:
            return True
