"""A mapping as SQL: each row of its dataset as a row of a record, with the faults that refuse it."""

from collections.abc import Mapping as Dict
from dataclasses import astuple, dataclass

from forge_dagster.datatypes import TEXT
from forge_dagster.digest import digest
from forge_dagster.engine.session import Engine, empty
from forge_dagster.errors import Place
from forge_dagster.ontology.conversion import Conversion, limits, with_steps
from forge_dagster.ontology.model import Model, Slot, joined_key
from forge_dagster.ontology.units import Scaling
from forge_dagster.quoting import ident, literal
from forge_dagster.specs.ontology import Feed, Mapping, Property
from forge_dagster.sql.expression import Expression
from forge_dagster.tables import INTERNAL, find_name


@dataclass(frozen=True)
class Supply:
    """A feed with its parsed SQL and its change of unit."""

    feed: Feed
    place: Place
    expression: Expression | None = None
    scaling: Scaling | None = None

    @property
    def code(self) -> list[object]:
        written = self.feed.model_dump(exclude={"sql", "unit", "values"}, exclude_defaults=True)
        values = sorted((self.feed.values or {}).items())
        return [
            written,
            values,
            self.expression and self.expression.fingerprint,
            self.scaling and astuple(self.scaling),
        ]


@dataclass(frozen=True)
class Mapper:
    """`supplies` are by property, and `about` holds those of `valid_from`, `valid_to` and `quality`."""

    spec: Mapping
    reads: str
    supplies: Dict[str, Supply]
    about: Dict[str, Supply]

    @property
    def name(self) -> str:
        return self.spec.mapping

    @property
    def version(self) -> str:
        """The same for every way of writing the same mapping."""
        feeds = ([(name, each[name].code) for name in sorted(each)] for each in (self.supplies, self.about))
        return digest(self.reads, self.spec.key, *feeds)[:12]

    @property
    def ends_with_next_row(self) -> bool:
        return "valid_from" in self.about and "valid_to" not in self.about

    @property
    def record(self) -> str:
        return f"{literal(self.name + ':')} || {joined_key([ident(name) for name in self.spec.key])}"


