"""Whether the files that the ledger names are there, and as they were written."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import BinaryIO, Literal

from forge_dagster.core.digest import content_digest
from forge_dagster.store.records import StoredFile
from forge_dagster.store.store import Store
from forge_dagster.store.warehouse.disk import file_crc32

Fault = Literal["missing", "damaged"]


@dataclass(frozen=True)
class BadFile:
    """`path` is relative to the warehouse. If it is not `current`, only earlier states need it."""

    path: str
    fault: Fault
    holds: str
    current: bool


def is_intact(content: BinaryIO, path: str, file: StoredFile | None) -> bool:
    """A table's `file` has its checksum in the ledger, and kept bytes are named after their digest."""
    if file is None:
        return content_digest(content) == path.rpartition("/")[2]
    return file_crc32(content) == file.crc32 and content.tell() == file.size


def _fault_of(store: Store, path: str, file: StoredFile | None) -> Fault | None:
    try:
        with store.warehouse.open(path) as content:
            return None if is_intact(content, path, file) else "damaged"
    except FileNotFoundError:
        return "missing"
    except OSError:
        return "damaged"


def kept_by_digest(store: Store) -> dict[str, str]:
    """The kept files that the ledger names, each with what it holds."""
    ledger = store.ledger
    found = {each.sha256: f"the delivery {each.path}" for each in ledger.deliveries()}
    found |= {each.archive: f"the code of commit {each.commit[:8]}" for each in ledger.releases()}
    for table, entry in ledger.last_entry_per_code_version():
        state = ledger.state_at(table, entry)
        if state and (recipe := state.notes.get("recipe", {})).get("kind") == "lookup":
            found[recipe["sha256"]] = f"the lookup table {recipe['file']}"
    return found


def find_bad_files(store: Store, tables: Collection[str] | None) -> Iterator[BadFile]:
    """Of the present states of these tables, or with None of everything that the store keeps. It reads each whole."""
    states = store.ledger.head().states
    current = {path for table, state in states.items() if tables is None or table in tables for path in state.paths}
    for file in store.ledger.files():
        if (tables is None or file.path in current) and (fault := _fault_of(store, file.path, file)):
            yield BadFile(file.path, fault, file.table, file.path in current)
    for sha256, holds in kept_by_digest(store).items() if tables is None else ():
        if fault := _fault_of(store, path := store.raw_file_path(sha256), None):
            yield BadFile(path, fault, holds, current=True)
