"""`forge backup`: copies production's store to a folder, while builds may keep running.

The ledger is read first and put in place last. So the folder holds a consistent store at every moment, even if the
backup is interrupted. The backup of a shared store is an embedded one.
"""

from dataclasses import dataclass
from pathlib import Path

from forge_dagster.core.errors import ForgeError, InvalidError
from forge_dagster.store.ledger.fetches import FetchLog
from forge_dagster.store.ledger.ledger import Ledger
from forge_dagster.store.ledger.sqlite import SqliteDatabase
from forge_dagster.store.readers import reading
from forge_dagster.store.records import PRODUCTION
from forge_dagster.store.store import Store
from forge_dagster.store.transfer import copy_files, copy_ledger, files_to_copy
from forge_dagster.store.warehouse.base import Warehouse
from forge_dagster.store.warehouse.disk import fsync_paths

_MARKER_FILE = "BACKUP"
_MARKER_TEXT = "A backup of a FORGE store. To restore it, put a copy of this folder in the project as .forge.\n"


@dataclass(frozen=True)
class BackupReport:
    """The result of a backup."""

    folder: str
    #: How many warehouse files the backup holds.
    files: int
    #: How many of them the folder did not have yet.
    copied: int
    #: The size of the copied files.
    bytes: int


def back_up(store: Store, folder: Path) -> BackupReport:
    """Copy a store to a folder, or bring an earlier backup there up to date. Data branches are left out."""
    _validate_target(store, folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARKER_FILE).write_text(_MARKER_TEXT)
    (folder / ".gitignore").write_text("*\n")

    next_ledger = folder / "ledger.next"
    with reading(store):
        ledger = _copy_production_ledger(store, next_ledger)
        files = files_to_copy(ledger.files(), store.warehouse, ["."])
        copied = copy_files(store.warehouse, Warehouse(folder / "warehouse"), files, lambda _: None)

    fsync_paths([next_ledger])
    next_ledger.replace(folder / "ledger.db")
    fsync_paths([folder])
    if store.erasures.all():
        # The copy has kept what an erasure has removed here.
        copy = Warehouse(folder / "warehouse")
        copy.remove([path for path, _ in copy.list_files() if path not in files])
    return BackupReport(str(folder), len(files), copied.files, copied.bytes)


def _copy_production_ledger(store: Store, target: Path) -> Ledger:
    target.unlink(missing_ok=True)
    database = SqliteDatabase(target)
    with store.database.snapshot() as snapshot, database.create() as connection:
        assert connection is not None
        copy_ledger(snapshot, connection)
    ledger = Ledger(database, PRODUCTION)
    for branch in ledger.branches():
        Ledger(database, branch.name).delete_branch()
        FetchLog(database, branch.name).delete_branch()
    database.wipe_free_space()
    return ledger


def _validate_target(store: Store, folder: Path) -> None:
    """Raise unless the folder is new, empty, or an earlier backup of this store."""
    if not store.database.exists():
        raise ForgeError("Nothing has been built, so there is nothing to back up.")
    if folder.is_relative_to(store.folder) or folder.is_file():
        raise InvalidError(f"{folder} cannot hold a backup.", hint="Name a folder outside of .forge/.")
    has_content = folder.exists() and any(folder.iterdir())
    # A backup that has been restored and built on has a lock file. It is a live store now.
    is_backup = (folder / _MARKER_FILE).exists() and not (folder / "lock").exists()
    if has_content and not is_backup:
        raise InvalidError(f"{folder} holds something else than a backup.", hint="Name a new folder.")
    first_run = Ledger(SqliteDatabase(folder / "ledger.db"), PRODUCTION).first_run_id()
    if first_run not in (None, store.ledger.first_run_id()):
        raise InvalidError(f"{folder} holds the backup of another store.", hint="Name a new folder.")
