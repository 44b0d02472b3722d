"""The way from what a source gives to a property's value, and each reason to refuse it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from forge_dagster.config.read_settings import ReadSettings
from forge_dagster.core import datatypes
from forge_dagster.core.datatypes import INSTANT, TEXT
from forge_dagster.core.quoting import literal
from forge_dagster.core.wording import format_list
from forge_dagster.ontology.model import PropertyDef
from forge_dagster.ontology.spec import TypedValueSpec
from forge_dagster.ontology.values.units import INPUT_DECIMAL, UnitScaling
from forge_dagster.sql.casts.dates import is_before_year_one
from forge_dagster.sql.casts.values import Conventions, convert_cell_sql, trimmed_cell_sql
from forge_dagster.sql.engine import Engine, SqlError

_TYPES = {
    **dict.fromkeys(("text", "enum"), TEXT),
    "integer": "BIGINT",
    "number": "DOUBLE",
    "boolean": "BOOLEAN",
    "date": "DATE",
    "timestamp": INSTANT,
    "geometry": "BLOB",
}
_WORDS = {"BIGINT": "integer", "DOUBLE": "number", "BOOLEAN": "boolean", "DATE": "date", INSTANT: "timestamp"}

#: A condition, and SQL for the reason to refuse a value that meets it.
Fault = tuple[str, str]
FAULT_LIST_TYPE = 'STRUCT(property TEXT, "value" TEXT, reason TEXT)[]'


def storage_type(spec: TypedValueSpec) -> str:
    """A reference has the type of its target's key."""
    return _TYPES[spec.type] if spec.scale is None else f"DECIMAL(38,{spec.scale})"


def limit_faults(prop: PropertyDef, value: str) -> list[Fault]:
    """A property's range, format and choices, for a value that has its type."""
    faults = [(f"{value} {sign} {bound}", f"this is {words}") for sign, (bound, words) in prop.bounds.items()]
    if prop.pattern is not None:
        faults.append(
            (f"NOT regexp_full_match({value}, {literal(prop.pattern)})", f"this does not match {prop.pattern}")
        )
    if prop.values is not None:
        choices = ", ".join(map(literal, prop.values))
        faults.append((f"{value} NOT IN ({choices})", f"this is not one of {format_list(prop.values, 9)}"))
    return [(condition, literal(reason)) for condition, reason in faults]


def try_sql(engine: Engine, sql: str, rows: str) -> str:
    """A struct that holds the expression as `v`, or is NULL for a row on which it fails."""
    tried = f"try({{v: {sql}}})"
    try:
        engine.describe(f"SELECT {tried} FROM ({rows})")
    except SqlError:
        # DuckDB cannot try a subquery or error(). These then fail the build.
        return f"{{v: {sql}}}"
    return tried


