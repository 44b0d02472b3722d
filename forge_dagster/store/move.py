"""`forge store move`: takes an embedded store's whole history to a shared one."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from forge_dagster.errors import ForgeError, InvalidError, Place
from forge_dagster.storage.disk import flush
from forge_dagster.store.store import CANDIDATE, Store
from forge_dagster.store.transfer import copy_files, copy_ledger, wanted_files


@dataclass(frozen=True)
class MoveReport:
    ledger: str
    warehouse: str
    files: int
    warnings: tuple[str, ...]


def move(source: Store, target: Store, progress: Callable[[str], None]) -> MoveReport:
    """The shared ledger comes to exist last and at once, so a move that is cut short can be run again."""
    _vet(source, target)
    with ExitStack() as stack:
        stack.enter_context(source.locked(lambda: progress("waiting for a build")))
        source.on(CANDIDATE).clear()
        branches = [source.on(each.name) for each in source.ledger.branches()]
        for branch in branches:
            stack.enter_context(branch.locked(lambda: progress("waiting for a build of a branch")))
        stores = [source, *branches]
        files = (file for store in stores for file in store.ledger.files())
        wanted = wanted_files(files, source.warehouse, (store.staging.as_posix() for store in stores))
        # A move that was cut short may have left half a copy, which has the name of a table's file.
        others = (
            path for path, _ in target.warehouse.listing() if path not in wanted and not path.endswith(".parquet")
        )
        if stray := next(others, None):
            what = f"{target.warehouse.where(stray)} is not of this store."
            raise InvalidError(what, Place("forge.yaml"), "Name an empty folder as the warehouse.")
        copy_files(source.warehouse, target.warehouse, wanted, progress)
        progress("copying the ledger")
        with source.embedded.frozen(), source.database.snapshot() as rows:
            with target.database.creating() as connection:
                if connection is None:
                    raise _taken(target)
                copy_ledger(rows, connection)
            source.embedded.farewell.write_text(f"{target.database.label}\n")
            flush([source.embedded.farewell, source.folder])
    progress("making the Iceberg tables")
    with target.locked():
        warnings = target.follow()
    return MoveReport(target.database.label, target.warehouse.url, len(wanted), tuple(warnings))


def _vet(source: Store, target: Store) -> None:
    if not target.shared:
        hint = "Add store: {ledger: postgresql://..., warehouse: s3://...}."
        raise InvalidError("There is no shared store to move to.", Place("forge.yaml"), hint)
    if not source.database.exists():
        raise ForgeError(f"{source.folder} holds no history, so there is nothing to move.", hint="Run forge build.")
    if target.database.exists():
        raise _taken(target)
    target.require_readable_warehouse()
    if source.embedded.farewell.exists():
        what = f"This store has moved to {source.embedded.farewell.read_text().strip()}, and lacks all that came after."
        raise ForgeError(what, hint=f"Move a backup of that, or delete {source.embedded.farewell} to move this one.")


def _taken(target: Store) -> ForgeError:
    return ForgeError(f"{target.database.label} holds a store already.", hint="Use that, or name an empty database.")