class MappedRows:
    """The queries of one mapping over a dataset with these columns."""

    def __init__(
        self, engine: Engine, model: Model, properties: Dict[str, Property], mapper: Mapper, columns: Dict[str, str]
    ) -> None:
        self.mapper = mapper
        self._engine, self._model, self._columns = engine, model, columns
        self._conversions: list[tuple[str | None, Conversion]] = []
        #: The SQL of each column of the records that this mapping fills.
        self.picks = {"mapping": literal(mapper.name), "record": mapper.record}
        # Only its values can tell which row has no key.
        whole = ", ".join(f"{ident(name)} := {ident(name)}" for name in columns)
        named = Conversion.of_value("", f"to_json(struct_pack({whole}))", TEXT)
        blank = " AND ".join(f"coalesce(trim({ident(name)}::TEXT), '') = ''" for name in mapper.spec.key)
        named.faults.append((blank, literal(f"the record key {', '.join(mapper.spec.key)} is empty")))
        self._conversions.append((None, named))
        self._times = self._take_times()
        if quality := mapper.about.get("quality"):
            conversion = self._start("quality", quality)
            conversion.to_type("DOUBLE")
            self.picks["quality"] = conversion.value
        for slot in model.stored:
            if supply := mapper.supplies.get(slot.name):
                self._take(slot, properties[slot.name], supply)
            elif slot.name in model.keys:
                self.picks[f"v_{slot.name}"] = mapper.record

    @property
    def _key(self) -> dict[str, str]:
        """Rows of one record agree in these. They are cheaper to compare than its name."""
        key = (self._column(name, "") for name in self.mapper.spec.key)
        return {
            f"{INTERNAL}key{i}": f"coalesce({c.value}, '')" if c.held == TEXT else c.value for i, c in enumerate(key)
        }

    def records_in(self, rows: str) -> str:
        """Each record with its number of rows."""
        picks = ", ".join(f"{sql} AS {alias}" for alias, sql in self._key.items())
        return f"SELECT {picks}, count(*) AS copies FROM ({rows}) GROUP BY ALL"

    def names_of(self, records: str) -> str:
        return f"SELECT {literal(self.mapper.name + ':')} || {joined_key(list(self._key))} AS record FROM {records}"

    def rows_of(self, rows: str, records: str, how: str = "SEMI") -> str:
        same = " AND ".join(f"{sql} IS NOT DISTINCT FROM {alias}" for alias, sql in self._key.items())
        return f"FROM ({rows}) {how} JOIN (SELECT {', '.join(self._key)} FROM {records}) ON {same}"

    def accepted(self, rows: str) -> str:
        """The rows without a fault, with only the columns that this mapping fills."""
        picks = ", ".join(f"{sql} AS {ident(name)}" for name, sql in self.picks.items())
        return f"SELECT {picks} FROM ({self._converted(rows)}) WHERE NOT ({self._faulty})"

    def judged(self, rows: str, faulty_only: bool = False) -> str:
        """With every column that a record gives, its `faults`, and whether it is `untimed` for one of them."""
        given = {name: type_ for name, type_ in self._model.record_columns.items() if not is_arrival(name)}
        picks = ", ".join(f"CAST({self.picks.get(name, 'NULL')} AS {t}) AS {ident(name)}" for name, t in given.items())
        faults = ", ".join(
            f"{{property: {literal(name)}::TEXT, value: {each.shown}, reason: {each.reason}}}"
            for name, each in self._conversions
        )
        listed = f"CASE WHEN {self._faulty} THEN list_filter([{faults}], lambda fault: fault.reason IS NOT NULL) END"
        untimed = " OR ".join(f"{each.reason} IS NOT NULL" for each in self._times) or "false"
        query = f"SELECT {picks}, {listed} AS faults, {untimed} AS untimed FROM ({self._converted(rows)})"
        return f"{query} WHERE {self._faulty}" if faulty_only else query

    @property
    def _faulty(self) -> str:
        conditions = (condition for _, each in self._conversions for condition, _ in each.faults)
        return " OR ".join(f"({condition}) IS TRUE" for condition in conditions)

    def _converted(self, rows: str) -> str:
        return with_steps(rows, [conversion for _, conversion in self._conversions])

    def _column(self, name: str, alias: str) -> Conversion:
        return Conversion.of_value(alias, ident(name), self._columns[find_name(name, self._columns) or name])

    def _start(self, name: str, supply: Supply) -> Conversion:
        alias, feed = f"{INTERNAL}c{len(self._conversions)}", supply.feed
        if supply.expression:
            conversion = Conversion.of_sql(self._engine, alias, supply.expression.sql, empty(self._columns))
        else:
            conversion = self._column(feed.columns[0], alias)
        if feed.values is not None:
            conversion.look_up(feed.values)
        self._conversions.append((name, conversion))
        return conversion

    def _take_times(self) -> list[Conversion]:
        bounds = []
        for name, unbounded in (("valid_from", "-infinity"), ("valid_to", "infinity")):
            if supply := self.mapper.about.get(name):
                bounds.append(self._start(name, supply))
                bounds[-1].to_bound(supply.feed.timezone, unbounded)
                self.picks[name] = bounds[-1].value
        if len(bounds) > 1:
            bounds[1].faults.append((f"{bounds[1].value} < {bounds[0].value}", literal("this is before valid_from")))
        return bounds

    def _take(self, slot: Slot, spec: Property, supply: Supply) -> None:
        feed, conversion = supply.feed, self._start(slot.name, supply)
        if slot.target or slot.kind == "enum" or slot.name in self._model.keys:
            conversion.blank_to_null()
        if feed.keyed_by is not None:
            parts = [conversion.value, *map(ident, feed.column[1:])]
            filled = " OR ".join(f"trim({part}::TEXT) <> ''" for part in parts)
            conversion.value = f"CASE WHEN {filled} THEN {literal(feed.keyed_by + ':')} || {joined_key(parts)} END"
        elif feed.lat is not None:
            conversion.to_point(self._engine, self._column(feed.lat, f"{conversion.alias}_lat"))
        elif slot.kind == "geometry":
            conversion.to_geometry(self._engine)
        elif supply.scaling:
            conversion.to_unit(supply.scaling, spec.scale)
        else:
            conversion.to_type(slot.type, feed.timezone)
        conversion.faults += limits(spec, conversion.value)
        value = conversion.value
        if slot.name in self._model.keys and slot.kind == "text":
            value = f"coalesce({value}, {self.mapper.record})"
        elif slot.name in self._model.keys:
            conversion.faults.append((f"{value} IS NULL", literal("the key is empty")))
        self.picks[f"{'v' if feed.keyed_by is None else 'of'}_{slot.name}"] = value


def is_arrival(column: str) -> bool:
    return column == "arrived" or column.startswith("at_")
