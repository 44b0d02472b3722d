"""The step of a trace that leads from objects to the datasets that their mappings read.

For each property it takes the claims that won, and finds the dataset rows that gave them by mapping those rows again.
If an action gave the value, that is noted instead.
"""

from collections.abc import Iterator
from typing import Any

from forge_dagster.core.quoting import equal_on, ident, literal
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import INTERNAL_PREFIX, InferredSchema
from forge_dagster.lineage.flows import mapped_value_edges, mapped_values_for
from forge_dagster.lineage.provenance import Provenance
from forge_dagster.lineage.traced_rows import RowHashes, TracedRows, row_hash_sql
from forge_dagster.ontology.creations import creations_in_force, is_created_sql
from forge_dagster.ontology.model import CompiledMapping, PropertyDef, TypeModel
from forge_dagster.ontology.objects.resolution import INSTANT_COLUMN, OBJECT_COLUMN, claims_at_sql, winner_column
from forge_dagster.ontology.published import PublishedType
from forge_dagster.ontology.records.mapping_queries import MappingQueries
from forge_dagster.ontology.type_decisions import Edit, edit_mapping_and_record
from forge_dagster.ontology.values.sets import ELEMENT, any_sql, filter_sql
from forge_dagster.sql.column_lineage.edges import ROWS
from forge_dagster.sql.engine import Engine

_HASH = f"{INTERNAL_PREFIX}hash"