@dataclass
class Conversion:
    """Each of `steps` may use the one before it. `value` has the type `held`, and `shown` is what was given."""

    alias: str
    value: str
    value_type: str
    input_text: str
    steps: list[tuple[str, str]] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)

    @classmethod
    def of_value(cls, alias: str, value: str, held: str) -> Self:
        return cls(alias, value, held, f"{value}::TEXT")

    @classmethod
    def of_sql(cls, engine: Engine, alias: str, sql: str, rows: str) -> Self:
        [(_, held)] = engine.describe(f"SELECT {sql} FROM ({rows})")
        conversion = cls(alias, "", held, "")
        result = conversion._step(try_sql(engine, sql, rows))
        conversion.faults.append((f"{result} IS NULL", literal("its SQL fails on these values")))
        conversion.value, conversion.input_text = f"{result}.v", f"{result}.v::TEXT"
        return conversion

    @property
    def reason_sql(self) -> str:
        """NULL for a value that is accepted."""
        cases = " ".join(f"WHEN {condition} THEN {reason}" for condition, reason in self.faults)
        return f"CASE {cases} END" if cases else "NULL::TEXT"

    def _step(self, sql: str) -> str:
        self.steps.append((f"{self.alias}_{len(self.steps)}", sql))
        return self.steps[-1][0]

    @property
    def filled(self) -> str:
        return f"{trimmed_cell_sql(self.value, self.value_type, ReadSettings())} IS NOT NULL"

    def _become(self, sql: str, type_: str, otherwise: str = "") -> None:
        """`otherwise` is the reason to refuse a value that gives NULL."""
        filled = self.filled
        self.value, self.value_type = self._step(sql), type_
        if otherwise:
            self.faults.append((f"{self.value} IS NULL AND {filled}", otherwise))

    def blank_to_null(self) -> None:
        if self.value_type == TEXT:
            self._become(f"if(trim({self.value}) = '', NULL, {self.value})", TEXT)

    def look_up(self, table: Mapping[str, str | None]) -> None:
        given = f"trim({self.value}::TEXT)"
        unlisted = f"{self.filled} AND {given} NOT IN {literal(list(table))}::TEXT[]"
        self.faults.append((unlisted, literal(f"the mapping's values are {format_list(table, 9)}, but not this")))
        position = f"list_position({literal(list(table))}::TEXT[], {given})"
        self._become(f"list_extract({literal(list(table.values()))}::TEXT[], {position})", TEXT)

    def to_type(self, type_: str, zone: str | None = None) -> None:
        """Exactly, or not at all."""
        digits = datatypes.decimal_digits(type_)
        kind = f"number with {digits[1]} decimal places" if digits else _WORDS.get(type_, "text")
        reason = literal(f"this is not a valid {kind}")
        if zone:
            skipped = literal(f"the clocks in {zone} skip this time")
            reason = f"if({_exact(self.value, self.value_type, type_)} IS NULL, {reason}, {skipped})"
        if self.value_type != type_:
            self._become(_exact(self.value, self.value_type, type_, zone), type_, reason if type_ != TEXT else "")
        if type_ in ("DOUBLE", "DATE", INSTANT):
            self.faults.append((f"NOT isfinite({self.value})", reason))
        if type_ in datatypes.TIMES:
            too_early = f"this is not a valid {kind}: it lies before the year 1, so mend it or give NULL instead"
            self._become(f"if({is_before_year_one(self.value)}, NULL, {self.value})", type_, literal(too_early))

    def to_property(self, engine: Engine, prop: PropertyDef, zone: str | None = None) -> None:
        if prop.kind == "geometry":
            self.to_geometry(engine)
        else:
            self.to_type(prop.type, zone)

    def to_valid_time(self, zone: str | None, unbounded: str) -> None:
        """A bound of valid time may be infinite in its own direction, which is the same as none."""
        if self.value_type in datatypes.TIMES:
            self._become(f"nullif({self.value}, '{unbounded}'::{self.value_type})", self.value_type)
        self.to_type(INSTANT, zone)

    def to_rounded(self, type_: str) -> None:
        self._become(f"TRY_CAST({self.value} AS {type_})", type_, literal("this is no number, or too large"))

    def to_unit(self, scaling: UnitScaling, scale: int | None) -> None:
        if scale is None:
            self.to_type("DOUBLE")
            self._become(scaling.double_sql(self.value), "DOUBLE")
            self.faults.append((f"NOT isfinite({self.value})", literal("this is too large")))
            return
        exact, near = (_exact(self.value, self.value_type, type_) for type_ in (INPUT_DECIMAL, "DOUBLE"))
        given = f"coalesce({exact}, TRY_CAST({near} AS {INPUT_DECIMAL}))"
        self._become(given, INPUT_DECIMAL, literal("this is not a valid number"))
        self._become(scaling.decimal_sql(self.value, scale), f"DECIMAL(38,{scale})", literal("this is too large"))

    def to_geometry(self, engine: Engine) -> None:
        from forge_dagster.ontology.values.geometry import parse_geometry_sql

        self.blank_to_null()
        self._take_geometry(parse_geometry_sql(engine, self.value, self.value_type))

    def to_point(self, engine: Engine, latitude: "Conversion") -> None:
        """This is the longitude."""
        from forge_dagster.ontology.values.geometry import point_sql

        halves = f"({self.filled}) <> ({latitude.filled})"
        self.input_text = f"concat({self.input_text}, ' ', {latitude.input_text})"
        for part in (self, latitude):
            part.to_type("DOUBLE")
        self.steps += latitude.steps
        self.faults += [
            *latitude.faults,
            (halves, literal("longitude and latitude only count together")),
            (f"abs({self.value}) > 180", literal("a longitude is between -180 and 180")),
            (f"abs({latitude.value}) > 90", literal("a latitude is between -90 and 90")),
        ]
        self._take_geometry(point_sql(engine, self.value, latitude.value))

    def _take_geometry(self, sql: str) -> None:
        result = self._step(sql)
        self.value, self.value_type = f"{result}.wkb", "BLOB"
        self.faults.append((f"{result}.flaw IS NOT NULL", f"{result}.flaw"))


def with_conversions_sql(rows: str, conversions: Sequence[Conversion]) -> str:
    for depth in range(max((len(conversion.steps) for conversion in conversions), default=0)):
        steps = (conversion.steps[depth] for conversion in conversions if depth < len(conversion.steps))
        rows = f"SELECT *, {', '.join(f'{sql} AS {alias}' for alias, sql in steps)} FROM ({rows})"
    return rows


def fault_list_sql(conversions: Iterable[tuple[str | None, Conversion]]) -> str:
    """A list of each refused value with its property and reason."""
    faults = ", ".join(
        f"{{property: {literal(name)}::TEXT, value: {each.input_text}, reason: {each.reason_sql}}}"
        for name, each in conversions
    )
    return f"list_filter([{faults}]::{FAULT_LIST_TYPE}, lambda fault: fault.reason IS NOT NULL)"


def _exact(value: str, held: str, type_: str, zone: str | None = None) -> str:
    """No file is at hand to tell what a comma in a number means, so such text is not valid."""
    if type_ == "DOUBLE" and datatypes.decimal_digits(held):
        return f"{value}::DOUBLE"
    settings = ReadSettings(timezone=zone) if zone else ReadSettings()
    # `to_type` checks the year itself, to give that as the reason.
    exact = convert_cell_sql(value, held, type_, settings, Conventions("."), any_year=True)
    return f"if(contains({value}, ','), NULL, {exact})" if held == TEXT and datatypes.is_number(type_) else exact
