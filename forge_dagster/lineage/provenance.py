"""Finds in the ledger which run made a table's state, by which recipe, and from which states of its inputs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from forge_dagster.core.caching import cached_property
from forge_dagster.core.table_names import Namespace, TableName
from forge_dagster.core.tables import TableState
from forge_dagster.lineage.recipes import Recipe, recipe_of
from forge_dagster.ontology.model import TypeModel, records_table
from forge_dagster.store.ledger.ledger import Head, Ledger
from forge_dagster.store.records import Entry, PinnedInput, Run


@dataclass(frozen=True)
class Provenance:
    """One state of a table, with the run and the ledger entry that built it."""

    ledger: Ledger
    table: str
    state: TableState
    run: Run
    entry: Entry

    @classmethod
    def at(cls, ledger: Ledger, table: str, until: int) -> Self | None:
        """Return the table's last build up to the ledger entry `until`, or None if there was none."""
        parsed = TableName.parse(table)
        # A history has no entries of its own. It is built with its source.
        dataset = parsed.name if parsed.namespace is Namespace.HISTORY else table
        build = ledger.last_build(dataset, until)
        if build is None:
            return None
        run, entry = build
        state = ledger.state_at(table, entry.id)
        return cls(ledger, table, state, run, entry) if state else None

    @cached_property
    def recipe(self) -> Recipe | None:
        """The recipe of the state. That of a history is its source's."""
        if self.table == self.entry.dataset:
            return recipe_of(self.state)
        source = self.ledger.state_at(self.entry.dataset, self.entry.id)
        return recipe_of(source) if source else None

    @property
    def pins(self) -> dict[str, PinnedInput]:
        """The state and version of each input that was read."""
        return dict(self._reading_entry.inputs)

    @cached_property
    def inputs(self) -> dict[str, "Provenance"]:
        """The provenance of each input, as it was when it was read."""
        until = self._reading_entry.id
        return {table: provenance for table in self.pins if (provenance := Provenance.at(self.ledger, table, until))}

    @cached_property
    def _reading_entry(self) -> Entry:
        """The entry of the step that read the inputs. For an object type, that is the step that maps its records."""
        if isinstance(self.recipe, TypeModel):
            build = self.ledger.last_build(records_table(self.recipe.name), self.entry.id)
            if build is not None:
                _, entry = build
                return entry
        return self.entry


def upstream_provenance(ledger: Ledger, head: Head, tables: list[str]) -> Iterator[Provenance]:
    """Yield these tables' states at a head, and every state that they were made from, each once.

    A stale table was made from earlier states of its inputs, so one table may come in several states.
    """
    pending = [provenance for table in tables if (provenance := Provenance.at(ledger, table, head.entry))]
    seen = set()
    while pending:
        provenance = pending.pop()
        if provenance.state.id not in seen:
            seen.add(provenance.state.id)
            pending += provenance.inputs.values()
            yield provenance
