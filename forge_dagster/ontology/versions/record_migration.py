"""Generates the SQL that turns rows of one version of a type into rows of another.

Each migration on the way is one SELECT around the previous one. For `forward: {weight: weight * 1000}`, in outline:

    SELECT number, CAST(weight * 1000 AS DOUBLE) AS weight, name FROM (<rows of version 1>)

Going forward, values are converted and checked as a mapping's are, and the faults are listed with the row. Going
backward only serves readers of an old version, so it is a plain projection.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from forge_dagster.core.caching import cached_property
from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.quoting import ident, idents, literal
from forge_dagster.core.tables import INTERNAL_PREFIX
from forge_dagster.ontology.creations import is_created_sql
from forge_dagster.ontology.model import PropertyDef, TypeModel, TypeVersion
from forge_dagster.ontology.values.conversion import (
    FAULT_LIST_TYPE,
    LEFT_OUT,
    Conversion,
    fault_list_sql,
    limit_faults,
    refused_elements_sql,
    try_sql,
    with_conversions_sql,
)
from forge_dagster.ontology.values.sets import ELEMENT, as_set_sql, filter_sql, null_if_empty_sql
from forge_dagster.sql.engine import Engine, empty_table_sql, values_sql

#: The column with the list of a row's values that do not fit the new version.
MIGRATION_FAULTS = f"{INTERNAL_PREFIX}misfits"
#: The column with the whole original row of a record, as a struct.
_OLD_ROW = f"{INTERNAL_PREFIX}row"
_FAILED = f"{INTERNAL_PREFIX}failed"
#: An object's values as text, by property.
TextRow = Mapping[str, str | None]


def downgrade_sql(model: TypeModel, objects: str, number: int, along: Sequence[str] = ()) -> str:
    """Return the query for objects of the current version in an earlier one. The columns `along` pass through.

    The text goes into the digest of a `VersionStep`, so it must not change.
    """
    # For the current version itself, one SELECT still picks its columns.
    for version in reversed(model.earlier[number - 1 :] or [model]):
        selected = []
        for prop in version.slots:
            selected.append(f"{_backward_sql(version, prop)} AS {ident(prop.name)}")
        objects = f"SELECT {', '.join([*selected, *along])} FROM ({objects})"
    return objects


def _backward_sql(version: TypeVersion, prop: PropertyDef) -> str:
    """Return SQL for a property of a version, over an object of the next one."""
    if prop.name not in version.backward:
        return f"CAST({ident(prop.name)} AS {prop.type})"
    value = f"CAST({version.backward[prop.name].sql} AS {prop.type})"
    return as_set_sql(value) if prop.many else value


def try_downgrade_sql(model: TypeModel, number: int, engine: Engine, objects: str, along: Sequence[str]) -> str:
    """Return the same as `downgrade_sql`, but with NULL where a formula fails. `_FAILED` tells in which rows."""
    rows = f"SELECT *, false AS {_FAILED} FROM ({objects})"
    for older, newer in reversed(list(pairwise(model.versions[number - 1 :]))):
        tried = {
            name: try_sql(engine, _backward_sql(older, older.get_property(name)), empty_table_sql(newer.columns))
            for name in older.backward
        }
        selected = [f"({tried[name]}).v AS {ident(name)}" if name in tried else ident(name) for name in older.columns]
        has_failed = " OR ".join([_FAILED, *(f"{result} IS NULL" for result in tried.values())])
        rows = f"SELECT {', '.join([*selected, *along])}, {has_failed} AS {_FAILED} FROM ({rows})"
    return rows


def downgrade_failures_sql(model: TypeModel, number: int, engine: Engine, objects: str) -> str:
    """Return the query for each `object` for which a `backward` formula fails on the way to an earlier version."""
    key = f"{INTERNAL_PREFIX}key"
    rows = f"SELECT *, concat_ws('|', {idents(model.keys)}) AS {key} FROM ({objects})"
    return f"SELECT {key} AS object FROM ({try_downgrade_sql(model, number, engine, rows, [key])}) WHERE {_FAILED}"


def backward_sources(model: TypeModel, number: int) -> dict[str, frozenset[str]]:
    """Map the properties of an earlier version to those of the current one that they are computed from."""
    sources = {name: frozenset([name]) for name in model.columns}
    for version in reversed(model.earlier[number - 1 :]):
        inputs = {
            name: version.backward[name].uses if name in version.backward else (name,) for name in version.columns
        }
        sources = {name: frozenset().union(*(sources[each] for each in used)) for name, used in inputs.items()}
    return sources


def source_properties(versions: Sequence[TypeVersion]) -> dict[str, frozenset[str]]:
    """Map the stored properties of the last version to those of the first version that they are made from.

    One that a migration fills with a constant is made from none. One that gets no value at all is left out.
    """
    sources = {prop.name: frozenset([prop.name]) for prop in versions[0].stored_properties}
    for old, new in pairwise(versions):
        inputs: dict[str, tuple[str, ...]] = {prop.name: (prop.name,) for prop in new.stored_properties}
        inputs |= {name: formula.uses for name, formula in old.forward.items()}
        sources = {
            name: frozenset(source for old_name in used for source in sources.get(old_name, ()))
            for name, used in inputs.items()
            if not used or any(old_name in sources for old_name in used)
        }
    return sources


def successor_properties(versions: Sequence[TypeVersion], names: Iterable[str]) -> list[str]:
    """Return the properties of the last version that are made from any of these of the first version."""
    old_names = set(names)
    return [name for name, sources in source_properties(versions).items() if sources & old_names]


@dataclass(frozen=True)
class RecordMigrator:
    """Migrates records, objects or single values from an earlier version to that of the model."""

    engine: Engine
    model: TypeModel
    from_version: int

    @property
    def _versions(self) -> tuple[TypeVersion, ...]:
        return self.model.versions[self.from_version - 1 :]

    @property
    def changes_keys(self) -> bool:
        """Whether an object may have another key afterwards."""
        return any(
            old.keys != new.keys or any(key in old.forward for key in new.keys) for old, new in pairwise(self._versions)
        )

    @cached_property
    def sources(self) -> dict[str, frozenset[str]]:
        """For each current property, the old ones that it is made from."""
        return source_properties(self._versions)

    def successors(self, names: Iterable[str]) -> list[str]:
        """Return the current properties that are made from any of these old ones."""
        return successor_properties(self._versions, names)

    def editable_successors(self, names: Iterable[str]) -> list[str]:
        """Return the current properties that an edit of these old ones sets. An edit never sets the key."""
        return [name for name in self.successors(names) if name not in self.model.keys]

    def sets_among(self, names: Iterable[str]) -> list[str]:
        """Return those of some current properties that have `many`. An edit has to store what they were `before`."""
        return [name for name in names if self.model.get_property(name).many]

    def migrate_values(self, rows: Sequence[TextRow]) -> list[tuple[TextRow, dict[str, str]]]:
        """Migrate a few rows. Return each with the reason, by property, for every value that does not fit."""
        old_columns = self._versions[0].stored_columns
        position = f"{INTERNAL_PREFIX}position"
        given = values_sql(
            {position: "BIGINT", **dict.fromkeys(old_columns, TEXT)},
            ([number, *map(row.get, old_columns)] for number, row in enumerate(rows)),
        )
        typed = ", ".join(
            f"{prop.decode_sql(ident(prop.name))} AS {ident(prop.name)}" for prop in self._versions[0].stored_properties
        )
        migrated = self.objects_sql(f"SELECT {position}, {typed} FROM ({given})", [position])
        query = f"SELECT {text_row_sql(self.model)}, {MIGRATION_FAULTS} FROM ({migrated}) ORDER BY {position}"
        return [
            (row, {fault["property"]: fault["reason"] for fault in faults}) for row, faults in self.engine.rows(query)
        ]

    def objects_sql(self, rows: str, along: Sequence[str] = ()) -> str:
        """Return the query that migrates rows with a column for each stored property.

        The result also has `MIGRATION_FAULTS`, and the columns `along`, which pass through.
        """
        return self._with_limit_faults_sql(self._forward_sql(rows, along))

    def records_sql(self, rows: str, columns: Sequence[str]) -> str:
        """Return the query that migrates rows of records with these columns. What does not fit is added to `faults`.

        If the rows have `LEFT_OUT`, as a mapping's do, what does not fit into a set is added there instead.
        If the rows have `arrived`, each value gets the latest arrival among those that it is made from.
        """
        old = self.model.at_version(self.from_version)
        old_columns = {
            column
            for prop in old.stored_properties
            for column in (prop.value_column, prop.arrival_column, prop.target_record_column)
        }
        quoted_columns = [ident(name) for name in columns]
        selected = {column: f"{_OLD_ROW}.{column}" for column in quoted_columns if column not in old_columns}
        for prop in self.model.stored_properties:
            sources = [old.get_property(name) for name in sorted(self.sources.get(prop.name, ()))]
            selected |= self._record_columns_of(prop, sources, quoted_columns)
        misfits = MIGRATION_FAULTS
        if left_out := selected.get(ident(LEFT_OUT)):
            sets = [prop.name for prop in self.model.stored_properties if prop.many]
            is_of_set = f"list_contains({literal(sets)}::TEXT[], {ELEMENT}.property)"
            selected[ident(LEFT_OUT)] = f"list_concat({left_out}, {filter_sql(misfits, is_of_set)})"
            misfits = filter_sql(misfits, f"NOT {is_of_set}")
        faults = [selected.pop(ident("faults"), "NULL"), misfits, *self._empty_key_faults()]
        selected["faults"] = f"nullif(list_concat({', '.join(faults)}), [])"

        # Callers combine this with other queries by position, so the columns of records come first, in their order.
        leading = [column for column in map(ident, self.model.record_columns) if column in selected]
        order = dict.fromkeys([*leading, "faults", *selected])
        select_list = ", ".join(f"{selected[column]} AS {column}" for column in order)
        return f"SELECT {select_list} FROM ({self._record_values_sql(old, rows, quoted_columns)})"

    def _record_values_sql(self, old: TypeModel, rows: str, quoted_columns: Sequence[str]) -> str:
        """Return the query for the migrated values of records, under their properties' names, and `_OLD_ROW`."""
        old_row = ", ".join(f"{column} := {column}" for column in quoted_columns)
        unpacked = f"SELECT {old.record_values_sql}, struct_pack({old_row}) AS {_OLD_ROW} FROM ({rows})"
        # A row keeps only the properties that its mapping gives in the current version.
        mapping = f"{_OLD_ROW}.mapping"
        still_given = ", ".join(
            f"if({mapping} IN {literal(prop.fed_by)}::TEXT[] OR {is_created_sql(mapping)}, {ident(prop.name)}, NULL) "
            f"AS {ident(prop.name)}"
            for prop in self.model.stored_properties
        )
        migrated = self._forward_sql(unpacked, [_OLD_ROW])
        return self._with_limit_faults_sql(f"SELECT * REPLACE ({still_given}) FROM ({migrated})")

    def _record_columns_of(
        self, prop: PropertyDef, sources: Sequence[PropertyDef], quoted_columns: Sequence[str]
    ) -> dict[str, str]:
        """Return the SQL for each of a property's columns among the records, given the old properties behind it."""
        value = null_if_empty_sql(ident(prop.name)) if prop.many else ident(prop.name)
        if self.model.defaults_to_record_id(prop):
            value = f"coalesce({value}, {_OLD_ROW}.record)"
        selected = {prop.value_column: value}
        if prop.by_record:
            targets = [
                f"{_OLD_ROW}.{source.target_record_column}"
                for source in sources
                if source.target_record_column in quoted_columns
            ]
            selected[prop.target_record_column] = f"coalesce({', '.join([*targets, 'NULL::TEXT'])})"
        if ident("arrived") in quoted_columns:
            row_arrival = f"{_OLD_ROW}.arrived"
            arrivals = [f"coalesce({_OLD_ROW}.{source.arrival_column}, {row_arrival})" for source in sources]
            selected[prop.arrival_column] = f"nullif(greatest({', '.join(arrivals) or row_arrival}), {row_arrival})"
        return selected

    def _empty_key_faults(self) -> list[str]:
        """Return SQL for a list with one fault, or NULL, for each key that a migrated record must have."""
        faults = []
        for prop in self.model.key_properties:
            if not self.model.defaults_to_record_id(prop) and not prop.by_record:
                fault = f"{{property: {literal(prop.name)}, value: NULL, reason: 'the key is empty'}}"
                faults.append(f"if({ident(prop.name)} IS NULL, [{fault}]::{FAULT_LIST_TYPE}, NULL)")
        return faults

    def _forward_sql(self, rows: str, along: Sequence[str]) -> str:
        """Return the query that applies the `forward` formulas of each version in turn."""
        rows = f"SELECT *, []::{FAULT_LIST_TYPE} AS {MIGRATION_FAULTS} FROM ({rows})"
        for old, new in pairwise(self._versions):
            rows = with_empty_sets_sql(old, rows)
            values = {name: ident(name) for name in old.stored_columns}
            conversions = {}
            for number, (name, formula) in enumerate(old.forward.items()):
                alias = f"{INTERNAL_PREFIX}m{number}"
                conversion = Conversion.of_sql(self.engine, alias, formula.sql, empty_table_sql(old.stored_columns))
                conversion.to_property(self.engine, new.get_property(name))
                conversions[name] = conversion
                values[name] = conversion.value
            selected = [
                f"CAST({values.get(name, 'NULL')} AS {type_}) AS {ident(name)}"
                for name, type_ in new.stored_columns.items()
            ]
            selected += [_with_faults_of(conversions), *along]
            rows = f"SELECT {', '.join(selected)} FROM ({with_conversions_sql(rows, list(conversions.values()))})"
        return rows

    def _with_limit_faults_sql(self, rows: str) -> str:
        """Return the rows with a fault for each value outside the limits. Only those of the last version count."""
        checks, replaced = {}, []
        for number, prop in enumerate(self.model.stored_properties):
            check = Conversion.of_value(f"{INTERNAL_PREFIX}limit{number}", ident(prop.name), prop.type)
            if prop.many:
                check.to_set(prop, partial(_check_limits, prop.element))
                replaced.append(f"{check.value} AS {ident(prop.name)}")
            else:
                _check_limits(prop, check)
            if check.faults or prop.many:
                checks[prop.name] = check
        checked = with_conversions_sql(rows, list(checks.values()))
        return f"SELECT * REPLACE ({', '.join([*replaced, _with_faults_of(checks)])}) FROM ({checked})"


