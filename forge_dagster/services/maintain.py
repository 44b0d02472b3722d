"""`forge maintain`: merges small files, applies the setting `keep`, and removes the files that no state needs."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import timedelta

from forge_dagster.build.declarations import read_config
from forge_dagster.build.erasures import finish_erasures
from forge_dagster.build.workspace import Workspace
from forge_dagster.config.spec import parse_duration
from forge_dagster.core.errors import Diagnostics
from forge_dagster.core.reasons import Reason, ReasonCode
from forge_dagster.core.table_names import Namespace
from forge_dagster.core.tables import TableState, new_id
from forge_dagster.services.results import MaintenanceReport
from forge_dagster.services.retention import expire_states, table_sizes
from forge_dagster.services.session import open_read_engine
from forge_dagster.sql.writer import TableWriter
from forge_dagster.store.integrity import find_bad_files
from forge_dagster.store.readers import wait_for_readers
from forge_dagster.store.records import PRODUCTION, Entry, Run, now
from forge_dagster.store.store import RELEASE_CANDIDATE, Store
from forge_dagster.store.table_files import unused_table_files

#: The folder of a release's code in the cache is named after this many characters of its archive's digest.
_CODE_FOLDER_LENGTH = 20
#: How long the change feed can name the objects that an erasure has removed.
_ERASED_KEYS_PERIOD = timedelta(days=30)
#: Readers on other machines cannot be seen, so this gives them time to end.
_MIN_PERIOD_OF_SHARED_STORE = timedelta(days=1)
_SECONDS_FOR_READER = 2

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
    finish_erasures(production, progress)
    with store.locked(lambda: progress("waiting for a build")):
        workspace.on_branch(RELEASE_CANDIDATE).store.clear_branch()
        compacted, skipped = _compact(production, progress)
        store.check_addresses()
        for error in store.update_catalog(store.ledger.head()).values():
            progress(str(error))

        expired = _expire(production)
        for erasure in store.erasures.all():
            if erasure.erased_at < now() - _ERASED_KEYS_PERIOD and any(erasure.keys.values()):
                store.erasures.forget_keys(erasure)

        progress("looking for files that nothing needs")
        production_files, files_by_branch = _list_table_files(store)
        unused = unused_table_files(store, production_files)
        is_in_use = bool(unused) and not wait_for_readers(store, _SECONDS_FOR_READER)
        warnings = ["A command is still reading, so unused files stay until the next maintain."] if is_in_use else []
        removed_sizes = [] if is_in_use else _remove(store, unused, production_files)
        removed_sizes += _remove_old_code(store)
        removed_sizes += store.mirror.remove_expired(store.ledger.mirrored_tables(), production_files)
        for branch_folder, files in files_by_branch.items():
            if store.database.try_lock(branch_folder):
                try:
                    removed_sizes += _remove(store, unused_table_files(store, files), files)
                finally:
                    store.database.unlock(branch_folder)
        return MaintenanceReport(
            compacted=tuple(compacted),
            skipped=tuple(skipped),
            removed_files=len(removed_sizes),
            removed_bytes=sum(removed_sizes),
            expired_states=expired,
            sizes=tuple(table_sizes(store)),
            warnings=tuple(warnings),
        )


def _expire(production: Workspace) -> int:
    config = read_config(production.code().folder, Diagnostics())
    if config is None or config.keep is None:
        return 0
    period = parse_duration(config.keep.states)
    if production.store.shared_settings:
        period = max(period, _MIN_PERIOD_OF_SHARED_STORE)
    return expire_states(production.store, now() - period)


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


def _remove(store: Store, paths: list[str], sizes: _FileSizes) -> list[int]:
    """Remove files from the warehouse, and return their sizes."""
    store.warehouse.remove(paths)
    return [sizes[path] for path in paths]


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
