"""A ledger for code that asks about the last build of every table, one table after the other."""

import sqlalchemy as sa

from forge_dagster.core.caching import cached_property
from forge_dagster.core.tables import TableState
from forge_dagster.store.ledger.ledger import Ledger
from forge_dagster.store.records import Entry, Run


class PreloadedLedger(Ledger):
    """Gives the same answers as the ledger, but reads the last builds and states up to one entry all at once.

    A question about an earlier or a later one still takes its own queries. Use it for a single task: it does not notice
    if its branch is deleted.
    """

    def __init__(self, ledger: Ledger, until: int) -> None:
        super().__init__(ledger._database, ledger._branch)
        self._until = until

    def last_build(self, dataset: str, until: int) -> tuple[Run, Entry] | None:
        if until <= self._until:
            build = self._last_builds.get(dataset)
            if build is None:
                return None
            _, entry = build
            if entry.id <= until:
                return self.last_build(dataset, entry.restores) if entry.restores else build
        return super().last_build(dataset, until)

    def state_at(self, table: str, entry: int) -> TableState | None:
        since, state = self._last_states.get(table, (0, None))
        return state if since <= entry <= self._until else super().state_at(table, entry)

    @cached_property
    def _last_builds(self) -> dict[str, tuple[Run, Entry]]:
        entries = self._entries
        last_ids = sa.select(sa.func.max(entries.c.id)).where(self._is_build, entries.c.id <= self._until)
        builds = self._entries_with_runs(entries.c.id.in_(last_ids.group_by(entries.c.dataset).correlate(None)))
        return {entry.dataset: (run, entry) for run, entry in builds}

    @cached_property
    def _last_states(self) -> dict[str, tuple[int, TableState | None]]:
        """The last state of each table, with the entry that published it."""
        rows = self._select(self._last_states_query(self._until))
        return {row["table"]: (row["entry"], row["body"] and TableState.from_dict(row["body"])) for row in rows}