def _check_limits(prop: PropertyDef, check: Conversion) -> None:
    check.faults += limit_faults(prop, check.value)


def _with_faults_of(conversions: Mapping[str, Conversion]) -> str:
    """Return the SELECT item for `MIGRATION_FAULTS` with what these conversions refuse, by property, added."""
    lists = [MIGRATION_FAULTS, fault_list_sql(conversions.items())]
    if any(conversion.refused_elements for conversion in conversions.values()):
        lists.append(refused_elements_sql(conversions.items()))
    return f"{' || '.join(lists)} AS {MIGRATION_FAULTS}"


def with_empty_sets_sql(version: TypeVersion, rows: str) -> str:
    """Return the rows with the empty list for each set that is NULL, so that a formula sees records as objects."""
    names = [ident(prop.name) for prop in version.stored_properties if prop.many]
    replaced = ", ".join(f"coalesce({name}, []) AS {name}" for name in names)
    return f"SELECT * REPLACE ({replaced}) FROM ({rows})" if names else rows


def text_row_sql(version: TypeVersion) -> str:
    """Return SQL for an object's stored properties as a struct of texts, which Python receives as a `TextRow`."""
    fields = ", ".join(f"{ident(prop.name)}: {prop.encode_sql(ident(prop.name))}" for prop in version.stored_properties)
    return f"{{{fields}}}"
