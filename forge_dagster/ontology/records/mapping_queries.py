"""Generates the SQL of one mapping, which turns each row of its dataset into a row of a record.

For `{mapping: crm, key: id, properties: {credit: amount}}`, `checked_rows_sql` is in outline:

    SELECT 'crm' AS mapping, 'crm:' || id AS record, c1_0 AS v_credit, ...,
           CASE WHEN <any fault> THEN [{property: 'credit', value: amount::TEXT, reason: ...}] END AS faults
    FROM (SELECT *, TRY_CAST(amount AS DOUBLE) AS c1_0 FROM customers)

A mapping that is pinned to an old version gives rows of that version, which are then migrated.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Literal

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.quoting import ident, idents, literal
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import INTERNAL_PREFIX
from forge_dagster.ontology.model import CompiledField, CompiledMapping, PropertyDef, TypeModel, record_id_sql
from forge_dagster.ontology.values.conversion import (
    LEFT_OUT,
    Conversion,
    fault_list_sql,
    limit_faults,
    refused_elements_sql,
    with_conversions_sql,
)
from forge_dagster.ontology.values.sets import null_if_empty_sql
from forge_dagster.ontology.versions.record_migration import RecordMigrator
from forge_dagster.sql.engine import Engine, empty_table_sql

_HAS_FAULT = f"{INTERNAL_PREFIX}has_fault"


class MappingQueries:
    """The queries of one mapping over a dataset with these columns. `rows` is always a query for rows of it."""

    def __init__(self, engine: Engine, model: TypeModel, mapping: CompiledMapping, columns: Mapping[str, str]) -> None:
        self.mapping = mapping
        self._engine = engine
        self._columns = columns
        self._has_sets = model.has_sets
        #: The version of the type that the mapping gives.
        self._model = model.at_version(mapping.pinned) if mapping.pinned else model
        self._migrator = RecordMigrator(engine, model, mapping.pinned) if mapping.pinned else None
        #: Each conversion with the name under which its faults are reported. That of the record key has none.
        self._conversions: list[tuple[str | None, Conversion]] = []
        #: The SQL for each column of the records that this mapping fills.
        self._selected = {"mapping": literal(mapping.name), "record": mapping.record_id_sql}

        self._add_record_key_check()
        self._valid_times = self._add_valid_times()
        self._add_quality()
        for prop in self._model.stored_properties:
            field = mapping.supplies.get(prop.name)
            if field and prop.many:
                self._add_set(prop, field)
            elif field:
                self._add_property(prop, field)
            elif prop.name in self._model.keys:
                self._selected[f"v_{prop.name}"] = mapping.record_id_sql

    @property
    def filled_columns(self) -> list[str]:
        """The columns of the records that this mapping fills."""
        return list(self._migrator.model.mapped_columns if self._migrator else self._selected)

    @property
    def all_faults_sql(self) -> str:
        """SQL over a row of `checked_rows_sql` for all that is refused of it, or NULL."""
        return f"nullif(list_concat(faults, {LEFT_OUT}), [])" if self._has_sets else "faults"

    def accepted_rows_sql(self, rows: str) -> str:
        """Return the query for the mapped rows that have no fault, with only the `filled_columns`."""
        if self._migrator:
            checked = self.checked_rows_sql(rows)
            return f"SELECT {idents(self.filled_columns)} FROM ({checked}) WHERE {self.all_faults_sql} IS NULL"
        selected = ", ".join(f"{sql} AS {ident(name)}" for name, sql in self._selected.items())
        return f"SELECT {selected} FROM ({self._converted_sql(rows)}) WHERE NOT {_HAS_FAULT}"

    def checked_rows_sql(self, rows: str, *, faulty_only: bool = False, along: Mapping[str, str] | None = None) -> str:
        """Return the query for the mapped rows, with all columns of records but the arrivals, and two more.

        `faults` lists the refused values, and is NULL for a valid row. `untimed` says that a bound of the valid time
        is among them. A type with sets also has `LEFT_OUT`, for the elements that are refused without their row.
        `along` adds further columns, each as SQL over the dataset's row.
        """
        columns = self._model.mapped_columns
        faults = f"CASE WHEN {_HAS_FAULT} THEN {fault_list_sql(self._conversions)} END"
        extra = {
            "faults": faults,
            "untimed": " OR ".join(f"{bound.reason_sql} IS NOT NULL" for bound in self._valid_times) or "false",
        }
        if self._has_sets:
            extra["faults"] = f"nullif({faults}, [])"
            extra[LEFT_OUT] = f"CASE WHEN {_HAS_FAULT} THEN {refused_elements_sql(self._conversions)} END"
        extra |= along or {}
        selected = [
            f"CAST({self._selected.get(name, 'NULL')} AS {type_}) AS {ident(name)}" for name, type_ in columns.items()
        ]
        selected += [f"{sql} AS {name}" for name, sql in extra.items()]
        query = f"SELECT {', '.join(selected)} FROM ({self._converted_sql(rows)})"
        if self._migrator:
            query = self._migrator.records_sql(query, [*columns, *extra])
            return f"FROM ({query}) WHERE {self.all_faults_sql} IS NOT NULL" if faulty_only else query
        return f"{query} WHERE {_HAS_FAULT}" if faulty_only else query

    def record_counts_sql(self, rows: str) -> str:
        """Return the query for the key of each record, with its number of rows as `copies`."""
        key = ", ".join(f"{sql} AS {name}" for name, sql in self._key_columns.items())
        return f"SELECT {key}, count(*) AS copies FROM ({rows}) GROUP BY ALL"

    def record_ids_sql(self, records: str) -> str:
        """Return the query for the id of each record in a table that `record_counts_sql` has filled."""
        return f"SELECT {record_id_sql(self.mapping.name, list(self._key_columns))} AS record FROM {records}"

    def rows_of_records_sql(self, rows: str, records: str, join: Literal["SEMI", "ANTI"] = "SEMI") -> str:
        """Return the rows that belong to the records in such a table, or with ANTI those that do not."""
        same_key = " AND ".join(f"{sql} IS NOT DISTINCT FROM {name}" for name, sql in self._key_columns.items())
        return f"FROM ({rows}) {join} JOIN (SELECT {', '.join(self._key_columns)} FROM {records}) ON {same_key}"

    @property
    def _key_columns(self) -> dict[str, str]:
        """A name and the SQL for each part of the record key. These are cheaper to compare than the record's id."""
        columns = {}
        for number, name in enumerate(self.mapping.key):
            # NULL and empty text give the same id.
            is_text = self._type_of(name) == TEXT
            columns[f"{INTERNAL_PREFIX}key{number}"] = f"coalesce({ident(name)}, '')" if is_text else ident(name)
        return columns

    def _converted_sql(self, rows: str) -> str:
        """Return the rows with a column for each step of each conversion, and with `_HAS_FAULT`."""
        conversions = [conversion for _, conversion in self._conversions]
        faults = [f"({fault.condition}) IS TRUE" for conversion in conversions for fault in conversion.faults]
        faults += [f"(len({each.refused_elements}) > 0) IS TRUE" for each in conversions if each.refused_elements]
        # DuckDB would move a filter on this column below the conversions, and so repeat them for each fault. It does
        # not move a filter on a column that calls random(), although that term is never true.
        has_fault = " OR ".join([*faults, "random() < 0"])
        return f"SELECT *, {has_fault} AS {_HAS_FAULT} FROM ({with_conversions_sql(rows, conversions)})"

    def _type_of(self, column: str) -> str:
        return self._columns[find_name(column, self._columns) or column]

    def _start_conversion(self, name: str, field: CompiledField) -> Conversion:
        """Register the conversion of a field, and return it with the input read and its `values` translated."""
        conversion = self._read_input(name, field)
        if field.feed.values is not None:
            conversion.look_up(field.feed.values)
        return conversion

    def _read_input(self, name: str, field: CompiledField) -> Conversion:
        alias = f"{INTERNAL_PREFIX}c{len(self._conversions)}"
        spec = field.feed
        if spec.sql:
            conversion = Conversion.of_sql(self._engine, alias, spec.sql, empty_table_sql(self._columns))
        elif len(spec.column) > 1 and spec.keyed_by is None:
            conversion = self._list_of_columns(alias, spec.column)
        else:
            conversion = Conversion.of_value(alias, ident(spec.columns[0]), self._type_of(spec.columns[0]))
        self._conversions.append((name, conversion))
        return conversion

    def _list_of_columns(self, alias: str, names: Sequence[str]) -> Conversion:
        """Start from the values of several columns, some of which may be lists. If their types differ, take texts."""
        types = {self._type_of(name).removesuffix("[]") for name in names}
        list_type = f"{types.pop() if len(types) == 1 else TEXT}[]"
        lists = [ident(name) if self._type_of(name).endswith("[]") else f"[{ident(name)}]" for name in names]
        return Conversion.of_value(
            alias, f"list_concat({', '.join(f'{each}::{list_type}' for each in lists)})", list_type
        )

    def _add_record_key_check(self) -> None:
        """Refuse a row whose record key is empty. The fault shows the whole row, since nothing else identifies it."""
        whole_row = ", ".join(f"{ident(name)} := {ident(name)}" for name in self._columns)
        check = Conversion.of_value("", f"to_json(struct_pack({whole_row}))", TEXT)
        is_empty = " AND ".join(f"coalesce(trim({ident(name)}::TEXT), '') = ''" for name in self.mapping.key)
        check.refuse_if(is_empty, f"the record key {', '.join(self.mapping.key)} is empty")
        self._conversions.append((None, check))

    def _add_valid_times(self) -> list[Conversion]:
        """Add `valid_from` and `valid_to`, as far as the mapping has them, and return their conversions."""
        bounds = []
        for name, open_end in (("valid_from", "-infinity"), ("valid_to", "infinity")):
            if field := self.mapping.about.get(name):
                bound = self._start_conversion(name, field)
                bound.to_valid_time(field.feed.timezone, open_end)
                self._selected[name] = bound.value
                bounds.append(bound)
        if len(bounds) == 2:
            start, end = bounds
            end.refuse_if(f"{end.value} < {start.value}", "this is before valid_from")
        return bounds

    def _add_quality(self) -> None:
        if field := self.mapping.about.get("quality"):
            conversion = self._start_conversion("quality", field)
            conversion.to_type("DOUBLE")
            self._selected["quality"] = conversion.value

    def _add_set(self, prop: PropertyDef, field: CompiledField) -> None:
        """Convert and check each element of a field by itself, for a property with `many`."""
        conversion = self._read_input(prop.name, field)
        if field.feed.sql is None:
            # This is how a source keeps an array whose type is not declared.
            conversion.unpack_json_array()
        conversion.to_set(prop, partial(self._convert_element, prop.element, field))
        self._selected[f"v_{prop.name}"] = null_if_empty_sql(conversion.value)

    def _convert_element(self, prop: PropertyDef, field: CompiledField, element: Conversion) -> None:
        if field.feed.values is not None:
            element.look_up(field.feed.values)
            element.blank_to_null()
        if field.scaling:
            element.to_unit(field.scaling, prop.scale)
        else:
            element.to_property(self._engine, prop, field.feed.timezone)
        element.faults += limit_faults(prop, element.value)

    def _add_property(self, prop: PropertyDef, field: CompiledField) -> None:
        """Convert a field to the property's type and unit, and check its limits."""
        spec = field.feed
        is_key = prop.name in self._model.keys
        conversion = self._start_conversion(prop.name, field)
        if is_key or prop.property_type.blank_is_null:
            conversion.blank_to_null()

        if spec.keyed_by is not None:
            # The id of the target's record is stored. Its key is looked up when objects are resolved.
            parts = [conversion.value, *map(ident, spec.column[1:])]
            is_given = " OR ".join(f"trim({part}::TEXT) <> ''" for part in parts)
            conversion.value = f"CASE WHEN {is_given} THEN {record_id_sql(spec.keyed_by, parts)} END"
        elif spec.lat is not None:
            latitude = Conversion.of_value(f"{conversion.alias}_lat", ident(spec.lat), self._type_of(spec.lat))
            conversion.to_point(self._engine, latitude)
        elif field.scaling:
            conversion.to_unit(field.scaling, prop.scale)
        else:
            conversion.to_property(self._engine, prop, spec.timezone)
        conversion.faults += limit_faults(prop, conversion.value)

        value = conversion.value
        if self._model.defaults_to_record_id(prop):
            value = f"coalesce({value}, {self.mapping.record_id_sql})"
        elif is_key:
            conversion.refuse_if(f"{value} IS NULL", "the key is empty")
        column = f"v_{prop.name}" if spec.keyed_by is None else f"of_{prop.name}"
        self._selected[column] = value
