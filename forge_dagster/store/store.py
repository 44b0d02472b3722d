"""The only place where anything is committed: the folder .forge/, or the servers that forge.yaml names."""

import hashlib
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forge_dagster.core.digest import digest
from forge_dagster.core.errors import ForgeError, InvalidError, Location, OutageError
from forge_dagster.core.table_names import is_private
from forge_dagster.core.tables import TableState, new_id
from forge_dagster.store.ledger.database import Database
from forge_dagster.store.ledger.ledger import Head, Ledger, TableUpdates
from forge_dagster.store.ledger.sqlite import SqliteDatabase
from forge_dagster.store.records import PRODUCTION, Delivery, Entry, StoredFile
from forge_dagster.store.warehouse.base import Warehouse
from forge_dagster.store.warehouse.disk import LazyTempFolder
from forge_dagster.store.warehouse.s3 import S3

if TYPE_CHECKING:
    from pyiceberg.catalog import Catalog

    from forge_dagster.config.storage_settings import StorageSettings
    from forge_dagster.store.iceberg.mirror import IcebergMirror


#: The data branch on which a release is built. Git allows no such name.
RELEASE_CANDIDATE = ":release"
#: The ledger notes this after the place of each Iceberg table that is up to date. A table without it was written by an
#: older FORGE, or its last commit failed. It gets today's properties and file locations, and keeps its snapshots.
_REVISION = " (revision 2)"


