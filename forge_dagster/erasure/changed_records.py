"""Finds the records of one type that an erasure removes or changes.

Besides the records that are erased by name, others may change because the rows behind them have: an order that showed
its customer's name. Such a record loses just the values that differ. If it has lost whole rows, nothing tells which of
its earlier values came from those, so it goes from all states, and a full build makes it anew if it still exists.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from forge_dagster.core.quoting import idents
from forge_dagster.core.tables import WEIGHT, TableState
from forge_dagster.ontology.model import CompiledMapping, TypeModel
from forge_dagster.ontology.records.mapping_queries import MappingQueries
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.keyed_hashes import text_table
from forge_dagster.store.history import History, Publication


class CleanedDatasets(Protocol):
    """The datasets that mappings read, once they are cleaned."""

    def cleaned(self, state_id: str) -> TableState: ...

    def change_sql(self, state_id: str) -> str | None:
        """Return the query for how a state's rows change, or None if they stay or that is not known."""


@dataclass(frozen=True)
class ChangedRecords:
    #: Those that are erased by name.
    named: set[str]
    #: Those that are gone for good, including the named ones.
    gone: set[str]
    #: Those that go from all states, until a full build makes them anew.
    reset: set[str] = field(default_factory=set)
    #: By the column of a value, the records that lose it.
    blanked: Mapping[str, set[str]] = field(default_factory=dict)

    @property
    def also_gone(self) -> set[str]:
        """Those that nobody named, but that cannot exist without the erased rows."""
        return self.gone - self.named

    @property
    def removed(self) -> set[str]:
        return self.gone | self.reset

    @property
    def all(self) -> set[str]:
        return self.removed.union(*self.blanked.values())


def find_changed_records(
    engine: Engine,
    history: History,
    datasets: CleanedDatasets,
    named: set[str],
    builds: Sequence[tuple[Publication, TypeModel]],
) -> ChangedRecords:
    """Look at how each dataset that a mapping has ever read is changed. `builds` are those of the type's records."""
    blanked: dict[str, set[str]] = defaultdict(set)
    with_lost_rows: set[str] = set()
    named_table = text_table(engine, named)
    for model, mapping, state_id in _mapped_states(builds):
        if (change := datasets.change_sql(state_id)) is None:
            continue
        others = f"FROM ({change}) WHERE {mapping.record_id_sql} NOT IN (FROM {named_table})"
        if not engine.exists(others):
            continue
        queries = MappingQueries(engine, model, mapping, history.states[state_id].columns)
        mapped = engine.materialize(queries.checked_rows_sql(others, along={WEIGHT: WEIGHT}))
        keys = [f"v_{name}" for name in model.keys]
        for column in model.mapped_columns:
            is_value = column.startswith(("v_", "of_")) and column not in keys
            if is_value and (records := _differing(engine, mapped, [column])):
                blanked[column] |= records
        with_lost_rows |= _differing(engine, mapped, ["valid_from", "valid_to", *keys])
    remaining = _still_mapped(engine, datasets, *builds[-1], with_lost_rows) if with_lost_rows else set()
    return ChangedRecords(named, named | (with_lost_rows - remaining), remaining, blanked)


def _mapped_states(builds: Sequence[tuple[Publication, TypeModel]]) -> Iterator[tuple[TypeModel, CompiledMapping, str]]:
    """Yield each version of a mapping once with each state of its dataset that it has read."""
    seen = set()
    for publication, model in builds:
        for mapping in model.mappings.values():
            pin = publication.entry.inputs.get(mapping.dataset)
            if pin and (mapping.version, pin.version) not in seen:
                seen.add((mapping.version, pin.version))
                yield model, mapping, pin.state


def _differing(engine: Engine, mapped: str, columns: Sequence[str]) -> set[str]:
    """Return the records whose removed and added rows do not cancel in some columns."""
    query = f"SELECT DISTINCT record FROM {mapped} GROUP BY record, {idents(columns)} HAVING sum({WEIGHT}) <> 0"
    return {record for (record,) in engine.rows(query)}


def _still_mapped(
    engine: Engine, datasets: CleanedDatasets, last: Publication, model: TypeModel, records: set[str]
) -> set[str]:
    """Return those of some records that still have rows in what the last build read."""
    wanted, remaining = text_table(engine, records), set[str]()
    for mapping in model.mappings.values():
        if pin := last.entry.inputs.get(mapping.dataset):
            rows, name = engine.scan(datasets.cleaned(pin.state)), mapping.record_id_sql
            found = engine.rows(f"SELECT {name} FROM ({rows}) WHERE {name} IN (FROM {wanted})")
            remaining.update(record for (record,) in found)
    return remaining
