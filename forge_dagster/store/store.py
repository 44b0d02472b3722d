"""The folder .forge/: the only place where anything is committed."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from forge_dagster.store.ledger import Head, Ledger
from forge_dagster.store.records import Delivery, Entry
from forge_dagster.tables import TableState, is_private, new_id

if TYPE_CHECKING:
    from forge_dagster.store.iceberg import Mirror


class Store:
    def __init__(self, root: Path) -> None:
        self.folder = (root / ".forge").resolve()
        self.warehouse = self.folder / "warehouse"
        #: Holds nothing that outlives a build.
        self.scratch = self.folder / "scratch"
        self.cache = self.folder / "cache"
        self.ledger = Ledger(self.folder / "ledger.db")

    @contextmanager
    def locked(self, waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Be the only writer. The system frees the lock of a process that dies."""
        if not self.folder.exists():
            self.folder.mkdir(exist_ok=True)
            (self.folder / ".gitignore").write_text("*\n")
        lock = FileLock(self.folder / "lock", thread_local=False)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            waiting()
            lock.acquire()
        try:
            shutil.rmtree(self.scratch, ignore_errors=True)
            self.ledger.create()
            yield
        finally:
            lock.release()

    def busy(self) -> bool:
        """Whether a build is running."""
        if not self.folder.exists():
            return False
        try:
            with FileLock(self.folder / "lock", blocking=False):
                return False
        except Timeout:
            return True

    def kept(self, sha256: str) -> Path:
        """Where the raw zone keeps the bytes with this digest."""
        return self.warehouse / "deliveries" / sha256[:2] / sha256

    def keep(self, file: Path) -> str:
        """Copy a landing file into the raw zone. Returns the digest of the copy, which is what FORGE then reads."""
        self.scratch.mkdir(exist_ok=True)
        draft, digest = self.scratch / new_id(), hashlib.sha256()
        with file.open("rb") as source, draft.open("wb") as copy:
            while block := source.read(1 << 20):
                digest.update(block)
                copy.write(block)
        target = self.kept(digest.hexdigest())
        target.parent.mkdir(parents=True, exist_ok=True)
        _flush([draft])
        draft.replace(target)
        _flush([target.parent])
        return target.name

    def commit(
        self, head: Head, entry: Entry, tables: Mapping[str, TableState | None], arrived: Sequence[Delivery] = ()
    ) -> Entry:
        """Publish the states that differ from the head's. Files reach the disk before the ledger names them."""
        changed = {table: state for table, state in tables.items() if state != head.states.get(table)}
        for table, state in changed.items():
            known = head.states[table].paths if table in head.states else set()
            files = [self.warehouse / path for path in state.paths - known] if state else []
            _flush([*files, *{file.parent for file in files}])
        return self.ledger.commit(head, entry, changed, arrived)

    def discard(self, paths: Iterable[str]) -> None:
        for path in paths:
            (self.warehouse / path).unlink(missing_ok=True)

    @cached_property
    def mirror(self) -> "Mirror":
        from forge_dagster.store.iceberg import Mirror

        return Mirror(self.folder / "catalog.db", self.warehouse)

    def update_catalog(self, head: Head) -> None:
        """Bring each Iceberg table to the ledger's state: after a commit, a crash or a move of the project."""
        shown = self.ledger.mirrors()
        lost = not (self.folder / "catalog.db").exists()
        for table in filterfalse(is_private, dict.fromkeys([*head.states, *shown])):
            state = head.states.get(table)
            shown_state, warehouse = shown.get(table, (None, str(self.warehouse)))
            moved = warehouse != str(self.warehouse)
            if state is None or moved:
                self.mirror.drop(table)
            if state is None or moved or lost or state.id != shown_state:
                if state:
                    self.mirror.show(table, state, *self.ledger.origin(state.id))
                self.ledger.note_mirror(table, state, str(self.warehouse))


def _flush(paths: Iterable[Path]) -> None:
    for path in paths:
        if os.name == "posix" or path.is_file():
            descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
