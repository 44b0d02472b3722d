"""From the values of some objects to the rows of the datasets that gave them, or the edits that did."""

from collections.abc import Iterator
from typing import Any

from forge_dagster.core.quoting import ident, literal, same
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import INTERNAL_PREFIX, InferredSchema
from forge_dagster.lineage.flows import mapped_value_edges, mapped_values_for
from forge_dagster.lineage.provenance import Provenance
from forge_dagster.lineage.traced_rows import RowHashes, TracedRows, row_hash_sql
from forge_dagster.ontology.model import PropertyDef, TypeModel
from forge_dagster.ontology.objects.resolution import OBJECT_COLUMN, claims_at_sql, winner_column
from forge_dagster.ontology.published import PublishedType
from forge_dagster.ontology.records.mapping_queries import MappingQueries
from forge_dagster.ontology.type_decisions import edit_mapping_and_record
from forge_dagster.sql.column_lineage.edges import ROWS
from forge_dagster.sql.engine import Engine

_HASH = f"{INTERNAL_PREFIX}hash"


class WinningRows:
    """`claims` names a table of the objects' claims. `edits` and `notes` fill as leads are followed."""

    def __init__(self, engine: Engine, made: Provenance, claims: str, instant: str) -> None:
        self._engine, self._made, self._published = engine, made, PublishedType(engine, made.ledger, made.state)
        self._model, self._rows = self._published.model, claims_at_sql(f"FROM {claims}", instant)
        self._resolved = engine.materialize(self._published.resolver.resolve_sql(self._rows))
        self.edits: list[dict[str, Any]] = []
        self.notes: list[str] = []

    def leads(self, names: frozenset[str]) -> Iterator[tuple[Provenance, TracedRows]]:
        """Where there is no value, the rows that could have given one are its origin."""
        for prop in self._stored(names or frozenset(self._model.keys)):
            self._note_edits(prop)
            equal = "true" if prop.name in self._model.keys else f"c.{prop.value_column} = o.{ident(prop.name)}"
            feeds = "true" if prop.name in self._model.keys else f"c.mapping IN {literal(prop.fed_by)}::TEXT[]"
            won = f"if(o.{winner_column(prop.name)} IS NULL, {feeds}, c.record = o.{winner_column(prop.name)} AND {equal})"
            rows = self._engine.materialize(
                f"SELECT c.* FROM ({self._rows}) c JOIN {self._resolved} o ON c.object = o.{OBJECT_COLUMN} WHERE {won}"
            )
            for (mapping,) in self._engine.rows(f"SELECT DISTINCT mapping FROM {rows} ORDER BY 1"):
                yield from self._mapped(prop, mapping, f"FROM {rows} WHERE mapping = {literal(mapping)}")

    def _stored(self, names: frozenset[str]) -> list[PropertyDef]:
        wanted = set(names)
        while more := {used for name in wanted for used in self._model.get_property(name).uses} - wanted:
            wanted |= more
        return [prop for prop in self._model.stored_properties if prop.name in wanted]

    def _note_edits(self, prop: PropertyDef) -> None:
        if edits := [edit for edit in self._published.type_decisions.edits_in_force if edit.property == prop.name]:
            records = {
                record for (record,) in self._engine.rows(f"SELECT {winner_column(prop.name)} FROM {self._resolved}")
            }
            self.edits += [
                {
                    "type": self._model.name,
                    "object": edit.object,
                    "property": prop.name,
                    "action": edit.decision.about["action"],
                    "decision": edit.decision.id,
                    "decided_by": edit.decision.decided_by,
                    "decided_at": edit.decision.decided_at.isoformat(),
                    "reason": edit.decision.reason,
                }
                for edit in edits
                if edit_mapping_and_record(edit.decision)[1] in records
            ]

    def _mapped(self, prop: PropertyDef, mapping: str, claims: str) -> Iterator[tuple[Provenance, TracedRows]]:
        """A value that stands in for a refused row came from an earlier state of the dataset."""
        engine, made, tried = self._engine, self._made, set()
        while made is not None:
            model = made.recipe
            if (
                not isinstance(model, TypeModel)
                or mapping not in model.mappings
                or model.columns.get(prop.name) != prop.type
            ):
                break
            origin = model.mappings[mapping]
            if (dataset := made.inputs[origin.dataset]).state.version not in tried:
                tried.add(dataset.state.version)
                columns = dataset.state.columns
                own = f"FROM ({engine.scan(dataset.state)}) WHERE {origin.record_id_sql} IN (SELECT record FROM ({claims}))"
                along = {_HASH: row_hash_sql(map(ident, columns), columns.values())}
                rows = engine.materialize(
                    f"FROM ({MappingQueries(engine, model, origin, columns).checked_rows_sql(own, along=along)}) WHERE faults IS NULL"
                )
                # References and keys follow identity, so they may differ from what the row gave.
                compared = [] if prop.target or prop.name in model.keys else [f"v_{prop.name}"]
                match = same(["record", "valid_from", *compared], "r", "c")
                hashes = engine.materialize(f"SELECT {_HASH} FROM {rows} r SEMI JOIN ({claims}) c ON {match}")
                supplies = mapped_values_for(model, origin, prop.name)
                edges = (
                    e
                    for given in supplies
                    for e in mapped_value_edges(engine, given, origin.dataset, InferredSchema(columns))
                )
                names = [edge.source.name for edge in edges if edge.source.name != ROWS] if supplies else origin.key
                used = frozenset(find_name(name, columns) or name for name in names)
                yield (
                    dataset,
                    TracedRows(
                        origin.dataset, used, RowHashes(hashes, list(columns.values())).matches_columns(columns)
                    ),
                )
                claims = f"FROM {engine.materialize(f'FROM ({claims}) c ANTI JOIN {rows} r ON {match}')}"
                if not engine.exists(claims):
                    return
            made = Provenance.at(made.ledger, made.table, made.entry.id - 1)  # type: ignore[assignment]
        self.notes.append(
            f"A {prop.name} stands in for a refused row, and is from before {self._model.name} last changed its form."
        )
