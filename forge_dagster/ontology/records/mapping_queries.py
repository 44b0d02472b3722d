"""A mapping as SQL: each row of its dataset as a row of a record, with the faults that refuse it."""

from collections.abc import Mapping

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.quoting import ident, idents, literal
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import INTERNAL_PREFIX
from forge_dagster.ontology.model import (
    CompiledField,
    CompiledMapping,
    PropertyDef,
    TypeModel,
    composite_key_sql,
    is_arrival_column,
)
from forge_dagster.ontology.values.conversion import Conversion, fault_list_sql, limit_faults, with_conversions_sql
from forge_dagster.ontology.versions.record_migration import RecordMigrator
from forge_dagster.sql.engine import Engine, empty_table_sql


class MappingQueries:
    """The queries of one mapping over a dataset with these columns."""

    def __init__(self, engine: Engine, model: TypeModel, origin: CompiledMapping, columns: Mapping[str, str]) -> None:
        self.mapping, self._present = origin, model
        self._carrier = RecordMigrator(engine, model, origin.pinned) if origin.pinned else None
        model = model.at_version(origin.pinned) if origin.pinned else model
        self._engine, self._model, self._columns = engine, model, columns
        self._conversions: list[tuple[str | None, Conversion]] = []
        #: The SQL of each column of the records that this mapping fills.
        self._picks = {"mapping": literal(origin.name), "record": origin.record_id_sql}
        # Only its values can tell which row has no key.
        whole = ", ".join(f"{ident(name)} := {ident(name)}" for name in columns)
        named = Conversion.of_value("", f"to_json(struct_pack({whole}))", TEXT)
        blank = " AND ".join(f"coalesce(trim({ident(name)}::TEXT), '') = ''" for name in origin.key)
        named.faults.append((blank, literal(f"the record key {', '.join(origin.key)} is empty")))
        self._conversions.append((None, named))
        self._times = self._take_times()
        if quality := origin.about.get("quality"):
            conversion = self._start("quality", quality)
            conversion.to_type("DOUBLE")
            self._picks["quality"] = conversion.value
        for prop in model.stored_properties:
            if supply := origin.supplies.get(prop.name):
                self._take(prop, supply)
            elif prop.name in model.keys:
                self._picks[f"v_{prop.name}"] = origin.record_id_sql

    @property
    def _key(self) -> dict[str, str]:
        """Rows of one record agree in these. They are cheaper to compare than its name."""
        key = (self._column(name, "") for name in self.mapping.key)
        return {
            f"{INTERNAL_PREFIX}key{i}": f"coalesce({c.value}, '')" if c.value_type == TEXT else c.value
            for i, c in enumerate(key)
        }

    def record_counts_sql(self, rows: str) -> str:
        """Each record with its number of rows."""
        picks = ", ".join(f"{sql} AS {alias}" for alias, sql in self._key.items())
        return f"SELECT {picks}, count(*) AS copies FROM ({rows}) GROUP BY ALL"

    def record_ids_sql(self, records: str) -> str:
        return f"SELECT {literal(self.mapping.name + ':')} || {composite_key_sql(list(self._key))} AS record FROM {records}"

    def rows_of_records_sql(self, rows: str, records: str, how: str = "SEMI") -> str:
        same = " AND ".join(f"{sql} IS NOT DISTINCT FROM {alias}" for alias, sql in self._key.items())
        return f"FROM ({rows}) {how} JOIN (SELECT {', '.join(self._key)} FROM {records}) ON {same}"

    @property
    def filled_columns(self) -> list[str]:
        """The columns of the records that this mapping fills."""
        return (
            [name for name in self._present.record_columns if not is_arrival_column(name)]
            if self._carrier
            else [*self._picks]
        )

    def accepted_rows_sql(self, rows: str) -> str:
        """The rows without a fault, with only the columns that this mapping fills."""
        if self._carrier:
            return f"SELECT {idents(self.filled_columns)} FROM ({self.checked_rows_sql(rows)}) WHERE faults IS NULL"
        picks = ", ".join(f"{sql} AS {ident(name)}" for name, sql in self._picks.items())
        return f"SELECT {picks} FROM ({self._converted(rows)}) WHERE NOT ({self._faulty})"

    def checked_rows_sql(self, rows: str, faulty_only: bool = False, along: Mapping[str, str] | None = None) -> str:
        """With every column that a record gives, its `faults`, and whether it is `untimed` for one of them.

        `along` holds SQL over the dataset's row for further columns.
        """
        given = {name: type_ for name, type_ in self._model.record_columns.items() if not is_arrival_column(name)}
        picks = [f"CAST({self._picks.get(name, 'NULL')} AS {type_}) AS {ident(name)}" for name, type_ in given.items()]
        more = {
            "faults": f"CASE WHEN {self._faulty} THEN {fault_list_sql(self._conversions)} END",
            "untimed": " OR ".join(f"{each.reason_sql} IS NOT NULL" for each in self._times) or "false",
            **(along or {}),
        }
        picks += [f"{sql} AS {name}" for name, sql in more.items()]
        query = f"SELECT {', '.join(picks)} FROM ({self._converted(rows)})"
        if self._carrier:
            query = self._carrier.records_sql(query, [*given, *more])
            return f"FROM ({query}) WHERE faults IS NOT NULL" if faulty_only else query
        return f"{query} WHERE {self._faulty}" if faulty_only else query

    @property
    def _faulty(self) -> str:
        conditions = (condition for _, each in self._conversions for condition, _ in each.faults)
        return " OR ".join(f"({condition}) IS TRUE" for condition in conditions)

    def _converted(self, rows: str) -> str:
        return with_conversions_sql(rows, [conversion for _, conversion in self._conversions])

    def _column(self, name: str, alias: str) -> Conversion:
        return Conversion.of_value(alias, ident(name), self._columns[find_name(name, self._columns) or name])

    def _start(self, name: str, supply: CompiledField) -> Conversion:
        alias, feed = f"{INTERNAL_PREFIX}c{len(self._conversions)}", supply.feed
        if feed.sql:
            conversion = Conversion.of_sql(self._engine, alias, feed.sql, empty_table_sql(self._columns))
        else:
            conversion = self._column(feed.columns[0], alias)
        if feed.values is not None:
            conversion.look_up(feed.values)
        self._conversions.append((name, conversion))
        return conversion

    def _take_times(self) -> list[Conversion]:
        bounds = []
        for name, unbounded in (("valid_from", "-infinity"), ("valid_to", "infinity")):
            if supply := self.mapping.about.get(name):
                bounds.append(self._start(name, supply))
                bounds[-1].to_valid_time(supply.feed.timezone, unbounded)
                self._picks[name] = bounds[-1].value
        if len(bounds) > 1:
            bounds[1].faults.append((f"{bounds[1].value} < {bounds[0].value}", literal("this is before valid_from")))
        return bounds

    def _take(self, prop: PropertyDef, supply: CompiledField) -> None:
        feed, conversion = supply.feed, self._start(prop.name, supply)
        if prop.target or prop.kind == "enum" or prop.name in self._model.keys:
            conversion.blank_to_null()
        if feed.keyed_by is not None:
            parts = [conversion.value, *map(ident, feed.column[1:])]
            filled = " OR ".join(f"trim({part}::TEXT) <> ''" for part in parts)
            conversion.value = (
                f"CASE WHEN {filled} THEN {literal(feed.keyed_by + ':')} || {composite_key_sql(parts)} END"
            )
        elif feed.lat is not None:
            conversion.to_point(self._engine, self._column(feed.lat, f"{conversion.alias}_lat"))
        elif supply.scaling:
            conversion.to_unit(supply.scaling, prop.scale)
        else:
            conversion.to_property(self._engine, prop, feed.timezone)
        conversion.faults += limit_faults(prop, conversion.value)
        value = conversion.value
        if prop.name in self._model.keys and prop.kind == "text":
            value = f"coalesce({value}, {self.mapping.record_id_sql})"
        elif prop.name in self._model.keys:
            conversion.faults.append((f"{value} IS NULL", literal("the key is empty")))
        self._picks[f"{'v' if feed.keyed_by is None else 'of'}_{prop.name}"] = value
