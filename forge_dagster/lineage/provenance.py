"""Which run made a state, by which recipe, and from which states."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from forge_dagster.core.tables import TableState
from forge_dagster.lineage.recipes import Recipe, recipe_of
from forge_dagster.ontology.model import TypeModel, records_table
from forge_dagster.store.ledger.ledger import Head, Ledger
from forge_dagster.store.records import Entry, PinnedInput, Run


@dataclass(frozen=True)
class Provenance:
    """A table as the last build up to some entry left it."""

    ledger: Ledger
    table: str
    state: TableState
    run: Run
    entry: Entry

    @classmethod
    def at(cls, ledger: Ledger, table: str, until: int) -> Self | None:
        built = ledger.last_build(table.removeprefix("history."), until)
        state = built and ledger.state_at(table, built[1].id)
        return cls(ledger, table, state, *built) if built and state else None

    @cached_property
    def recipe(self) -> Recipe | None:
        state = (
            self.state if self.table == self.entry.dataset else self.ledger.state_at(self.entry.dataset, self.entry.id)
        )
        return recipe_of(state) if state else None

    @cached_property
    def _reader(self) -> Entry:
        """A type reads its datasets in its first step."""
        built = (
            self.ledger.last_build(records_table(self.recipe.name), self.entry.id)
            if isinstance(self.recipe, TypeModel)
            else None
        )
        return built[1] if built else self.entry

    @property
    def pins(self) -> dict[str, PinnedInput]:
        return dict(self._reader.inputs)

    @cached_property
    def inputs(self) -> dict[str, "Provenance"]:
        return {table: made for table in self.pins if (made := Provenance.at(self.ledger, table, self._reader.id))}


def upstream_provenance(ledger: Ledger, head: Head, tables: list[str]) -> Iterator[Provenance]:
    """The tables at a head, and the states that they were made from, which a stale table may still go by."""
    waiting = [made for table in tables if (made := Provenance.at(ledger, table, head.entry))]
    seen = set()
    while waiting:
        if (made := waiting.pop()).state.id not in seen:
            seen.add(made.state.id)
            waiting += made.inputs.values()
            yield made
