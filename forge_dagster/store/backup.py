"""`forge backup`: a copy of production's store that is whole at any moment, made beside running builds."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from forge_dagster.digest import file_digest
from forge_dagster.errors import ForgeError, InvalidError
from forge_dagster.store.database import Database
from forge_dagster.store.disk import checksum, flush, folders_of
from forge_dagster.store.ledger import Ledger
from forge_dagster.store.records import PRODUCTION, StoredFile
from forge_dagster.store.store import Store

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
    """The ledger is read first and put in place last. Files never change, so those that the folder has are skipped."""
    _vet(store, folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARK).write_text(_HOW)
    (folder / ".gitignore").write_text("*\n")
    draft = folder / "ledger.new"
    store.database.copy_to(draft)
    database = Database(draft)
    ledger = Ledger(database, PRODUCTION)
    for branch in ledger.branches():
        Ledger(database, branch.name).forget()
    wanted: dict[Path, StoredFile | None] = {Path(file.path): file for file in ledger.files()}
    wanted |= {path.relative_to(store.warehouse): None for path in store.kept_files()}
    lacking = [path for path, file in wanted.items() if not _has(folder / "warehouse" / path, file)]
    size = sum(_copy(store.warehouse / path, folder / "warehouse" / path, wanted[path]) for path in lacking)
    flush([draft, *folders_of((folder / "warehouse" / path for path in lacking), folder)])
    draft.replace(folder / "ledger.db")
    flush([folder])
    return BackupReport(str(folder), len(wanted), len(lacking), size)


def _vet(store: Store, folder: Path) -> None:
    if not store.database.exists():
        raise ForgeError("Nothing has been built, so there is nothing to back up.")
    if folder.is_relative_to(store.folder) or folder.is_file():
        raise InvalidError(f"{folder} cannot hold a backup.", hint="Name a folder outside of .forge/.")
    # One that has been restored and built on has a lock.
    if folder.exists() and any(folder.iterdir()) and (not (folder / _MARK).exists() or (folder / "lock").exists()):
        raise InvalidError(f"{folder} holds something else than a backup.", hint="Name a new folder.")
    first = Ledger(Database(folder / "ledger.db"), PRODUCTION).first_run()
    if first not in (None, store.ledger.first_run()):
        raise InvalidError(f"{folder} holds the backup of another store.", hint="Name a new folder.")


def _has(copy: Path, file: StoredFile | None) -> bool:
    return copy.is_file() and (file is None or copy.stat().st_size == file.size)


def _copy(source: Path, target: Path, file: StoredFile | None) -> int:
    """A damaged file must not pass for a backup."""
    draft = target.with_name(f"{target.name}.new")
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_file():
        shutil.copyfile(source, draft)
    if not source.is_file() or not (checksum(draft) == file.crc32 if file else file_digest(draft) == source.name):
        draft.unlink(missing_ok=True)
        raise ForgeError(f"{source} is missing or damaged, so the backup stays as it was.", hint="Run forge verify.")
    flush([draft])
    draft.replace(target)
    return target.stat().st_size
