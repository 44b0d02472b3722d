"""`forge maintain`: merges small files, and removes those that no recorded state needs."""

import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace

from forge_dagster.build.workspace import Workspace
from forge_dagster.core.reasons import Reason, ReasonCode
from forge_dagster.core.table_names import Namespace
from forge_dagster.core.tables import TableState, new_id
from forge_dagster.services.results import MaintenanceReport
from forge_dagster.services.session import open_read_engine
from forge_dagster.sql.writer import TableWriter
from forge_dagster.store.integrity import find_bad_files
from forge_dagster.store.records import PRODUCTION, Entry, Run, now
from forge_dagster.store.store import RELEASE_CANDIDATE, Store

#: The name of a table's file, or of the copy that was made of it when the project moved. No other file is touched.
_TABLE_FILE = re.compile(r"[0-9a-f]{20}(-moved)?\.parquet")
#: The folder of a release's code in the cache is named after this many characters of its archive's digest.
_CODE_FOLDER_LENGTH = 20

#: The sizes of files, by their paths in the warehouse.
_FileSizes = Mapping[str, int]


def maintain(workspace: Workspace, progress: Callable[[str], None]) -> MaintenanceReport:
    """Compact production's tables, and remove unused files.

    A running build has files that the ledger does not name yet. So each branch is cleaned only under its lock.
    """
    production = workspace.on_branch(PRODUCTION)
    store = production.store
    if not store.database.exists():
        return MaintenanceReport((), (), 0, 0)
    with store.locked(lambda: progress("waiting for a build")):
        workspace.on_branch(RELEASE_CANDIDATE).store.clear_branch()
        compacted, skipped = _compact(production, progress)
        store.check_addresses()
        for error in store.update_catalog(store.ledger.head()).values():
            progress(str(error))

        progress("looking for files that nothing needs")
        production_files, files_by_branch = _list_table_files(store)
        removed_sizes = _remove_unused(store, production_files)
        removed_sizes += _remove_old_code(store)
        removed_sizes += store.mirror.remove_expired(store.ledger.mirrored_tables(), production_files)
        for branch_folder, files in files_by_branch.items():
            if store.database.try_lock(branch_folder):
                try:
                    removed_sizes += _remove_unused(store, files)
                finally:
                    store.database.unlock(branch_folder)
    return MaintenanceReport(tuple(compacted), tuple(skipped), len(removed_sizes), sum(removed_sizes))


def _compact(workspace: Workspace, progress: Callable[[str], None]) -> tuple[list[str], list[str]]:
    """Merge each table's small files, and return the tables that were compacted and those that were skipped.

    Rows and content versions stay the same, so nothing becomes stale.
    """
    store = workspace.store
    run = Run.start(None, False)
    head = store.ledger.head()
    compacted: dict[str, TableState] = {}
    skipped = []
    with open_read_engine(workspace, store.scratch_folder) as engine:
        for table, state in head.states.items():
            if not TableWriter.can_compact(state):
                continue
            progress(f"compacting {table}")
            if any(find_bad_files(store, [table])):
                # Rewriting a damaged file would give it a fresh checksum, and so hide the damage.
                skipped.append(table)
                continue
            compacted[table] = replace(TableWriter(engine, table).compact(state, max_small_files=1), id=new_id())
    if compacted:
        store.ledger.record_run(run, head)
        reasons = (Reason(ReasonCode.COMPACTED, detail=", ".join(compacted)),)
        entry = Entry(run.id, Namespace.FORGE.table("maintenance"), "compacted", False, reasons, run.started_at, now())
        store.commit(head, entry, compacted)
    return list(compacted), skipped


def _list_table_files(store: Store) -> tuple[dict[str, int], Mapping[str, _FileSizes]]:
    """Return production's files, and those of each data branch by its folder. The raw zone is left out."""
    production_files = {}
    files_by_branch: dict[str, dict[str, int]] = defaultdict(dict)
    for path, size in store.warehouse.list_files():
        if path.startswith("branches/"):
            files_by_branch["/".join(path.split("/")[:2])][path] = size
        elif not path.startswith("deliveries/"):
            production_files[path] = size
    return production_files, files_by_branch


def _remove_unused(store: Store, files: _FileSizes) -> list[int]:
    """Remove those of the files that no recorded state names, and return their sizes.

    The ledger is asked after the files were listed, so a file that a build has published in between counts as used.
    """
    used = store.ledger.all_paths()
    unused = [
        path
        for path in files
        if _TABLE_FILE.fullmatch(path.rpartition("/")[2]) and path.replace("-moved.parquet", ".parquet") not in used
    ]
    store.warehouse.remove(unused)
    return [files[path] for path in unused]


def _remove_old_code(store: Store) -> list[int]:
    """Remove the cached code of old releases, and return the sizes of its files.

    The last two are kept, since a command that began before the last release or rollback may still use the earlier.
    """
    folder_names = [release.archive[:_CODE_FOLDER_LENGTH] for release in store.ledger.releases()]
    old_names = set(folder_names) - set(folder_names[-2:])
    sizes = []
    for folder in list(store.cache_folder.glob("code/*")):
        if folder.name in old_names:
            sizes += [path.stat().st_size for path in folder.rglob("*") if path.is_file()]
            shutil.rmtree(folder)
    return sizes
