"""Checks that the files which the ledger names exist and still have the content that was written."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import BinaryIO, Literal

from forge_dagster.core.digest import content_digest
from forge_dagster.core.tables import TableState
from forge_dagster.store.ledger.ledger import Ledger
from forge_dagster.store.records import StoredFile
from forge_dagster.store.store import Store
from forge_dagster.store.warehouse.disk import file_crc32

Fault = Literal["missing", "damaged"]


@dataclass(frozen=True)
class BadFile:
    """A file of the warehouse that is missing or damaged."""

    #: Relative to the warehouse.
    path: str
    fault: Fault
    #: The table that it belongs to, or a description of the raw-zone file.
    holds: str
    #: False if only earlier states of the table need it.
    current: bool


def find_bad_files(store: Store, tables: Collection[str] | None) -> Iterator[BadFile]:
    """Read the store's files in full, and yield those that are missing or damaged.

    Args:
        tables: Check only the current states of these tables. With None, check every state and the raw zone.
    """
    current = _current_paths(store.ledger, tables)
    for file in store.ledger.files(None if tables is None else current):
        if fault := _find_fault(store, file.path, file):
            yield BadFile(file.path, fault, file.table, file.path in current)
    if tables is None:
        fetches = (fetch for fetch in store.fetches.visible() if fetch.sha256)
        descriptions = {store.fetched_file_path(fetch): f"fetch {fetch.number} of {fetch.source}" for fetch in fetches}
        descriptions |= {store.raw_file_path(sha256): text for sha256, text in _describe_raw_files(store).items()}
        for path, description in descriptions.items():
            if fault := _find_fault(store, path, None):
                yield BadFile(path, fault, description, current=True)


def _current_paths(ledger: Ledger, tables: Collection[str] | None) -> set[str]:
    """Return the files of the current states of these tables, or of all. A full build asks this for each step."""
    if tables is None:
        return {path for state in ledger.head().states.values() for path in state.paths}
    last = ledger.last_entry_id()
    return {path for table in tables if (state := ledger.state_at(table, last)) for path in state.paths}


def is_intact(content: BinaryIO, path: str, file: StoredFile | None) -> bool:
    """Return whether a file's content is what was written.

    A table's `file` has its checksum in the ledger. For a raw-zone file pass None: its name is its SHA-256.
    """
    if file is None:
        return content_digest(content) == path.rpartition("/")[2]
    return file_crc32(content) == file.crc32 and content.tell() == file.size


def _find_fault(store: Store, path: str, file: StoredFile | None) -> Fault | None:
    try:
        with store.warehouse.open(path) as content:
            return None if is_intact(content, path, file) else "damaged"
    except FileNotFoundError:
        return "missing"
    except OSError:
        return "damaged"


def _describe_raw_files(store: Store) -> dict[str, str]:
    """Return a description of each raw-zone file that the ledger names, by its SHA-256."""
    ledger = store.ledger
    descriptions = {kept: f"the delivery {each.path}" for each in ledger.deliveries() if (kept := each.kept_sha256)}
    descriptions |= {release.archive: f"the code of commit {release.commit[:8]}" for release in ledger.releases()}
    for table, entry_id in ledger.last_entry_per_code_version():
        state = ledger.state_at(table, entry_id)
        if state and (sha256 := lookup_file_of(state)):
            descriptions[sha256] = f"the lookup table {state.notes['recipe']['file']}"
    return descriptions


def lookup_file_of(state: TableState) -> str | None:
    """Return the SHA-256 under which the raw zone keeps the file of a lookup table's state."""
    recipe = state.notes.get("recipe", {})
    return str(recipe["sha256"]) if recipe.get("kind") == "lookup" else None