class Store:
    """Production's, or a data branch's. A branch has its own lock, and writes only to its own folders.

    The candidate of a release is to become production, so it writes where that does, under that one's lock.
    """

    def __init__(self, root: Path, branch: str = PRODUCTION, site: "StorageSettings | None" = None) -> None:
        self.root, self.branch, self.settings = root, branch, site
        #: With a shared store, it holds only what can be made again.
        self.folder = (root / ".forge").resolve()
        label = f"{re.sub('[^A-Za-z0-9_]+', '-', branch)[:40]}-{digest(branch)[:8]}"
        #: Where in the warehouse its files go.
        self.branch_prefix = Path() if branch in (PRODUCTION, RELEASE_CANDIDATE) else Path("branches", label)
        self.branch_folder = self.folder / self.branch_prefix
        #: Holds nothing that outlives a build.
        self.scratch_folder = self.branch_folder / "scratch"
        self.cache_folder = self.folder / "cache"
        self.branch_cache_folder = self.branch_folder / "cache"
        self.downloads = LazyTempFolder()
        self.shared_settings = site.store if site else None
        self.s3 = S3(site.s3.endpoint, site.s3.region, site.s3.credentials) if site and site.s3 else None
        self.embedded_database = SqliteDatabase(self.folder / "ledger.db")
        self.database, self.warehouse = self._parts()
        self.ledger = Ledger(self.database, branch)
        #: By table, the id of a state that the catalog did not take under the present lock, and why.
        self._refused: dict[str, tuple[str | None, ForgeError]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process makes connections of its own."""
        return Store, (self.root, self.branch, self.settings)

    def _parts(self) -> tuple[Database, Warehouse]:
        if not self.shared_settings:
            return self.embedded_database, Warehouse(self.folder / "warehouse")
        from forge_dagster.store.ledger.postgres import PostgresDatabase
        from forge_dagster.store.warehouse.s3_warehouse import S3Warehouse

        place = self.shared_settings.warehouse
        warehouse = S3Warehouse(self.s3, place) if self.s3 and "://" in place else Warehouse(Path(place))
        return PostgresDatabase(self.shared_settings.ledger, warehouse.url), warehouse

    def on_branch(self, branch: str) -> "Store":
        return Store(self.root, branch, self.settings)

    def require_history_moved(self) -> None:
        """A shared store that is yet to be made must not pass for the history that this folder holds."""
        if self.shared_settings and self.embedded_database.exists() and not self.database.exists():
            message = f"The project's history is in {self.folder}, and {self.database.label} has none yet."
            raise InvalidError(message, hint="Run forge store move. To start afresh there, move that folder away.")

    def create(self) -> None:
        if not (self.folder / ".gitignore").exists():
            self.folder.mkdir(exist_ok=True)
            (self.folder / ".gitignore").write_text("*\n")
        if not self.database.exists():
            self.require_readable_warehouse()
            with self.database.create() as connection:
                if connection and any(self.warehouse.list_files()):
                    message = (
                        f"{self.warehouse.display_path('')} has files, but its ledger {self.database.label} is missing."
                    )
                    raise ForgeError(message, hint="Restore it from a backup, or move the files away to start afresh.")
        self.database.open()

    @contextmanager
    def locked(self, waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Be the only writer. It may be entered again."""
        self.create()
        self.branch_folder.mkdir(parents=True, exist_ok=True)
        name = self.branch_prefix.as_posix()
        if not self.database.try_lock(name):
            waiting()
            while not self.database.try_lock(name):
                time.sleep(0.1)
        try:
            self._refused.clear()
            for folder in (self.scratch_folder, self._drafts):
                shutil.rmtree(folder, ignore_errors=True)
            yield
        finally:
            self.database.unlock(name)

    def is_locked(self) -> bool:
        """Whether a build is running."""
        return self.database.is_locked(self.branch_prefix.as_posix())

    def clear_branch(self) -> None:
        """Remove all that is a branch's own, under its lock. It then sees production as that is now."""
        if self.branch != RELEASE_CANDIDATE:
            if self.shared_settings and self.ledger.mirrored_tables():
                self.mirror.drop_all()
            self.ledger.delete_branch()
            self.warehouse.remove_folder(self.branch_prefix.as_posix())
            shutil.rmtree(self.branch_cache_folder, ignore_errors=True)
            self.catalog_file.unlink(missing_ok=True)
        elif fork := self.ledger.fork_point():
            own, shared = (_paths(self.ledger.head(entry)) for entry in (None, fork.entry))
            self.ledger.delete_branch()
            self.discard_files(own - shared)

    def raw_file_path(self, sha256: str) -> str:
        """Where in the warehouse the raw zone keeps the bytes with this digest."""
        own = _place(self.branch_prefix, sha256)
        return own if not self.branch_prefix.parts or self.warehouse.size(own) is not None else _place(Path(), sha256)

    def fetch_raw_file(self, sha256: str) -> Path:
        """Those bytes on this machine."""
        return self.warehouse.fetch(self.raw_file_path(sha256))

    @property
    def _drafts(self) -> Path:
        return self.warehouse.folder / self.branch_prefix / "drafts"

    def add_raw_file(self, file: Path, is_whole: Callable[[], bool] = lambda: True) -> str | None:
        """Copy a file into the raw zone. Returns the digest of the copy, which is what FORGE then reads.

        If it turns out that the copy is not whole, nothing is kept.
        """
        self._drafts.mkdir(parents=True, exist_ok=True)
        draft, hashed = self._drafts / new_id(), hashlib.sha256()
        with file.open("rb") as source, draft.open("wb") as copy:
            while block := source.read(1 << 20):
                hashed.update(block)
                copy.write(block)
        if not is_whole():
            draft.unlink()
            return None
        self.warehouse.publish_as(draft, _place(self.branch_prefix, hashed.hexdigest()))
        return hashed.hexdigest()

    def add_raw_bytes(self, content: bytes) -> str:
        """It needs no lock."""
        path = _place(self.branch_prefix, sha256 := hashlib.sha256(content).hexdigest())
        draft = (self.warehouse.folder / path).with_name(new_id())
        draft.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content)
        self.warehouse.publish_as(draft, path)
        return sha256

    def commit(self, head: Head, entry: Entry, tables: TableUpdates, arrived: Sequence[Delivery] = ()) -> Entry:
        """Publish the states that differ from the head's. Files are safe before the ledger names them."""
        changed = {table: state for table, state in tables.items() if state != head.states.get(table)}
        known = _paths(head)
        new = {path: table for table, state in changed.items() if state for path in state.paths - known}
        try:
            _require_storable(head, changed)
        except ForgeError:
            self.discard_files(new)
            raise
        stored = [StoredFile(new[path], path, *stamp) for path, stamp in self.warehouse.publish(new).items()]
        return self.ledger.commit(head, entry, changed, arrived, stored)

    def discard_files(self, paths: Iterable[str]) -> None:
        """Of files that the ledger does not name. What an outage leaves is for `forge maintain`."""
        with suppress(OutageError):
            self.warehouse.remove(paths)

    @property
    def catalog_file(self) -> Path:
        return self.branch_folder / "catalog.db"

    @property
    def _lacks_catalog(self) -> bool:
        return not self.shared_settings and not self.catalog_file.exists()

    @cached_property
    def mirror(self) -> "IcebergMirror":
        from forge_dagster.store.iceberg.catalogs import catalog_config_for
        from forge_dagster.store.iceberg.mirror import IcebergMirror

        if self._lacks_catalog:
            self.ledger.clear_mirrored_tables()
        return IcebergMirror(catalog_config_for(self), self.warehouse)

    def update_catalog(self, head: Head) -> dict[str, ForgeError]:
        """Bring each Iceberg table to the ledger's state: after a commit, a crash, or a move of project or catalog.

        Returns the error of each table that could not be updated. Such a table holds up no other, and is tried again
        under the next lock or with its next state. Raises only if the catalog as a whole cannot be used.
        """
        assert self.branch != RELEASE_CANDIDATE
        errors = {}
        for table, written_for in self.tables_behind(head).items():
            if error := self._update_table(table, head.states.get(table), written_for):
                errors[table] = error
        return errors

    def tables_behind(self, head: Head) -> dict[str, str]:
        """The tables that the catalog has yet to update or drop, each with the place that it was last written for.

        It reads the ledger alone.
        """
        shown = {} if self._lacks_catalog else self.ledger.mirrored_tables()
        behind = {}
        # Those that have left go first, since a catalog may ignore case.
        for table in filterfalse(is_private, [*(name for name in shown if name not in head.states), *head.states]):
            state = head.states.get(table)
            if state is None or shown.get(table) != (state.id, self._catalog_place + _REVISION):
                behind[table] = shown.get(table, (None, self._catalog_place))[1]
        return behind

    def catalog_for_readers(self) -> "Catalog":
        """The catalog, brought up to date unless a build is running. It refuses to load a table that is behind."""
        errors = {}
        if not self.is_locked():
            with self.locked():
                self.ledger.create_branch()
                errors = self.update_catalog(self.ledger.head())
        return self.mirror.catalog_for_readers(errors, self._tables_in_doubt)

    def _tables_in_doubt(self) -> dict[str, str]:
        """The tables whose last Iceberg commit is not noted as done, each with the id of the state it should show."""
        return {
            table: state
            for table, (state, place) in self.ledger.mirrored_tables().items()
            if not place.endswith(_REVISION)
        }

    @property
    def _catalog_place(self) -> str:
        """The warehouse and catalog that Iceberg tables are written for. When it changes, they are written anew."""
        rest = self.shared_settings and self.shared_settings.catalog
        location = self.warehouse.location
        return f"{location} {rest.url} {rest.warehouse} {rest.prefix}" if rest else location

    def catalog_warnings(self) -> list[str]:
        """What to say, before the catalog is updated, about a warehouse whose path Iceberg readers misread."""
        url, location = self.warehouse.url, self.warehouse.location
        if self._is_cut_off_by_readers:
            hint = "Run forge backup, and move that to a warehouse with another name."
            return [f"Other Iceberg readers cannot read {url}, since they take # for the end of an address. {hint}"]
        if url != location and any(place.startswith(url) for _, place in self.ledger.mirrored_tables().values()):
            return [f"The Iceberg tables are written anew with plain paths, since other readers misread {url}."]
        return []

    @property
    def _is_cut_off_by_readers(self) -> bool:
        """An address on S3 has no spelling of # that Iceberg's readers agree on."""
        has_own_locations = self.shared_settings and self.shared_settings.catalog
        return self.warehouse.url.startswith("s3://") and "#" in self.warehouse.url and not has_own_locations

    def require_readable_warehouse(self) -> None:
        """Refuse to start a store that other engines could not read."""
        if self._is_cut_off_by_readers:
            message = (
                f"Other Iceberg readers could not read {self.warehouse.url}: they take # for the end of an address."
            )
            raise InvalidError(message, Location("forge.yaml"), "Name a warehouse without #.")

    def _update_table(self, table: str, state: TableState | None, written_for: str) -> ForgeError | None:
        state_id = state.id if state else None
        if table in self._refused and self._refused[table][0] == state_id:
            return self._refused[table][1]
        mirror, origin = self.mirror, state and self.ledger.origin_of_state(state.id)
        has_moved = written_for.removesuffix(_REVISION) != self._catalog_place
        try:
            if state is None or has_moved:
                mirror.drop(table)
            if state and origin:
                mirror.update_table(table, state, *origin)
        except OutageError:
            raise
        except ForgeError as error:
            self._refused[table] = state_id, error
            if state and not has_moved:
                # The table may exist by now, and has to be dropped if its dataset leaves the project.
                self.ledger.record_mirrored_table(table, state, self._catalog_place)
            return error
        self.ledger.record_mirrored_table(table, state, self._catalog_place + _REVISION)
        return None

    def update_catalog_or_warn(self) -> list[str]:
        """The same where the ledger has moved for good, so that a catalog that cannot follow is only a warning."""
        try:
            return [str(error) for error in self.update_catalog(self.ledger.head()).values()]
        except ForgeError as error:
            return [str(error)]


def _require_storable(head: Head, changed: TableUpdates) -> None:
    """Refuse new columns that Iceberg cannot hold. Those that a table has already are not looked at again."""
    for table, state in changed.items():
        previous = head.states.get(table)
        if state and not is_private(table) and (previous is None or previous.fields != state.fields):
            from forge_dagster.store.column_limits import require_storable

            require_storable(state.columns)


def _place(folder: Path, sha256: str) -> str:
    return (folder / "deliveries" / sha256[:2] / sha256).as_posix()


def _paths(head: Head) -> set[str]:
    return {path for state in head.states.values() for path in state.paths}
