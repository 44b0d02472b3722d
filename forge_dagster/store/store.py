"""The store: the only place where anything is committed. It is the folder .forge/, or the servers in forge.yaml.

A build takes the lock, writes its files into the warehouse, and calls `Store.commit`. That makes the files durable and
then appends one ledger entry. `Store.update_catalog` afterwards brings the Iceberg catalog up to the ledger. A crash
before the entry leaves only unused files, and a crash after it leaves a catalog that the next build updates.
"""

import hashlib
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forge_dagster.core.caching import cached_property
from forge_dagster.core.digest import digest
from forge_dagster.core.errors import ErrorCode, ForgeError, InvalidError, Location, OutageError
from forge_dagster.core.table_names import is_private
from forge_dagster.core.tables import TableState, new_id
from forge_dagster.store.catalog_tables import CatalogTable, address_path, catalog_tables
from forge_dagster.store.ledger.database import Database
from forge_dagster.store.ledger.erasures import ErasureLog
from forge_dagster.store.ledger.fetches import FetchLog
from forge_dagster.store.ledger.ledger import Head, Ledger, TableUpdates
from forge_dagster.store.ledger.postgres import PostgresDatabase
from forge_dagster.store.ledger.sqlite import SqliteDatabase
from forge_dagster.store.ledger.tokens import TokenTable
from forge_dagster.store.records import PRODUCTION, Delivery, Entry, Fetch, StoredFile
from forge_dagster.store.warehouse.base import Warehouse
from forge_dagster.store.warehouse.disk import LazyTempFolder
from forge_dagster.store.warehouse.s3 import S3
from forge_dagster.store.warehouse.s3_warehouse import S3Warehouse

if TYPE_CHECKING:
    from pyiceberg.catalog import Catalog

    from forge_dagster.config.storage_settings import StorageSettings
    from forge_dagster.store.iceberg.mirror import IcebergMirror


#: The data branch on which a release is built. Git allows no such name.
RELEASE_CANDIDATE = ":release"
#: The ledger records this after the catalog address of each Iceberg table that is up to date. A table without it was
#: written by an older FORGE, or its last commit failed. It gets today's properties and file locations, and keeps its
#: snapshots.
_REVISION = " (revision 2)"


