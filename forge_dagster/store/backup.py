"""`forge backup`: a copy of production's store that is whole at any moment, made beside running builds."""

from dataclasses import dataclass
from pathlib import Path

from forge_dagster.core.errors import ForgeError, InvalidError
from forge_dagster.store.ledger.ledger import Ledger
from forge_dagster.store.ledger.sqlite import SqliteDatabase
from forge_dagster.store.records import PRODUCTION
from forge_dagster.store.store import Store
from forge_dagster.store.transfer import copy_files, copy_ledger, files_to_copy
from forge_dagster.store.warehouse.base import Warehouse
from forge_dagster.store.warehouse.disk import fsync_paths

_MARK = "BACKUP"
_HOW = "A backup of a FORGE store. To restore it, put a copy of this folder in the project as .forge.\n"


@dataclass(frozen=True)
class BackupReport:
    """`copied` counts the files that the folder lacked, and `bytes` their size."""

    folder: str
    files: int
    copied: int
    bytes: int


def back_up(store: Store, folder: Path) -> BackupReport:
    """The ledger is read first and put in place last. A shared store gives an embedded one too."""
    _validate(store, folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARK).write_text(_HOW)
    (folder / ".gitignore").write_text("*\n")
    draft = folder / "ledger.next"
    draft.unlink(missing_ok=True)
    database = SqliteDatabase(draft)
    with store.database.snapshot() as rows, database.create() as connection:
        assert connection is not None
        copy_ledger(rows, connection)
    ledger = Ledger(database, PRODUCTION)
    for branch in ledger.branches():
        Ledger(database, branch.name).delete_branch()
    wanted = files_to_copy(ledger.files(), store.warehouse, ["."])
    copied = copy_files(store.warehouse, Warehouse(folder / "warehouse"), wanted, lambda _: None)
    fsync_paths([draft])
    draft.replace(folder / "ledger.db")
    fsync_paths([folder])
    return BackupReport(str(folder), len(wanted), *copied)


def _validate(store: Store, folder: Path) -> None:
    if not store.database.exists():
        raise ForgeError("Nothing has been built, so there is nothing to back up.")
    if folder.is_relative_to(store.folder) or folder.is_file():
        raise InvalidError(f"{folder} cannot hold a backup.", hint="Name a folder outside of .forge/.")
    # One that has been restored and built on has a lock.
    if folder.exists() and any(folder.iterdir()) and (not (folder / _MARK).exists() or (folder / "lock").exists()):
        raise InvalidError(f"{folder} holds something else than a backup.", hint="Name a new folder.")
    first = Ledger(SqliteDatabase(folder / "ledger.db"), PRODUCTION).first_run_id()
    if first not in (None, store.ledger.first_run_id()):
        raise InvalidError(f"{folder} holds the backup of another store.", hint="Name a new folder.")
