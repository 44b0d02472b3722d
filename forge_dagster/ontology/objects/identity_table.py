"""Stores `identity.Type`, which lists each record with its object, so that other engines can read it.

It is an auxiliary table of the objects' state, and so is published, branched and rolled back with them. Queries do not
read it: `PublishedType.identity_sql` gives the same rows from the records, and also knows the pending actions.

A record's object depends only on its key and on that key's alias. Most changes touch neither, and write nothing here.
"""

from dataclasses import dataclass, replace

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.errors import NotIncrementalError
from forge_dagster.core.table_names import Namespace
from forge_dagster.core.tables import IDENTITY_AUXILIARY, WEIGHT, Field, States, TableState
from forge_dagster.ontology.model import TypeModel, records_table
from forge_dagster.ontology.objects.state import ObjectState
from forge_dagster.pipeline.context import BuildContext
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.writer import TableWriter


def with_identity_table(context: BuildContext, model: TypeModel, objects: TableState) -> TableState:
    """Return the new state of a type's objects with the identity table that belongs to it. A link has none."""
    if model.is_link:
        return objects
    table = _IdentityTable(context.engine, model, objects, context.states)
    published = context.states.get(model.table)
    previous = published.auxiliary.get(IDENTITY_AUXILIARY) if published else None
    if previous and table.can_update(context, previous):
        return objects.with_auxiliary({IDENTITY_AUXILIARY: table.update(context, previous)})
    return objects.with_auxiliary({IDENTITY_AUXILIARY: table.rewrite(previous)})


def with_missing_identity_table(objects: ObjectState) -> TableState:
    """Return a state that was published without an identity table, with the one that its pinned records give."""
    model = objects.model
    inputs = {table: state for table in _input_tables(model) if (state := objects.pinned_state(table))}
    table = _IdentityTable(objects.engine, model, objects.state, inputs)
    return objects.state.with_auxiliary({IDENTITY_AUXILIARY: table.rewrite(None)})


def _input_tables(model: TypeModel) -> list[str]:
    return [records_table(model.name), *([model.side_table("aliases")] if model.merges else [])]


@dataclass(frozen=True)
class _IdentityTable:
    """Writes the identity table for one state of a type's objects."""

    engine: Engine
    model: TypeModel
    objects: TableState
    #: They include the states of the `_input_tables`.
    states: States

    def rewrite(self, previous: TableState | None) -> TableState:
        empty = TableState(self._fields, last_field_id=self._fields[-1].id)
        return self._writer.reuse_if_unchanged(self._writer.append(empty, self._rows_sql(self._records_sql)), previous)

    def can_update(self, context: BuildContext, previous: TableState) -> bool:
        if context.previous_inputs is None or previous.fields != self._fields:
            return False
        try:
            context.require_same_columns(_input_tables(self.model))
            context.require_small_changes(_input_tables(self.model))
        except NotIncrementalError:
            return False
        return True

    def update(self, context: BuildContext, previous: TableState) -> TableState:
        """Replace the rows of the records that have gained or lost a key, or whose key names another object now."""
        records, aliases = records_table(self.model.name), self.model.side_table("aliases")
        queries = []
        if context.has_changed(records):
            change = context.change_sql(records)
            queries.append(f"SELECT record FROM ({change}) GROUP BY record, {self._key} HAVING sum({WEIGHT}) <> 0")
        if self.model.merges and context.has_changed(aliases):
            keys = f"SELECT key FROM ({context.change_sql(aliases)})"
            queries.append(f"SELECT record FROM ({self._records_sql}) WHERE {self._key} IN ({keys})")
        if not queries:
            return previous
        touched = self.engine.materialize(" UNION ".join(queries))
        if not self.engine.exists(f"FROM {touched}"):
            return previous
        rows = self._rows_sql(f"FROM ({self._records_sql}) SEMI JOIN {touched} USING (record)")
        updated = self._writer.replace_keys(previous, touched, ["record"], rows)
        # No step reads this table, so its change need not be kept.
        return replace(updated, change=None)

    def _rows_sql(self, records: str) -> str:
        if not self.model.merges:
            return f"SELECT DISTINCT record, {self._key} AS object FROM ({records})"
        aliases = self.engine.scan(self.states[self.model.side_table("aliases")])
        return (
            f"SELECT DISTINCT record, coalesce(a.object, {self._key}) AS object "
            f"FROM ({records}) LEFT JOIN ({aliases}) a ON a.key = {self._key}"
        )

    @property
    def _fields(self) -> tuple[Field, Field]:
        """The id of `object` follows that of the objects' key, so it too is never used for another data type."""
        key = next(field for field in self.objects.fields if field.name == self.model.keys[0])
        return Field(1, "record", TEXT), Field(key.id + 1, "object", key.type)

    @property
    def _key(self) -> str:
        return self.model.key_properties[0].value_column

    @property
    def _records_sql(self) -> str:
        return self.engine.scan(self.states[records_table(self.model.name)])

    @property
    def _writer(self) -> TableWriter:
        return TableWriter(self.engine, Namespace.IDENTITY.table(self.model.name), keeps_order=False)