class WinningRows:
    """Finds the rows behind the values that some objects have at one instant.

    `claims` is a table of their claims. `only_value` narrows a set to the value that has this text.
    """

    def __init__(
        self, published: PublishedType, build: Provenance, claims: str, instant: str, only_value: str | None = None
    ) -> None:
        self._only_value = only_value
        self._engine = engine = published.engine
        self._build = build
        self._published = published
        self._model = self._published.model
        self._claims = claims_at_sql(f"FROM {claims}", instant)
        self._resolved = engine.materialize(self._published.resolver.resolve_sql(self._claims))
        #: The edits that won. `dataset_rows` fills this.
        self.edits: list[dict[str, Any]] = []
        #: Why some rows could not be found. `dataset_rows` fills this too.
        self.notes: list[str] = []

    def dataset_rows(self, properties: frozenset[str]) -> Iterator[tuple[Provenance, TracedRows]]:
        """Yield the datasets and rows that gave some properties their values. Without any, the keys are followed."""
        for prop in self._model.stored_behind(properties or self._model.keys):
            self._note_edits(prop)
            winners = self._winning_claims(prop)
            mappings = f"SELECT DISTINCT mapping FROM {winners} WHERE NOT {is_created_sql()} ORDER BY 1"
            for (mapping,) in self._engine.rows(mappings):
                yield from self._rows_of_mapping(prop, mapping, f"FROM {winners} WHERE mapping = {literal(mapping)}")

    def _winning_claims(self, prop: PropertyDef) -> str:
        """Return a table of the claims that gave a property its value. Where it has none, those that could have."""
        winner = f"o.{winner_column(prop.name)}"
        has_won = f"c.record = {winner}"
        could_have_won = "true"
        has_no_value = f"{winner} IS NULL"
        if prop.name not in self._model.keys:
            has_won += f" AND c.{prop.value_column} = o.{ident(prop.name)}"
            could_have_won = f"c.mapping IN {literal(prop.fed_by)}::TEXT[]"
        if prop.many:
            gave_value = f"{ELEMENT}.record = c.record AND list_contains(c.{prop.value_column}, {ELEMENT}.value)"
            has_won, has_no_value = any_sql(self._origins_sql(prop), gave_value), f"len({winner}) = 0"
        return self._engine.materialize(
            f"SELECT c.* FROM ({self._claims}) c JOIN {self._resolved} o ON c.object = o.{OBJECT_COLUMN} "
            f"WHERE if({has_no_value}, {could_have_won}, {has_won})"
        )

    def _origins_sql(self, prop: PropertyDef) -> str:
        """Return SQL for the origins of a set in the resolved row `o`, as far as they are followed."""
        origins = f"o.{winner_column(prop.name)}"
        if self._only_value is None:
            return origins
        return filter_sql(origins, f"{prop.element.as_text_sql(f'{ELEMENT}.value')} = {literal(self._only_value)}")

    def _deciding_records_sql(self, prop: PropertyDef) -> str:
        """Return the query for the records that gave a property its values, or took a value out of its set."""
        if not prop.many:
            return f"SELECT {winner_column(prop.name)} FROM {self._resolved}"
        records = f"SELECT unnest({self._origins_sql(prop)}).record FROM {self._resolved} o"
        edits = self._published.resolver.edit_queries.get(prop.name)
        if edits is None or self._only_value is not None:
            return records
        is_valid = f"e.object = {OBJECT_COLUMN}::TEXT AND e.since <= {INSTANT_COLUMN} AND {INSTANT_COLUMN} < e.until"
        return f"{records} UNION SELECT e.record FROM ({edits}) e JOIN {self._resolved} ON {is_valid}"

    def _note_edits(self, prop: PropertyDef) -> None:
        decisions = self._published.type_decisions
        edits = [edit for edit in decisions.edits_in_force if edit.property == prop.name]
        edits += [
            Edit(each, decisions.objects[each.id], prop.name, None) for each in creations_in_force(decisions.actions)
        ]
        if not edits:
            return
        winners = {record for (record,) in self._engine.rows(self._deciding_records_sql(prop))}
        # One action may have changed several values of a set.
        for edit in {edit.decision.id: edit for edit in edits}.values():
            _, record = edit_mapping_and_record(edit.decision)
            if record in winners:
                self.edits.append(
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
                )

    def _rows_of_mapping(self, prop: PropertyDef, name: str, claims: str) -> Iterator[tuple[Provenance, TracedRows]]:
        """Yield the rows of one mapping's dataset that gave these claims.

        When a row is refused, its record keeps the last accepted values. Those came from an earlier state of the
        dataset, so the search goes back through the type's builds until every claim has its row.
        """
        searched_versions = set()
        for build, model in self._builds_with(prop, name):
            mapping = model.mappings[name]
            dataset = build.inputs[mapping.dataset]
            if dataset.state.version in searched_versions:
                continue
            searched_versions.add(dataset.state.version)
            columns = dataset.state.columns
            mapped = self._map_again(model, mapping, dataset, claims)

            compared = ["record", "valid_from"]
            # References and keys follow merges, so they may differ from what the row gave.
            if not prop.target and prop.name not in model.keys:
                compared.append(f"v_{prop.name}")
            gave_claim = equal_on(compared, "r", "c")
            hashes = self._engine.materialize(f"SELECT {_HASH} FROM {mapped} r SEMI JOIN ({claims}) c ON {gave_claim}")
            condition = RowHashes(hashes, list(columns.values())).matches_columns(columns)
            used = columns_used(self._engine, model, mapping, prop.name, columns)
            yield dataset, TracedRows(mapping.dataset, used, condition)

            claims = "FROM " + self._engine.materialize(f"FROM ({claims}) c ANTI JOIN {mapped} r ON {gave_claim}")
            if not self._engine.exists(claims):
                return
        self.notes.append(
            f"A {prop.name} stands in for a refused row, and is from before {self._model.name} last changed its form."
        )

    def _builds_with(self, prop: PropertyDef, mapping: str) -> Iterator[tuple[Provenance, TypeModel]]:
        """Yield the type's builds from the traced one backwards, while they have the mapping and the same property."""
        build: Provenance | None = self._build
        while build is not None:
            model = build.recipe
            if not isinstance(model, TypeModel):
                return
            if mapping not in model.mappings or model.columns.get(prop.name) != prop.type:
                return
            yield build, model
            build = Provenance.at(build.ledger, build.table, build.entry.id - 1)

    def _map_again(self, model: TypeModel, mapping: CompiledMapping, dataset: Provenance, claims: str) -> str:
        """Map the dataset's rows for the claims' records, and return a table of the accepted ones with their hashes."""
        columns = dataset.state.columns
        scan = self._engine.scan(dataset.state)
        rows = f"FROM ({scan}) WHERE {mapping.record_id_sql} IN (SELECT record FROM ({claims}))"
        row_hash = {_HASH: row_hash_sql(map(ident, columns), columns.values())}
        checked = MappingQueries(self._engine, model, mapping, columns).checked_rows_sql(rows, along=row_hash)
        return self._engine.materialize(f"FROM ({checked}) WHERE faults IS NULL")


def columns_used(
    engine: Engine, model: TypeModel, mapping: CompiledMapping, name: str, columns: dict[str, str]
) -> frozenset[str]:
    """Return the dataset's columns that a mapping reads for a property, or its key if it does not feed that."""
    values = mapped_values_for(model, mapping, name)
    names = [] if values else list(mapping.key)
    for value in values:
        edges = mapped_value_edges(engine, value, mapping.dataset, InferredSchema(columns))
        names += [edge.source.name for edge in edges if edge.source.name != ROWS]
    return frozenset(find_name(each, columns) or each for each in names)
