"""Whether the files that the ledger names are there, and as they were written."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import BinaryIO, Literal

from forge_dagster.digest import content_digest
from forge_dagster.storage.disk import checksum
from forge_dagster.store.records import StoredFile
from forge_dagster.store.store import Store

Fault = Literal["missing", "damaged"]


@dataclass(frozen=True)
class BadFile:
    """`path` is relative to the warehouse. If it is not `current`, only earlier states need it."""

    path: str
    fault: Fault
    holds: str
    current: bool


def is_whole(content: BinaryIO, path: str, file: StoredFile | None) -> bool:
    """A table's `file` has its checksum in the ledger, and kept bytes are named after their digest."""
    if file is None:
        return content_digest(content) == path.rpartition("/")[2]
    return checksum(content) == file.crc32 and content.tell() == file.size


def _fault_of(store: Store, path: str, file: StoredFile | None) -> Fault | None:
    try:
        with store.warehouse.open(path) as content:
            return None if is_whole(content, path, file) else "damaged"
    except FileNotFoundError:
        return "missing"
    except OSError:
        return "damaged"


def kept_by_digest(store: Store) -> dict[str, str]:
    """The kept files that the ledger names, each with what it holds."""
    ledger = store.ledger
    found = {each.sha256: f"the delivery {each.path}" for each in ledger.deliveries()}
    found |= {each.archive: f"the code of commit {each.commit[:8]}" for each in ledger.releases()}
    for table, entry in ledger.revisions():
        state = ledger.state_at(table, entry)
        if state and (recipe := state.notes.get("recipe", {})).get("kind") == "lookup":
            found[recipe["sha256"]] = f"the lookup table {recipe['file']}"
    return found


def bad_files(store: Store, tables: Collection[str] | None) -> Iterator[BadFile]:
    """Of the present states of these tables, or with None of everything that the store keeps. It reads each whole."""
    states = store.ledger.head().states
    current = {path for table, state in states.items() if tables is None or table in tables for path in state.paths}
    for file in store.ledger.files():
        if (tables is None or file.path in current) and (fault := _fault_of(store, file.path, file)):
            yield BadFile(file.path, fault, file.table, file.path in current)
    for sha256, holds in kept_by_digest(store).items() if tables is None else ():
        if fault := _fault_of(store, path := store.kept_path(sha256), None):
            yield BadFile(path, fault, holds, current=True)
