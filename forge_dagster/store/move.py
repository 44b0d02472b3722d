"""`forge store move`: copies an embedded store's whole history to a shared store, and retires the embedded one.

The shared ledger is created last, in one transaction. So a move that was interrupted can simply be run again.
"""

from collections.abc import Callable
from dataclasses import dataclass

from forge_dagster.core.errors import ForgeError, InvalidError, Location
from forge_dagster.store.store import Store
from forge_dagster.store.transfer import FilesToCopy, copy_files, copy_ledger, files_to_copy
from forge_dagster.store.warehouse.base import Warehouse
from forge_dagster.store.warehouse.disk import fsync_paths


@dataclass(frozen=True)
class MoveReport:
    """The result of a move: the addresses of the shared store, and how many files it holds."""

    ledger: str
    warehouse: str
    files: int
    warnings: tuple[str, ...]


def move_store(source: Store, target: Store, progress: Callable[[str], None]) -> MoveReport:
    """Move production and all data branches from an embedded store to a shared one that is still empty."""
    _validate_move(source, target)
    with source.locked_with_branches(progress) as branches:
        stores = [source, *branches]
        table_files = (file for store in stores for file in store.ledger.files())
        prefixes = {prefix.as_posix() for store in stores for prefix in (store.branch_prefix, store.fetch_prefix)}
        files = files_to_copy(table_files, source.warehouse, sorted(prefixes))
        _require_no_foreign_files(target.warehouse, files)
        copy_files(source.warehouse, target.warehouse, files, progress)
        progress("copying the ledger")
        _move_ledger(source, target)

    progress("making the Iceberg tables")
    with target.locked():
        warnings = target.update_catalog_or_warn()
    return MoveReport(target.database.label, target.warehouse.url, len(files), tuple(warnings))


def _move_ledger(source: Store, target: Store) -> None:
    """Copy the ledger and mark the source as moved, with no write to the source in between."""
    embedded = source.embedded_database
    with embedded.block_writers(), source.database.snapshot() as snapshot:
        with target.database.create() as connection:
            if connection is None:
                raise _already_in_use(target)
            copy_ledger(snapshot, connection)
        embedded.moved_marker.write_text(f"{target.database.label}\n")
        fsync_paths([embedded.moved_marker, source.folder])


def _require_no_foreign_files(warehouse: Warehouse, expected: FilesToCopy) -> None:
    for path, _ in warehouse.list_files():
        # An interrupted move may have left a temporary file, which is named like a table's file.
        if path not in expected and not path.endswith(".parquet"):
            message = f"{warehouse.display_path(path)} is not of this store."
            raise InvalidError(message, Location("forge.yaml"), "Name an empty folder as the warehouse.")


def _validate_move(source: Store, target: Store) -> None:
    if not target.shared_settings:
        hint = "Add store: {ledger: postgresql://..., warehouse: s3://...}."
        raise InvalidError("There is no shared store to move to.", Location("forge.yaml"), hint)
    if not source.database.exists():
        raise ForgeError(f"{source.folder} holds no history, so there is nothing to move.", hint="Run forge build.")
    if target.database.exists():
        raise _already_in_use(target)
    target.require_readable_warehouse()
    marker = source.embedded_database.moved_marker
    if marker.exists():
        message = f"This store has moved to {marker.read_text().strip()}, and lacks all that came after."
        raise ForgeError(message, hint=f"Move a backup of that, or delete {marker} to move this one.")


def _already_in_use(target: Store) -> ForgeError:
    return ForgeError(f"{target.database.label} holds a store already.", hint="Use that, or name an empty database.")
