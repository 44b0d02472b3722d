"""All states and entries of all data branches, read once. Erasure and retention work on all of them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from forge_dagster.core.tables import TableState
from forge_dagster.store.ledger.ledger import Head, Ledger
from forge_dagster.store.ledger.rewriting import recorded_entries, recorded_states
from forge_dagster.store.records import PRODUCTION, Entry
from forge_dagster.store.store import Store


@dataclass(frozen=True)
class Publication:
    """An entry under which a state was its dataset's."""

    branch: str
    entry: Entry
    state: TableState


class History:
    """The ledger as it is now. It does not follow later changes."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.recorded = recorded_states(store.database)
        self.entries = recorded_entries(store.database)
        forks = {branch.name: branch.entry for branch in store.ledger.branches()}
        self.branches = [PRODUCTION, *forks]
        self.heads: dict[str, Head] = {branch: self.ledger(branch).head() for branch in self.branches}
        self.states = {each.state.id: each.state for each in self.recorded if each.state}
        #: The table that each state was first published as.
        self.table_of = {each.state.id: each.table for each in reversed(self.recorded) if each.state}

        rows = defaultdict(list)
        for each in self.recorded:
            rows[each.branch, each.table].append(each)
        #: By dataset. Production's come last, and each branch's are in order.
        self.publications: dict[str, list[Publication]] = defaultdict(list)
        for branch, entry in sorted(self.entries, key=lambda each: each[0] == PRODUCTION):
            shared = (each for each in rows[PRODUCTION, entry.dataset] if branch and each.entry <= forks[branch])
            known = [*shared, *(each for each in rows[branch, entry.dataset] if each.entry <= entry.id)]
            if entry.in_force and known and (state := known[-1].state):
                self.publications[entry.dataset].append(Publication(branch, entry, state))

    def ledger(self, branch: str) -> Ledger:
        return Ledger(self.store.database, branch)

    def states_of(self, *tables: str) -> list[TableState]:
        """Return each state that any of these tables ever had, the oldest first."""
        return list(
            {each.state.id: each.state for each in self.recorded if each.state and each.table in tables}.values()
        )

    def distinct_files(self, table: str) -> Iterator[TableState]:
        """Yield states that together have each row which was ever stored for a table, deleted or not."""
        seen: set[str] = set()
        for state in self.states_of(table):
            if files := tuple(file for file in state.files if file.path not in seen):
                seen.update(file.path for file in files)
                yield replace(state, files=files, deletes=())

    def last_publication(self, table: str, state: TableState) -> Publication | None:
        """Return the last entry under which a table had these rows. A build that changed none still has new inputs."""
        return next((each for each in reversed(self.publications[table]) if each.state.version == state.version), None)

    def downstream(self, datasets: Iterable[str]) -> set[str]:
        """Return some datasets, and all that were ever made from their tables."""
        owner = {(branch, entry.id): entry.dataset for branch, entry in self.entries}
        tables = defaultdict(set)
        for each in self.recorded:
            tables[owner[each.branch, each.entry]].add(each.table)
        reads = {(entry.dataset, table) for _, entry in self.entries for table in entry.inputs}
        found = set(datasets)
        while True:
            reached = {table for dataset in found for table in (dataset, *tables[dataset])}
            if not (more := {dataset for dataset, table in reads if table in reached} - found):
                return found
            found |= more
