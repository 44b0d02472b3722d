"""The setting `keep`: which earlier states of datasets lose their rows, and how large each dataset is.

Only production's datasets expire. Raw tables, lookup tables and all tables of the ontology keep every state. An expired
state stays in the ledger without its files, so that the record of what was built from what is still whole.
"""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime

from forge_dagster.core.table_names import Namespace, TableName, is_private
from forge_dagster.core.tables import TableState
from forge_dagster.lineage.provenance import upstream_provenance
from forge_dagster.services.results import TableSize
from forge_dagster.store.history import History
from forge_dagster.store.integrity import lookup_file_of
from forge_dagster.store.ledger.rewriting import recorded_states, rewriting
from forge_dagster.store.store import Store


def expire_states(store: Store, replaced_before: datetime) -> int:
    """Expire the states that were replaced before a time and that nothing needs. Return how many those are.

    It needs production's lock. Their files are only left unused, for the caller to remove.
    """
    history = History(store)
    cutoff = store.ledger.last_entry_id(replaced_before)
    needed = _with_inputs(history, set(_directly_needed(history, cutoff)))
    old = {
        state_id
        for state_id, state in history.states.items()
        if state_id not in needed and _can_expire(history.table_of[state_id], state)
    }
    if store.has_catalog():
        tables = {history.table_of[state_id] for state_id in old} & store.ledger.mirrored_tables().keys()
        tagged = {state_id for table in tables for state_id in store.mirror.expire_snapshots(table, old)}
        old -= _with_inputs(history, tagged & old)
    if old:
        with rewriting(store.database) as ledger:
            ledger.replace_states(history.recorded, {each: history.states[each].as_expired() for each in old}, {})
    return len(old)


def _can_expire(table: str, state: TableState) -> bool:
    is_dataset = TableName.parse(table).namespace in (Namespace.DATASETS, Namespace.HISTORY)
    return is_dataset and not state.expired and not lookup_file_of(state)


def _directly_needed(history: History, cutoff: int) -> Iterator[str]:
    """Yield the states since the entry `cutoff`, and those that a branch or a rollback may read."""
    production = history.store.ledger
    yield from (each.state.id for each in history.recorded if each.state and (each.branch or each.entry > cutoff))
    moments = {cutoff, production.last_entry_id(), *(branch.entry for branch in production.branches())}
    for entry_id in moments | {release.after_entry for release in production.releases()}:
        head = production.head(entry_id)
        yield from (state.id for state in head.states.values())
        yield from (pin.state for entry in head.in_force.values() for pin in entry.inputs.values())
        # Traces and `forge verify` read these.
        yield from (each.state.id for each in upstream_provenance(production, head, list(head.states)))


def _with_inputs(history: History, state_ids: set[str]) -> set[str]:
    """Add the states that views read, and those from which an erasure would compute a dataset's state again."""
    found, pending = set[str](), list(state_ids)
    while pending:
        state_id = pending.pop()
        if state_id in found or state_id not in history.states:
            continue
        found.add(state_id)
        state, table = history.states[state_id], history.table_of[state_id]
        if state.view:
            pending += (each.id for each in state.view.tables.values())
        if _can_expire(table, state) and (publication := history.last_publication(table, state)):
            pending += (pin.state for pin in publication.entry.inputs.values())
    return found


def table_sizes(store: Store) -> list[TableSize]:
    """Return the sizes of production's tables, the largest first. A file that two share counts for the first."""
    current = {path for state in store.ledger.head().states.values() for path in state.paths}
    states: dict[str, set[str]] = defaultdict(set)
    for each in recorded_states(store.database):
        if each.state and not each.branch and not each.state.expired:
            states[each.table].add(each.state.id)
    sizes: dict[tuple[str, bool], int] = defaultdict(int)
    for file in store.ledger.files():
        sizes[file.table, file.path in current] += file.size
    found = (
        TableSize(table, len(ids), sizes[table, True], sizes[table, False])
        for table, ids in states.items()
        if not is_private(table) or sizes[table, True] or sizes[table, False]
    )
    return sorted(found, key=lambda each: (-each.current_bytes - each.earlier_bytes, each.name))
