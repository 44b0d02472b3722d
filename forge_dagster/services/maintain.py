"""`forge maintain`: merges small files, and removes those that no recorded state needs."""

import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from forge_dagster.build.workspace import Workspace
from forge_dagster.core.reasons import Reason, ReasonCode
from forge_dagster.core.tables import TableState, new_id
from forge_dagster.services.query import open_read_engine
from forge_dagster.services.results import MaintenanceReport
from forge_dagster.sql.writer import TableWriter
from forge_dagster.store.integrity import find_bad_files
from forge_dagster.store.records import PRODUCTION, Entry, Run, now
from forge_dagster.store.store import RELEASE_CANDIDATE, Store

#: A table's file, perhaps as the copy that a move of the project called for. Nothing of another name is touched.
_TABLE_FILE = re.compile(r"[0-9a-f]{20}(-moved)?\.parquet")


def maintain(workspace: Workspace, progress: Callable[[str], None]) -> MaintenanceReport:
    """Under production's lock, so that no build has a file that the ledger does not name yet."""
    production = workspace.on_branch(PRODUCTION)
    store = production.store
    if not store.database.exists():
        return MaintenanceReport((), (), 0, 0)
    with store.locked(lambda: progress("waiting for a build")):
        workspace.on_branch(RELEASE_CANDIDATE).store.clear_branch()
        compacted, skipped = _compact(production, progress)
        for error in store.update_catalog(store.ledger.head()).values():
            progress(str(error))
        progress("looking for files that nothing needs")
        files = dict(store.warehouse.list_files())
        own = {path: size for path, size in files.items() if not path.startswith(("deliveries/", "branches/"))}
        sizes = _remove(store, _unnamed(store, own), files) + _remove_old_code(store)
        sizes += store.mirror.remove_expired(store.ledger.mirrored_tables(), own)
        for folder in {"/".join(path.split("/")[:2]) for path in files if path.startswith("branches/")}:
            if store.database.try_lock(folder):
                try:
                    sizes += _remove(store, _unnamed(store, (p for p in files if p.startswith(f"{folder}/"))), files)
                finally:
                    store.database.unlock(folder)
    return MaintenanceReport(tuple(compacted), tuple(skipped), len(sizes), sum(sizes))


def _compact(workspace: Workspace, progress: Callable[[str], None]) -> tuple[dict[str, TableState], list[str]]:
    """Rows and content versions stay, so nothing becomes stale. Damage would get a fresh checksum, and be hidden."""
    store, run = workspace.store, Run.start(None, False)
    head, compacted, skipped = store.ledger.head(), {}, []
    with open_read_engine(workspace, store.scratch_folder) as engine:
        for table, state in head.states.items():
            if not TableWriter.can_compact(state):
                continue
            progress(f"compacting {table}")
            if any(find_bad_files(store, [table])):
                skipped.append(table)
                continue
            compacted[table] = replace(TableWriter(engine, table).compact(state, max_small_files=1), id=new_id())
    if compacted:
        store.ledger.record_run(run, head)
        entry = Entry(
            run.id,
            "forge.maintenance",
            "compacted",
            False,
            (Reason(ReasonCode.COMPACTED, detail=", ".join(compacted)),),
            run.started_at,
            now(),
        )
        store.commit(head, entry, compacted)
    return compacted, skipped


def _unnamed(store: Store, paths: Iterable[str]) -> Iterator[str]:
    """The paths were listed before the ledger is asked, so one that a build has published since is named."""
    named = store.ledger.all_paths()
    for path in paths:
        if _TABLE_FILE.fullmatch(path.rpartition("/")[2]) and path.replace("-moved.parquet", ".parquet") not in named:
            yield path


def _remove(store: Store, paths: Iterable[str], sizes: Mapping[str, int]) -> list[int]:
    """Returns the size of each file."""
    store.warehouse.remove(paths := list(paths))
    return [sizes[path] for path in paths]


def _remove_old_code(store: Store) -> list[int]:
    """A command that began before the last release or rollback may still be using the one before."""
    recent = {each.archive[:20] for each in store.ledger.releases()[-2:]}
    old = {each.archive[:20] for each in store.ledger.releases()} - recent
    sizes = []
    for folder in [folder for folder in store.cache_folder.glob("code/*") if folder.name in old]:
        sizes += [each.stat().st_size for each in folder.rglob("*") if each.is_file()]
        shutil.rmtree(folder)
    return sizes
