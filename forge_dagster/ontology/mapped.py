"""A mapping as SQL: each row of its dataset as a row of a record, with the faults that refuse it."""

from collections.abc import Mapping

from forge_dagster.datatypes import TEXT
from forge_dagster.engine.session import Engine, empty
from forge_dagster.ontology.conversion import Conversion, limits, listed_faults, with_steps
from forge_dagster.ontology.migration import Carrier
from forge_dagster.ontology.model import Given, Model, Origin, Slot, is_arrival, joined_key
from forge_dagster.quoting import ident, idents, literal
from forge_dagster.tables import INTERNAL, find_name


class MappedRows:
    """The queries of one mapping over a dataset with these columns."""

    def __init__(self, engine: Engine, model: Model, origin: Origin, columns: Mapping[str, str]) -> None:
        self.origin, self._present = origin, model
        self._carrier = Carrier(engine, model, origin.pinned) if origin.pinned else None
        model = model.as_of(origin.pinned) if origin.pinned else model
        self._engine, self._model, self._columns = engine, model, columns
        self._conversions: list[tuple[str | None, Conversion]] = []
        #: The SQL of each column of the records that this mapping fills.
        self._picks = {"mapping": literal(origin.name), "record": origin.record}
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
        for slot in model.stored:
            if supply := origin.supplies.get(slot.name):
                self._take(slot, supply)
            elif slot.name in model.keys:
                self._picks[f"v_{slot.name}"] = origin.record

    @property
    def _key(self) -> dict[str, str]:
        """Rows of one record agree in these. They are cheaper to compare than its name."""
        key = (self._column(name, "") for name in self.origin.key)
        return {
            f"{INTERNAL}key{i}": f"coalesce({c.value}, '')" if c.held == TEXT else c.value for i, c in enumerate(key)
        }

    def records_in(self, rows: str) -> str:
        """Each record with its number of rows."""
        picks = ", ".join(f"{sql} AS {alias}" for alias, sql in self._key.items())
        return f"SELECT {picks}, count(*) AS copies FROM ({rows}) GROUP BY ALL"

    def names_of(self, records: str) -> str:
        return f"SELECT {literal(self.origin.name + ':')} || {joined_key(list(self._key))} AS record FROM {records}"

    def rows_of(self, rows: str, records: str, how: str = "SEMI") -> str:
        same = " AND ".join(f"{sql} IS NOT DISTINCT FROM {alias}" for alias, sql in self._key.items())
        return f"FROM ({rows}) {how} JOIN (SELECT {', '.join(self._key)} FROM {records}) ON {same}"

    @property
    def filled(self) -> list[str]:
        """The columns of the records that this mapping fills."""
        return (
            [name for name in self._present.record_columns if not is_arrival(name)] if self._carrier else [*self._picks]
        )

    def accepted(self, rows: str) -> str:
        """The rows without a fault, with only the columns that this mapping fills."""
        if self._carrier:
            return f"SELECT {idents(self.filled)} FROM ({self.judged(rows)}) WHERE faults IS NULL"
        picks = ", ".join(f"{sql} AS {ident(name)}" for name, sql in self._picks.items())
        return f"SELECT {picks} FROM ({self._converted(rows)}) WHERE NOT ({self._faulty})"

    def judged(self, rows: str, faulty_only: bool = False, along: Mapping[str, str] | None = None) -> str:
        """With every column that a record gives, its `faults`, and whether it is `untimed` for one of them.

        `along` holds SQL over the dataset's row for further columns.
        """
        given = {name: type_ for name, type_ in self._model.record_columns.items() if not is_arrival(name)}
        picks = [f"CAST({self._picks.get(name, 'NULL')} AS {type_}) AS {ident(name)}" for name, type_ in given.items()]
        more = {
            "faults": f"CASE WHEN {self._faulty} THEN {listed_faults(self._conversions)} END",
            "untimed": " OR ".join(f"{each.reason} IS NOT NULL" for each in self._times) or "false",
            **(along or {}),
        }
        picks += [f"{sql} AS {name}" for name, sql in more.items()]
        query = f"SELECT {', '.join(picks)} FROM ({self._converted(rows)})"
        if self._carrier:
            query = self._carrier.records(query, [*given, *more])
            return f"FROM ({query}) WHERE faults IS NOT NULL" if faulty_only else query
        return f"{query} WHERE {self._faulty}" if faulty_only else query

    @property
    def _faulty(self) -> str:
        conditions = (condition for _, each in self._conversions for condition, _ in each.faults)
        return " OR ".join(f"({condition}) IS TRUE" for condition in conditions)

    def _converted(self, rows: str) -> str:
        return with_steps(rows, [conversion for _, conversion in self._conversions])

    def _column(self, name: str, alias: str) -> Conversion:
        return Conversion.of_value(alias, ident(name), self._columns[find_name(name, self._columns) or name])

    def _start(self, name: str, supply: Given) -> Conversion:
        alias, feed = f"{INTERNAL}c{len(self._conversions)}", supply.feed
        if feed.sql:
            conversion = Conversion.of_sql(self._engine, alias, feed.sql, empty(self._columns))
        else:
            conversion = self._column(feed.columns[0], alias)
        if feed.values is not None:
            conversion.look_up(feed.values)
        self._conversions.append((name, conversion))
        return conversion

    def _take_times(self) -> list[Conversion]:
        bounds = []
        for name, unbounded in (("valid_from", "-infinity"), ("valid_to", "infinity")):
            if supply := self.origin.about.get(name):
                bounds.append(self._start(name, supply))
                bounds[-1].to_bound(supply.feed.timezone, unbounded)
                self._picks[name] = bounds[-1].value
        if len(bounds) > 1:
            bounds[1].faults.append((f"{bounds[1].value} < {bounds[0].value}", literal("this is before valid_from")))
        return bounds

    def _take(self, slot: Slot, supply: Given) -> None:
        feed, conversion = supply.feed, self._start(slot.name, supply)
        if slot.target or slot.kind == "enum" or slot.name in self._model.keys:
            conversion.blank_to_null()
        if feed.keyed_by is not None:
            parts = [conversion.value, *map(ident, feed.column[1:])]
            filled = " OR ".join(f"trim({part}::TEXT) <> ''" for part in parts)
            conversion.value = f"CASE WHEN {filled} THEN {literal(feed.keyed_by + ':')} || {joined_key(parts)} END"
        elif feed.lat is not None:
            conversion.to_point(self._engine, self._column(feed.lat, f"{conversion.alias}_lat"))
        elif supply.scaling:
            conversion.to_unit(supply.scaling, slot.scale)
        else:
            conversion.to_slot(self._engine, slot, feed.timezone)
        conversion.faults += limits(slot, conversion.value)
        value = conversion.value
        if slot.name in self._model.keys and slot.kind == "text":
            value = f"coalesce({value}, {self.origin.record})"
        elif slot.name in self._model.keys:
            conversion.faults.append((f"{value} IS NULL", literal("the key is empty")))
        self._picks[f"{'v' if feed.keyed_by is None else 'of'}_{slot.name}"] = value
