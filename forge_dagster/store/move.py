"""`forge store move`: takes an embedded store's whole history to a shared one."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from forge_dagster.core.errors import ForgeError, InvalidError, Location
from forge_dagster.store.store import RELEASE_CANDIDATE, Store
from forge_dagster.store.transfer import copy_files, copy_ledger, files_to_copy
from forge_dagster.store.warehouse.disk import fsync_paths


@dataclass(frozen=True)
class MoveReport:
    ledger: str
    warehouse: str
    files: int
    warnings: tuple[str, ...]


def move_store(source: Store, target: Store, progress: Callable[[str], None]) -> MoveReport:
    """The shared ledger comes to exist last and at once, so a move that is cut short can be run again."""
    _validate(source, target)
    with ExitStack() as stack:
        stack.enter_context(source.locked(lambda: progress("waiting for a build")))
        source.on_branch(RELEASE_CANDIDATE).clear_branch()
        branches = [source.on_branch(each.name) for each in source.ledger.branches()]
        for branch in branches:
            stack.enter_context(branch.locked(lambda: progress("waiting for a build of a branch")))
        stores = [source, *branches]
        files = (file for store in stores for file in store.ledger.files())
        wanted = files_to_copy(files, source.warehouse, (store.branch_prefix.as_posix() for store in stores))
        # A move that was cut short may have left half a copy, which has the name of a table's file.
        others = (
            path for path, _ in target.warehouse.list_files() if path not in wanted and not path.endswith(".parquet")
        )
        if stray := next(others, None):
            message = f"{target.warehouse.display_path(stray)} is not of this store."
            raise InvalidError(message, Location("forge.yaml"), "Name an empty folder as the warehouse.")
        copy_files(source.warehouse, target.warehouse, wanted, progress)
        progress("copying the ledger")
        with source.embedded_database.block_writers(), source.database.snapshot() as rows:
            with target.database.create() as connection:
                if connection is None:
                    raise _taken(target)
                copy_ledger(rows, connection)
            source.embedded_database.moved_marker.write_text(f"{target.database.label}\n")
            fsync_paths([source.embedded_database.moved_marker, source.folder])
    progress("making the Iceberg tables")
    with target.locked():
        warnings = target.update_catalog_or_warn()
    return MoveReport(target.database.label, target.warehouse.url, len(wanted), tuple(warnings))


def _validate(source: Store, target: Store) -> None:
    if not target.shared_settings:
        hint = "Add store: {ledger: postgresql://..., warehouse: s3://...}."
        raise InvalidError("There is no shared store to move to.", Location("forge.yaml"), hint)
    if not source.database.exists():
        raise ForgeError(f"{source.folder} holds no history, so there is nothing to move.", hint="Run forge build.")
    if target.database.exists():
        raise _taken(target)
    target.require_readable_warehouse()
    if source.embedded_database.moved_marker.exists():
        message = f"This store has moved to {source.embedded_database.moved_marker.read_text().strip()}, and lacks all that came after."
        raise ForgeError(
            message, hint=f"Move a backup of that, or delete {source.embedded_database.moved_marker} to move this one."
        )


def _taken(target: Store) -> ForgeError:
    return ForgeError(f"{target.database.label} holds a store already.", hint="Use that, or name an empty database.")