class Store:
    """The ledger, the warehouse and the Iceberg catalog, as production or one data branch sees them.

    A data branch has its own lock, and writes only to its own folders. The release candidate is the exception: it is
    to become production, so it uses production's folders and lock.
    """

    def __init__(self, root: Path, branch: str = PRODUCTION, settings: "StorageSettings | None" = None) -> None:
        self.root = root
        self.branch = branch
        self.settings = settings
        #: The project's .forge/. With a shared store, it holds only what can be made again.
        self.folder = (root / ".forge").resolve()
        #: The branch's folder, relative to the warehouse and to `folder`. Production's is empty.
        self.branch_prefix = _branch_prefix(branch)
        self.branch_folder = self.folder / self.branch_prefix
        #: For files that do not outlive a build.
        self.scratch_folder = self.branch_folder / "scratch"
        self.cache_folder = self.folder / "cache"
        self.branch_cache_folder = self.branch_folder / "cache"
        self.catalog_file = self.branch_folder / "catalog.db"
        #: For local copies of landing files on S3.
        self.downloads = LazyTempFolder()

        #: The setting `store` in forge.yaml, or None for an embedded store.
        self.shared_settings = settings.store if settings else None
        s3 = settings.s3 if settings else None
        self.s3 = S3(s3.endpoint, s3.region, s3.credentials) if s3 else None
        #: The SQLite ledger in `folder`. It is the same as `database` unless the store is shared.
        self.embedded_database = SqliteDatabase(self.folder / "ledger.db")
        self.database, self.warehouse = self._database_and_warehouse()
        self.ledger = Ledger(self.database, branch)
        self.fetches = FetchLog(self.database, branch)
        self.tokens = TokenTable(self.database)
        self.erasures = ErasureLog(self.database)
        self._lock_depth = 0
        #: By table: the id of a state that the catalog did not take since the lock was taken, and the error.
        self._catalog_failures: dict[str, tuple[str | None, ForgeError]] = {}
        #: The ledger's `mirrored_tables`, once read under the lock. Only the holder of the lock changes them.
        self._mirrored: dict[str, tuple[str, str]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the arguments, so that another process makes connections of its own."""
        return Store, (self.root, self.branch, self.settings)

    def with_ledger(self, ledger: Ledger) -> "Store":
        """Return this store with another view of its ledger. They share their connections."""
        store = object.__new__(Store)
        vars(store).update(vars(self), ledger=ledger)
        return store

    def _database_and_warehouse(self) -> tuple[Database, Warehouse]:
        if not self.shared_settings:
            return self.embedded_database, Warehouse(self.folder / "warehouse")
        address = self.shared_settings.warehouse
        warehouse = S3Warehouse(self.s3, address) if self.s3 and "://" in address else Warehouse(Path(address))
        return PostgresDatabase(self.shared_settings.ledger, warehouse.url), warehouse

    def on_branch(self, branch: str) -> "Store":
        """Return the same store as another data branch, or production, sees it."""
        return Store(self.root, branch, self.settings)

    # Creating, locking and committing

    def require_history_moved(self) -> None:
        """Raise if forge.yaml names a shared store that does not exist yet, while .forge/ holds a history."""
        if self.shared_settings and self.embedded_database.exists() and not self.database.exists():
            message = f"The project's history is in {self.folder}, and {self.database.label} has none yet."
            raise InvalidError(message, hint="Run forge store move. To start afresh there, move that folder away.")

    def create(self) -> None:
        """Create the store unless it exists, and open its ledger."""
        if not (self.folder / ".gitignore").exists():
            self.folder.mkdir(exist_ok=True)
            (self.folder / ".gitignore").write_text("*\n")
        if not self.database.exists():
            self.require_readable_warehouse()
            with self.database.create() as connection:
                if connection and any(self.warehouse.list_files()):
                    warehouse = self.warehouse.display_path("")
                    raise ForgeError(
                        f"{warehouse} has files, but its ledger {self.database.label} is missing.",
                        hint="Restore it from a backup, or move the files away to start afresh.",
                        code=ErrorCode.DAMAGED_STORE,
                    )
        self.database.open()

    @contextmanager
    def locked(self, waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Hold the branch's build lock for the block. The holder may enter it again.

        Args:
            waiting: Called once if another process holds the lock, before this one waits for it.
        """
        self.create()
        self.branch_folder.mkdir(parents=True, exist_ok=True)
        self._wait_for_lock(self._lock_name, waiting)
        self._lock_depth += 1
        try:
            self._catalog_failures.clear()
            self._mirrored = None
            for folder in (self.scratch_folder, self._incoming_folder):
                shutil.rmtree(folder, ignore_errors=True)
            yield
        finally:
            self._mirrored = None
            self._lock_depth -= 1
            self.database.unlock(self._lock_name)

    def _wait_for_lock(self, name: str, waiting: Callable[[], None]) -> None:
        if not self.database.try_lock(name):
            waiting()
            while not self.database.try_lock(name):
                time.sleep(0.1)

    def is_locked_here(self) -> bool:
        """Return whether the caller is within `locked`."""
        return self._lock_depth > 0

    def is_locked(self) -> bool:
        """Return whether a build is running on this branch."""
        return self.database.is_locked(self._lock_name)

    @property
    def _lock_name(self) -> str:
        return self.branch_prefix.as_posix()

    def commit(self, head: Head, entry: Entry, tables: TableUpdates, arrived: Sequence[Delivery] = ()) -> Entry:
        """Publish an entry with those of its table states that differ from the head's, and advance the head.

        New files are made durable before the ledger names them. Returns the entry with its id.
        """
        changed = {table: state for table, state in tables.items() if state != head.states.get(table)}
        known_paths = _file_paths(head)
        table_by_path = {path: table for table, state in changed.items() if state for path in state.paths - known_paths}
        try:
            _require_storable(head, changed)
        except ForgeError:
            self.discard_files(table_by_path)
            raise
        checksums = self.warehouse.publish(table_by_path)
        files = [StoredFile(table_by_path[path], path, size, crc32) for path, (size, crc32) in checksums.items()]
        return self.ledger.commit(head, entry, changed, arrived, files)

    def discard_files(self, paths: Iterable[str]) -> None:
        """Delete staged files that the ledger does not name. In an outage they are left for `forge maintain`."""
        with suppress(OutageError):
            self.warehouse.remove(paths)

    @contextmanager
    def locked_with_branches(self, progress: Callable[[str], None]) -> Iterator[list["Store"]]:
        """Keep out every build, of production and of all data branches. Yield the stores of those branches."""
        with ExitStack() as locks:
            locks.enter_context(self.locked(lambda: progress("waiting for a build")))
            self.on_branch(RELEASE_CANDIDATE).clear_branch()
            branches = [self.on_branch(branch.name) for branch in self.ledger.branches()]
            for branch in branches:
                locks.enter_context(branch.locked(lambda: progress("waiting for a build of a branch")))
            yield branches

    def clear_branch(self) -> None:
        """Delete this branch's own entries and files, so that it sees production as it is now. Needs the lock."""
        if self.branch == RELEASE_CANDIDATE:
            self._clear_release_candidate()
            return
        if self.shared_settings and self.ledger.mirrored_tables():
            self.mirror.drop_all()
        self.ledger.delete_branch()
        self._mirrored = None
        self.warehouse.remove_folder(self.branch_prefix.as_posix())
        shutil.rmtree(self.branch_cache_folder, ignore_errors=True)
        self.catalog_file.unlink(missing_ok=True)

    def forget_catalog(self) -> None:
        """Delete this data branch's Iceberg tables with all of their metadata. Needs the lock."""
        if self.shared_settings and self.ledger.mirrored_tables():
            self.mirror.drop_all()
        self.ledger.clear_mirrored_tables()
        self._mirrored = None
        self.catalog_file.unlink(missing_ok=True)
        paths = (path for path, _ in self.warehouse.list_files(self.branch_prefix.as_posix()))
        self.warehouse.remove([path for path in paths if path.rpartition("/")[0].endswith("/metadata")])

    def _clear_release_candidate(self) -> None:
        """Delete the candidate's files one by one, since they lie among production's."""
        if fork := self.ledger.fork_point():
            own_paths = _file_paths(self.ledger.head()) - _file_paths(self.ledger.head(fork.entry))
            self.ledger.delete_branch()
            self.discard_files(own_paths)

    # The raw zone: deliveries and other bytes, each stored under its SHA-256

    def raw_file_path(self, sha256: str) -> str:
        """Return the warehouse path of a raw-zone file: the branch's own if it has one, and else production's."""
        own_path = _raw_zone_path(self.branch_prefix, sha256)
        if not self.branch_prefix.parts or self.warehouse.size(own_path) is not None:
            return own_path
        return _raw_zone_path(Path(), sha256)

    def own_raw_file_path(self, sha256: str) -> str:
        """Return the warehouse path at which this branch adds a file to the raw zone."""
        return _raw_zone_path(self.branch_prefix, sha256)

    def fetch_raw_file(self, sha256: str) -> Path:
        """Return the local path of a raw-zone file, after downloading it if needed."""
        return self.warehouse.fetch(self.raw_file_path(sha256))

    def fetch_delivery(self, delivery: Delivery) -> Path:
        """Return the local path of what the raw zone keeps of a delivery."""
        assert delivery.kept_sha256 is not None
        return self.fetch_raw_file(delivery.kept_sha256)

    def add_raw_file(self, file: Path, is_whole: Callable[[], bool] = lambda: True) -> str | None:
        """Copy a file into the raw zone, and return the SHA-256 of the copy, which is what FORGE then reads.

        Args:
            is_whole: Called after copying, to ask whether the file has stayed unchanged meanwhile. If not, nothing is
                added and None is returned.
        """
        if file == self.warehouse.folder / _raw_zone_path(Path(), file.name):
            # A fetch has put it there.
            return file.name
        self._incoming_folder.mkdir(parents=True, exist_ok=True)
        temporary, sha256 = self._incoming_folder / new_id(), hashlib.sha256()
        with file.open("rb") as source, temporary.open("wb") as copy:
            while block := source.read(1 << 20):
                sha256.update(block)
                copy.write(block)
        if not is_whole():
            temporary.unlink()
            return None
        self.warehouse.publish_as(temporary, _raw_zone_path(self.branch_prefix, sha256.hexdigest()))
        return sha256.hexdigest()

    def add_raw_bytes(self, content: bytes) -> str:
        """Store bytes in the raw zone, and return their SHA-256. Unlike `add_raw_file`, this needs no lock."""
        sha256 = hashlib.sha256(content).hexdigest()
        path = _raw_zone_path(self.branch_prefix, sha256)
        temporary = (self.warehouse.folder / path).with_name(new_id())
        temporary.parent.mkdir(parents=True, exist_ok=True)
        temporary.write_bytes(content)
        self.warehouse.publish_as(temporary, path)
        return sha256

    @property
    def _incoming_folder(self) -> Path:
        """Where a file lies while it is copied into the raw zone. It is emptied whenever the lock is taken."""
        return self.warehouse.folder / self.branch_prefix / "drafts"

    # Fetches

    @contextmanager
    def fetching(self, source: str, waiting: Callable[[], None]) -> Iterator[Path]:
        """Hold the lock for fetching a source on this branch, and yield a folder for temporary files. Builds go on."""
        self.create()
        name = (Path("fetching", source.lower()) / self.branch_prefix).as_posix()
        (self.folder / name).mkdir(parents=True, exist_ok=True)
        self._wait_for_lock(name, waiting)
        folder = self.warehouse.folder / name / "drafts"
        try:
            # A fetch that was killed has left its files.
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            self.database.unlock(name)

    def fetched_file_path(self, fetch: Fetch) -> str:
        """Return the warehouse path of a fetch's file."""
        assert fetch.sha256 is not None
        return _raw_zone_path(_fetch_prefix(fetch.branch), fetch.sha256)

    @property
    def fetch_prefix(self) -> Path:
        return _fetch_prefix(self.branch)

    def delete_fetches(self) -> None:
        """Delete this data branch's own fetches and their files."""
        self.fetches.delete_branch()
        self.warehouse.remove_folder(self.fetch_prefix.as_posix())

    # Keeping the Iceberg catalog up to date

    @cached_property
    def mirror(self) -> "IcebergMirror":
        # Imported on use, so that a build with nothing to do does not import Pydantic or DuckDB.
        from forge_dagster.store.iceberg.catalogs import catalog_config_for
        from forge_dagster.store.iceberg.mirror import IcebergMirror

        if self._is_catalog_file_missing:
            self.ledger.clear_mirrored_tables()
            self._mirrored = None
        config = catalog_config_for(
            self.warehouse, self.branch_prefix, self.catalog_file, self.shared_settings, self.s3
        )
        return IcebergMirror(config, self.warehouse)

    def has_catalog(self) -> bool:
        """Return whether builds have to update a catalog. A data branch has none until somebody asks for it."""
        return self.branch == PRODUCTION or bool(self._mirrored or self.ledger.mirrored_tables())

    def address_of(self, table: str) -> str:
        """Return the path or URL at which other engines open a table without the catalog."""
        return self.warehouse.display_path((self.branch_prefix / address_path(table)).as_posix())

    def check_addresses(self) -> None:
        """Have the next update write each address that is lost, or shows another state than the ledger has noted.

        This reads every address, which a build does not. Needs the lock.
        """
        mirror = self.mirror
        tables = catalog_tables(self.ledger.head().states)
        for name, (state_id, written_for) in self.ledger.mirrored_tables().items():
            if name in tables and mirror.state_at_address(name) != state_id:
                self._record_mirrored(name, tables[name].state, written_for.removesuffix(_REVISION))

    def update_catalog(self, head: Head) -> dict[str, ForgeError]:
        """Bring each Iceberg table to the ledger's state: after a commit, a crash, or a move of project or catalog.

        Returns the error of each table that could not be updated. Such a table holds up no other, and is tried again
        under the next lock or with its next state. Raises only if the catalog as a whole cannot be used. Needs the
        lock.
        """
        assert self.branch != RELEASE_CANDIDATE
        if self._mirrored is None:
            self._mirrored = self.ledger.mirrored_tables()
        errors, behind = {}, self.tables_behind(head)
        tables = catalog_tables(head.states) if behind else {}
        for table, written_for in behind.items():
            if error := self._update_iceberg_table(head, table, tables.get(table), written_for):
                errors[table] = error
        return errors

    def update_catalog_or_warn(self, prepare: Callable[[Head], list[str]] = lambda _: []) -> list[str]:
        """Update the catalog and return every error as a warning. For commands that have already taken effect.

        Args:
            prepare: Called first. It may publish more tables, and returns its own warnings.
        """
        try:
            head = self.ledger.head()
            warnings = prepare(head)
            return warnings + [str(error) for error in self.update_catalog(head).values()]
        except ForgeError as error:
            return [str(error)]

    def tables_behind(self, head: Head) -> dict[str, str]:
        """Return the tables that the catalog has yet to update or drop. This reads the ledger alone.

        Each comes with the catalog address that it was last written for.
        """
        if self._is_catalog_file_missing:
            mirrored = {}
        else:
            mirrored = self.ledger.mirrored_tables() if self._mirrored is None else self._mirrored
        address = self._catalog_address
        # Removed tables go first, since a catalog may ignore case.
        stored = {name: table.state for name, table in catalog_tables(head.states).items()}
        removed = [table for table in mirrored if table not in stored]
        behind = {}
        for table in [*removed, *stored]:
            state = stored.get(table)
            mirrored_id, written_for = mirrored.get(table, (None, address))
            is_current = state is not None and (mirrored_id, written_for) == (state.id, address + _REVISION)
            if not is_current:
                behind[table] = written_for
        return behind

    def catalog_for_readers(self, errors: Mapping[str, ForgeError]) -> "Catalog":
        """Return the catalog. It refuses to load a table that is behind, such as those in `errors`."""
        return self.mirror.catalog_for_readers(errors, self._unconfirmed_tables)

    def catalog_warnings(self) -> list[str]:
        """Return warnings about a warehouse whose address Iceberg readers misread. Call it before `update_catalog`."""
        url = self.warehouse.url
        if self._has_unreadable_url:
            hint = "Run forge backup, and move that to a warehouse with another name."
            return [f"Other Iceberg readers cannot read {url}, since they take # for the end of an address. {hint}"]
        if url != self.warehouse.location:
            addresses = (address for _, address in self.ledger.mirrored_tables().values())
            if any(address.startswith(url) for address in addresses):
                return [f"The Iceberg tables are written anew with plain paths, since other readers misread {url}."]
        return []

    def require_readable_warehouse(self) -> None:
        """Refuse to start a store that other engines could not read."""
        if self._has_unreadable_url:
            raise InvalidError(
                f"Other Iceberg readers could not read {self.warehouse.url}: they take # for the end of an address.",
                Location("forge.yaml"),
                "Name a warehouse without #.",
                code=ErrorCode.INVALID_SETTING,
            )

    def _update_iceberg_table(
        self, head: Head, table: str, shown: CatalogTable | None, written_for: str
    ) -> ForgeError | None:
        """Update one Iceberg table, or drop it if `shown` is None. Returns the error if only this table is at fault."""
        state = shown.state if shown else None
        state_id = state.id if state else None
        if table in self._catalog_failures:
            failed_id, earlier_error = self._catalog_failures[table]
            if failed_id == state_id:
                return earlier_error
        mirror = self.mirror
        origin = self.ledger.origin_of_state(head.states[shown.owner].id) if shown else None
        has_moved = written_for.removesuffix(_REVISION) != self._catalog_address
        try:
            if state is None or has_moved:
                mirror.drop(table, keep_address=state is not None)
            if state and origin:
                mirror.update_table(table, state, *origin)
        except OutageError:
            raise
        except ForgeError as error:
            self._catalog_failures[table] = state_id, error
            if state and not has_moved:
                # The table may exist by now, and has to be dropped if its dataset leaves the project.
                self._record_mirrored(table, state, self._catalog_address)
            return error
        self._record_mirrored(table, state, self._catalog_address + _REVISION)
        return None

    def _record_mirrored(self, table: str, state: TableState | None, address: str) -> None:
        self.ledger.record_mirrored_table(table, state, address)
        if self._mirrored is not None:
            self._mirrored.pop(table, None)
            if state:
                self._mirrored[table] = state.id, address

    def _unconfirmed_tables(self) -> dict[str, str]:
        """Return the tables whose last Iceberg commit may have failed, each with the id of the state it should show."""
        mirrored = self.ledger.mirrored_tables()
        return {table: state_id for table, (state_id, address) in mirrored.items() if not address.endswith(_REVISION)}

    @property
    def _catalog_address(self) -> str:
        """The warehouse and catalog that Iceberg tables are written for. When it changes, they are written again."""
        rest = self.shared_settings and self.shared_settings.catalog
        location = self.warehouse.location
        return f"{location} {rest.url} {rest.warehouse} {rest.prefix}" if rest else location

    @property
    def _is_catalog_file_missing(self) -> bool:
        return not self.shared_settings and not self.catalog_file.exists()

    @property
    def _has_unreadable_url(self) -> bool:
        """Whether the metadata would hold S3 URLs with a #, which has no spelling that all readers agree on."""
        has_rest_catalog = self.shared_settings and self.shared_settings.catalog
        return self.warehouse.url.startswith("s3://") and "#" in self.warehouse.url and not has_rest_catalog


def _branch_prefix(branch: str) -> Path:
    if branch in (PRODUCTION, RELEASE_CANDIDATE):
        return Path()
    readable_name = re.sub("[^A-Za-z0-9_]+", "-", branch)[:40]
    return Path("branches", f"{readable_name}-{digest(branch)[:8]}")


def _fetch_prefix(branch: str) -> Path:
    """Return where a branch keeps what it has fetched. That outlasts its own folder, which a diff may empty."""
    return Path() if branch == PRODUCTION else "fetched" / _branch_prefix(branch)


def _raw_zone_path(branch_prefix: Path, sha256: str) -> str:
    return (branch_prefix / "deliveries" / sha256[:2] / sha256).as_posix()


def _file_paths(head: Head) -> set[str]:
    return {path for state in head.states.values() for path in state.paths}


def _require_storable(head: Head, changed: TableUpdates) -> None:
    """Refuse new columns that Iceberg cannot hold. A table whose columns stay the same is not checked again."""
    for table, state in changed.items():
        previous = head.states.get(table)
        if state and not is_private(table) and (previous is None or previous.fields != state.fields):
            # Imported on use, so that a build with nothing to do does not import DuckDB.
            from forge_dagster.store.column_limits import require_storable

            require_storable(state.columns)
