"""`forge maintain`: merges small files, and removes those that no recorded state needs."""

import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from forge_dagster.engine.writer import Writer
from forge_dagster.run.reading import reader
from forge_dagster.run.workspace import Workspace
from forge_dagster.store.integrity import bad_files
from forge_dagster.store.records import PRODUCTION, Entry, Run, now
from forge_dagster.store.store import CANDIDATE, Store
from forge_dagster.tables import TableState, new_id

#: A table's file, perhaps as the copy that a move of the project called for. Nothing of another name is touched.
_TABLE_FILE = re.compile(r"[0-9a-f]{20}(-moved)?\.parquet")


@dataclass(frozen=True)
class MaintenanceReport:
    """`compacted` names the tables that now have fewer files. `skipped` ones have a damaged file."""

    compacted: tuple[str, ...]
    skipped: tuple[str, ...]
    removed_files: int
    removed_bytes: int


def maintain(workspace: Workspace, progress: Callable[[str], None]) -> MaintenanceReport:
    """Under production's lock, so that no build has a file that the ledger does not name yet."""
    production = workspace.on(PRODUCTION)
    store = production.store
    if not store.database.exists():
        return MaintenanceReport((), (), 0, 0)
    with store.locked(lambda: progress("waiting for a build")):
        workspace.on(CANDIDATE).store.clear()
        compacted, skipped = _compact(production, progress)
        store.update_catalog(store.ledger.head())
        progress("looking for files that nothing needs")
        tops = [top for top in store.warehouse.glob("*") if top.name not in ("deliveries", "branches")]
        sizes = _remove([*_unnamed(store, tops), *_expired(store, tops), *_old_code(store)])
        for folder in store.warehouse.glob("branches/*"):
            with suppress(Timeout), FileLock(store.folder / "branches" / folder.name / "lock", blocking=False):
                sizes += _remove(_unnamed(store, [folder]))
    return MaintenanceReport(tuple(compacted), tuple(skipped), len(sizes), sum(sizes))


def _compact(workspace: Workspace, progress: Callable[[str], None]) -> tuple[dict[str, TableState], list[str]]:
    """Rows and content versions stay, so nothing becomes stale. Damage would get a fresh checksum, and be hidden."""
    store, run = workspace.store, Run.start(None, False)
    head, compacted, skipped = store.ledger.head(), {}, []
    with reader(workspace, store.scratch) as engine:
        for table, state in head.states.items():
            if not Writer.can_compact(state):
                continue
            progress(f"compacting {table}")
            if any(bad_files(store, [table])):
                skipped.append(table)
                continue
            compacted[table] = replace(Writer(engine, table).compact(state, most_pieces=1), id=new_id())
    if compacted:
        store.ledger.start(run, head)
        entry = Entry(run.id, "forge.maintenance", "compacted", False, ", ".join(compacted), run.started_at, now())
        store.commit(head, entry, compacted)
    return compacted, skipped


def _unnamed(store: Store, folders: Iterable[Path]) -> Iterator[Path]:
    named = store.ledger.all_paths()
    for path in (path for folder in folders for path in folder.rglob("*.parquet")):
        original = path.with_name(path.name.replace("-moved", "")).relative_to(store.warehouse).as_posix()
        if _TABLE_FILE.fullmatch(path.name) and original not in named:
            yield path


def _expired(store: Store, folders: Iterable[Path]) -> Iterator[Path]:
    """Iceberg's own files of the snapshots that it no longer keeps. FORGE reads earlier states without them."""
    live = store.mirror.own_files()
    found = (path for folder in folders for path in folder.glob("*/metadata/*"))
    return (path for path in found if path.name.endswith((".avro", ".metadata.json")) and path.name not in live)


def _old_code(store: Store) -> Iterator[Path]:
    """A command that began before the last release or rollback may still be using the one before."""
    recent = {each.archive[:20] for each in store.ledger.releases()[-2:]}
    old = {each.archive[:20] for each in store.ledger.releases()} - recent
    return (folder for folder in store.cache.glob("code/*") if folder.name in old)


def _remove(paths: Iterable[Path]) -> list[int]:
    """Returns the size of each file."""
    sizes = []
    for path in list(paths):
        sizes += [each.stat().st_size for each in (path, *path.rglob("*")) if each.is_file()]
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    return sizes
