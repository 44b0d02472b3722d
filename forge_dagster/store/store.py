"""The folder .forge/: the only place where anything is committed."""

import hashlib
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from forge_dagster.digest import digest
from forge_dagster.errors import ForgeError
from forge_dagster.store.database import Database
from forge_dagster.store.disk import checksum, flush, folders_of
from forge_dagster.store.ledger import Head, Ledger, Tables
from forge_dagster.store.records import PRODUCTION, Delivery, Entry, StoredFile
from forge_dagster.tables import is_private, new_id

if TYPE_CHECKING:
    from forge_dagster.store.iceberg import Mirror


#: The data branch on which a release is built. Git allows no such name.
CANDIDATE = ":release"


class Store:
    """Production's, or a data branch's. A branch has its own lock, and writes only to its own folders.

    The candidate of a release is to become production, so it writes where that does, under that one's lock.
    """

    def __init__(self, root: Path, branch: str = PRODUCTION) -> None:
        self.root, self.branch = root, branch
        self.folder = (root / ".forge").resolve()
        self.warehouse = self.folder / "warehouse"
        label = f"{re.sub('[^A-Za-z0-9_]+', '-', branch)[:40]}-{digest(branch)[:8]}"
        #: Where in the warehouse its files go.
        self.staging = Path() if branch in (PRODUCTION, CANDIDATE) else Path("branches", label)
        self._home = self.folder / self.staging
        #: Holds nothing that outlives a build.
        self.scratch = self._home / "scratch"
        self.cache = self.folder / "cache"
        self.own_cache = self._home / "cache"
        self.database = Database(self.folder / "ledger.db")
        self.ledger = Ledger(self.database, branch)

    def create(self) -> None:
        if not self.database.exists():
            self.folder.mkdir(exist_ok=True)
            (self.folder / ".gitignore").write_text("*\n")
            with FileLock(self.folder / "creation.lock"):
                if not self.database.exists() and self.warehouse.exists():
                    hint = "Restore it from a backup, or move the folder away to start from the landing files."
                    raise ForgeError(f"{self.folder} has tables, but its ledger.db is missing.", hint=hint)
                if not self.database.exists():
                    self.database.create()
        self.database.open()

    @cached_property
    def _lock(self) -> FileLock:
        return FileLock(self._home / "lock", thread_local=False)

    @contextmanager
    def locked(self, waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Be the only writer. It may be entered again. The system frees the lock of a process that dies."""
        self.create()
        self._home.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            waiting()
            self._lock.acquire()
        try:
            shutil.rmtree(self.scratch, ignore_errors=True)
            yield
        finally:
            self._lock.release()

    def busy(self) -> bool:
        """Whether a build is running."""
        if not self._home.exists():
            return False
        try:
            with FileLock(self._home / "lock", blocking=False):
                return False
        except Timeout:
            return True

    def clear(self) -> None:
        """Remove all that is a branch's own, under its lock. It then sees production as that is now."""
        if self.branch != CANDIDATE:
            self.ledger.forget()
            for folder in (self.warehouse / self.staging, self.own_cache):
                shutil.rmtree(folder, ignore_errors=True)
            self._catalog.unlink(missing_ok=True)
        elif fork := self.ledger.fork():
            own, shared = (_paths(self.ledger.head(entry)) for entry in (None, fork.entry))
            self.ledger.forget()
            self.discard(own - shared)

    def kept(self, sha256: str) -> Path:
        """Where the raw zone keeps the bytes with this digest."""
        own = self._place(self.staging, sha256)
        return own if own.exists() else self._place(Path(), sha256)

    def kept_files(self) -> list[Path]:
        return [path for path in (self.warehouse / self.staging).glob("deliveries/*/*") if len(path.name) == 64]

    def _place(self, folder: Path, sha256: str) -> Path:
        return self.warehouse / folder / "deliveries" / sha256[:2] / sha256

    def keep(self, file: Path, is_whole: Callable[[], bool] = lambda: True) -> str | None:
        """Copy a file into the raw zone. Returns the digest of the copy, which is what FORGE then reads.

        If it turns out that the copy is not whole, nothing is kept.
        """
        self.scratch.mkdir(exist_ok=True)
        draft, hashed = self.scratch / new_id(), hashlib.sha256()
        with file.open("rb") as source, draft.open("wb") as copy:
            while block := source.read(1 << 20):
                hashed.update(block)
                copy.write(block)
        if not is_whole():
            draft.unlink()
            return None
        target = self._place(self.staging, hashed.hexdigest())
        target.parent.mkdir(parents=True, exist_ok=True)
        return self._settle(draft, target)

    def keep_bytes(self, content: bytes) -> str:
        """It needs no lock."""
        target = self._place(self.staging, hashlib.sha256(content).hexdigest())
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(new_id())
        draft.write_bytes(content)
        return self._settle(draft, target)

    def _settle(self, draft: Path, target: Path) -> str:
        flush([draft])
        draft.replace(target)
        flush(folders_of([target], self.folder))
        return target.name

    def commit(self, head: Head, entry: Entry, tables: Tables, arrived: Sequence[Delivery] = ()) -> Entry:
        """Publish the states that differ from the head's. Files reach the disk before the ledger names them."""
        changed = {table: state for table, state in tables.items() if state != head.states.get(table)}
        known = _paths(head)
        new = {path: table for table, state in changed.items() if state for path in state.paths - known}
        files = [self.warehouse / path for path in new]
        flush([*files, *folders_of(files, self.folder)])
        stored = [
            StoredFile(table, path, file.stat().st_size, checksum(file))
            for (path, table), file in zip(new.items(), files, strict=True)
        ]
        return self.ledger.commit(head, entry, changed, arrived, stored)

    def discard(self, paths: Iterable[str]) -> None:
        for path in paths:
            (self.warehouse / path).unlink(missing_ok=True)

    @property
    def _catalog(self) -> Path:
        return self._home / "catalog.db"

    @cached_property
    def mirror(self) -> "Mirror":
        from forge_dagster.store.iceberg import Mirror

        if not self._catalog.exists():
            self.ledger.forget_mirrors()
        return Mirror(self._catalog, self.warehouse, self.staging)

    def update_catalog(self, head: Head) -> None:
        """Bring each Iceberg table to the ledger's state: after a commit, a crash or a move of the project."""
        assert self.branch != CANDIDATE
        shown = self.ledger.mirrors() if self._catalog.exists() else {}
        for table in filterfalse(is_private, dict.fromkeys([*head.states, *shown])):
            state = head.states.get(table)
            shown_state, warehouse = shown.get(table, (None, str(self.warehouse)))
            moved = warehouse != str(self.warehouse)
            if state is None or moved:
                self.mirror.drop(table)
            if state is None or moved or state.id != shown_state:
                if state:
                    self.mirror.show(table, state, *self.ledger.origin(state.id))
                self.ledger.note_mirror(table, state, str(self.warehouse))


def _paths(head: Head) -> set[str]:
    return {path for state in head.states.values() for path in state.paths}
