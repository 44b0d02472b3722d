"""Builds the SQL that converts an input to a property's value, together with every reason to refuse it.

Bad data must not fail the query, since the other rows have to go on. So a conversion is a chain of steps that give
NULL where they cannot convert, and a list of *faults*: conditions that tell afterwards what went wrong. For a text
column `qty` and an integer property with `min: 0`, in outline:

    steps    c_0 = TRY_CAST(qty AS BIGINT)
    value    c_0
    faults   c_0 IS NULL AND qty IS NOT NULL   ->  'this is not a valid integer'
             c_0 < 0                           ->  'this is below the minimum of 0'

For a property with `many`, the same steps and faults run on each element of a list, inside lambdas. An element that
is refused is left out of the set, and does not count among the faults of the whole input.

The SQL for derived properties is stored in the `TypeModel`, so its text must not change.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from forge_dagster.config.read_settings import ReadSettings
from forge_dagster.core import datatypes
from forge_dagster.core.datatypes import INSTANT, TEXT
from forge_dagster.core.quoting import literal
from forge_dagster.core.wording import format_list
from forge_dagster.ontology.model import PropertyDef
from forge_dagster.ontology.property_types import PROPERTY_TYPES
from forge_dagster.ontology.values.sets import ELEMENT, any_sql, as_set_sql, filter_sql, transform_sql
from forge_dagster.ontology.values.units import INPUT_DECIMAL, UnitScaling
from forge_dagster.sql.casts.dates import is_before_year_one
from forge_dagster.sql.casts.values import Conventions, convert_cell_sql, trimmed_cell_sql
from forge_dagster.sql.engine import Engine, SqlError

#: The DuckDB type of the list of a row's refused values.
FAULT_LIST_TYPE = 'STRUCT(property TEXT, "value" TEXT, reason TEXT)[]'

#: The column of mapped rows that lists the refused elements of their sets. Only types with `has_sets` have it.
LEFT_OUT = "left_out"


class Fault(NamedTuple):
    """One way in which a value can be refused."""

    #: SQL that is true for such a value.
    condition: str
    #: SQL for the text that says why.
    reason: str


def limit_faults(prop: PropertyDef, value: str) -> list[Fault]:
    """Return the faults for a property's min, max, pattern and enum values. `value` has the property's type."""
    if prop.many:
        return [Fault(any_sql(value, each.condition), each.reason) for each in limit_faults(prop.element, ELEMENT)]
    faults = [
        Fault(f"{value} {operator} {bound}", literal(f"this is {words}"))
        for operator, (bound, words) in prop.bounds.items()
    ]
    if prop.pattern is not None:
        mismatch = f"NOT regexp_full_match({value}, {literal(prop.pattern)})"
        faults.append(Fault(mismatch, literal(f"this does not match {prop.pattern}")))
    if prop.values is not None:
        unlisted = f"{value} NOT IN ({', '.join(map(literal, prop.values))})"
        faults.append(Fault(unlisted, literal(f"this is not one of {format_list(prop.values, 9)}")))
    return faults


def try_sql(engine: Engine, sql: str, rows: str) -> str:
    """Return SQL for a struct that holds an expression over `rows` as `v`, or is NULL for a row on which it fails.

    The struct tells a failure from an expression that gives NULL.
    """
    tried = f"try({{v: {sql}}})"
    try:
        engine.describe(f"SELECT {tried} FROM ({rows})")
    except SqlError:
        # DuckDB allows no subquery and no error() inside try(). If such an expression fails, so does the build.
        return f"{{v: {sql}}}"
    return tried


@dataclass
class Conversion:
    """The conversion of one input. Each method adds steps and faults, and moves `value` on to the last step."""

    #: The prefix for the names of its steps. It is unique within a query.
    alias: str
    #: SQL for the value so far.
    value: str
    #: The DuckDB type of `value`.
    value_type: str
    #: SQL for the original input as text, to show if it is refused.
    input_text: str
    #: The columns that `with_conversions_sql` adds, each as a name and its SQL. A step may use those before it.
    steps: list[tuple[str, str]] = field(default_factory=list)
    #: The first one that applies gives the reason.
    faults: list[Fault] = field(default_factory=list)
    #: After `to_set`, SQL for the list of the elements that it has left out, each with its `value` and `reason`.
    refused_elements: str | None = None

    @classmethod
    def of_value(cls, alias: str, value: str, value_type: str) -> Self:
        """Start from a column, or from other SQL that cannot fail."""
        return cls(alias, value, value_type, f"{value}::TEXT")

    @classmethod
    def of_sql(cls, engine: Engine, alias: str, sql: str, rows: str) -> Self:
        """Start from a user's expression over the columns of `rows`. A row on which it fails is refused."""
        [(_, value_type)] = engine.describe(f"SELECT {sql} FROM ({rows})")
        conversion = cls(alias, "", value_type, "")
        result = conversion._add_step(try_sql(engine, sql, rows))
        conversion.refuse_if(f"{result} IS NULL", "its SQL fails on these values")
        conversion.value = f"{result}.v"
        conversion.input_text = f"{result}.v::TEXT"
        return conversion

    @property
    def reason_sql(self) -> str:
        """SQL for the reason to refuse the value, or one of its elements. It is NULL if all is accepted."""
        if self.refused_elements:
            return f"coalesce({self.fault_reason_sql}, {self.refused_elements}[1].reason)"
        return self.fault_reason_sql

    @property
    def fault_reason_sql(self) -> str:
        """SQL for the reason of the first of `faults` that applies, or NULL."""
        cases = " ".join(f"WHEN {condition} THEN {reason}" for condition, reason in self.faults)
        return f"CASE {cases} END" if cases else "NULL::TEXT"

    def refuse_if(self, condition: str, reason: str) -> None:
        """Add a fault whose reason is a fixed text."""
        self.faults.append(Fault(condition, literal(reason)))

    def blank_to_null(self) -> None:
        if self.value_type == TEXT:
            self._convert(f"if(trim({self.value}) = '', NULL, {self.value})", TEXT)

    def look_up(self, translations: Mapping[str, str | None]) -> None:
        """Replace the value by what a mapping's `values` say that it stands for. Refuse any that they do not list."""
        text = f"trim({self.value}::TEXT)"
        inputs = f"{literal(list(translations))}::TEXT[]"
        outputs = f"{literal(list(translations.values()))}::TEXT[]"
        self.refuse_if(
            f"{self._has_value} AND {text} NOT IN {inputs}",
            f"the mapping's values are {format_list(translations, 9)}, but not this",
        )
        self._convert(f"list_extract({outputs}, list_position({inputs}, {text}))", TEXT)

    def to_property(self, engine: Engine, prop: PropertyDef, zone: str | None = None) -> None:
        """Convert to the type of a property. Its limits are not checked here, but by `limit_faults`."""
        if prop.many:
            self.to_set(prop, lambda element: element.to_property(engine, prop.element, zone))
        elif parser := prop.property_type.parser:
            self.blank_to_null()
            self._take_parsed(parser(engine, self.value, self.value_type), prop.type)
        else:
            self.to_type(prop.type, zone)

    def unpack_json_array(self) -> None:
        """Make a text into a list: of its elements if it is a JSON array, and otherwise of itself."""
        if self.value_type == TEXT:
            text = self.value
            elements = f"if(starts_with(ltrim({text}), '['), TRY_CAST(TRY_CAST({text} AS JSON) AS TEXT[]), NULL)"
            self._convert(f"coalesce({elements}, [{text}])", f"{TEXT}[]")

    def to_set(self, prop: PropertyDef, convert: Callable[["Conversion"], None]) -> None:
        """Convert a list or a single value to the set of a property with `many`. Blank elements are no values.

        `convert` adds the steps and faults for one element. Each element is a struct that gains a field for each step:

            c_1 = list_transform(qty, lambda e: {given: e})
            c_2 = list_transform(c_1, lambda e: struct_insert(e, c_0 := TRY_CAST(e.given AS BIGINT)))
            c_3 = list_transform(c_2, lambda e: {accepted: e.c_0, value: e.given::TEXT, reason: CASE ... END})
        """
        values, value_type = self._as_flat_list()
        element = _ElementConversion.of_value(self.alias, f"{ELEMENT}.given", value_type)
        element.blank_to_null()
        convert(element)
        if element.value_type == "DOUBLE":
            # Zero has two signs, and a set would keep whichever came first.
            element.value = f"if({element.value} = 0, 0, {element.value})"

        values = self._add_step(transform_sql(values, f"{{given: {ELEMENT}}}"))
        for name, sql in element.steps:
            values = self._add_step(transform_sql(values, f"struct_insert({ELEMENT}, {name} := {sql})"))
        outcome = f"{{accepted: {element.value}, value: {element.input_text}, reason: {element.reason_sql}}}"
        outcomes = self._add_step(transform_sql(values, outcome))
        self.refused_elements = filter_sql(outcomes, f"{ELEMENT}.reason IS NOT NULL")
        accepted = transform_sql(outcomes, f"if({ELEMENT}.reason IS NULL, {ELEMENT}.accepted, NULL)")
        self._convert(as_set_sql(f"{accepted}::{prop.type}"), prop.type)

    def _as_flat_list(self) -> tuple[str, str]:
        """Return SQL for the value as a list without lists in it, and the type of its elements."""
        if self.value_type == "JSON":
            self._convert(f"if(json_type({self.value}) = 'ARRAY', {self.value}::TEXT[], [{self.value} ->> '$'])", "")
            return self.value, TEXT
        values, value_type = f"[{self.value}]", self.value_type
        while (nested := datatypes.nested_parts(value_type))[0] == "list":
            [(_, value_type)] = nested[1]
            values = f"flatten({values}::{value_type}[][])" if value_type != datatypes.UNTYPED else "[]::TEXT[]"
        if value_type == "JSON":
            return transform_sql(values, f"{ELEMENT} ->> '$'"), TEXT
        return (f"{values}::TEXT[]", TEXT) if value_type == datatypes.UNTYPED else (values, value_type)

    def to_type(self, type_: str, zone: str | None = None) -> None:
        """Convert to a DuckDB type exactly, or refuse the value. `zone` is that of times without an offset."""
        invalid = f"this is not a valid {_describe_type(type_)}"
        reason = literal(invalid)
        if zone:
            # A time that converts in UTC but not in the zone lies in the gap at the start of summer time.
            skipped = literal(f"the clocks in {zone} skip this time")
            reason = f"if({_exact_cast_sql(self.value, self.value_type, type_)} IS NULL, {reason}, {skipped})"
        if self.value_type != type_:
            cast = _exact_cast_sql(self.value, self.value_type, type_, zone)
            self._convert(cast, type_, reason_if_lost="" if type_ == TEXT else reason)
        if type_ in ("DOUBLE", "DATE", INSTANT):
            self.faults.append(Fault(f"NOT isfinite({self.value})", reason))
        if type_ in datatypes.TIMES:
            too_early = literal(f"{invalid}: it lies before the year 1, so mend it or give NULL instead")
            self._convert(f"if({is_before_year_one(self.value)}, NULL, {self.value})", type_, too_early)

    def to_valid_time(self, zone: str | None, open_end: str) -> None:
        """Convert to a bound of valid time. `open_end` is the infinity that means no bound on this side."""
        if self.value_type in datatypes.TIMES:
            self._convert(f"nullif({self.value}, '{open_end}'::{self.value_type})", self.value_type)
        self.to_type(INSTANT, zone)

    def to_rounded(self, type_: str) -> None:
        """Round to a decimal type."""
        self._convert(f"TRY_CAST({self.value} AS {type_})", type_, literal("this is no number, or too large"))

    def to_unit(self, scaling: UnitScaling, scale: int | None) -> None:
        """Convert a number to another unit: as a DOUBLE, or as a decimal that is rounded to `scale` places."""
        if scale is None:
            self.to_type("DOUBLE")
            self._convert(scaling.double_sql(self.value), "DOUBLE")
            self.refuse_if(f"NOT isfinite({self.value})", "this is too large")
            return
        exact = _exact_cast_sql(self.value, self.value_type, INPUT_DECIMAL)
        approximate = _exact_cast_sql(self.value, self.value_type, "DOUBLE")
        decimal = f"coalesce({exact}, TRY_CAST({approximate} AS {INPUT_DECIMAL}))"
        self._convert(decimal, INPUT_DECIMAL, literal("this is not a valid number"))
        self._convert(scaling.decimal_sql(self.value, scale), f"DECIMAL(38,{scale})", literal("this is too large"))

    def to_point(self, engine: Engine, latitude: "Conversion") -> None:
        """Take this value as a longitude, and make a geometry of it and a latitude."""
        # Shapely is slow to import, and most projects have no geometry.
        from forge_dagster.ontology.values.geometry import point_sql

        only_one_given = f"({self._has_value}) <> ({latitude._has_value})"
        self.input_text = f"concat({self.input_text}, ' ', {latitude.input_text})"
        self.to_type("DOUBLE")
        latitude.to_type("DOUBLE")
        self.steps += latitude.steps
        self.faults += latitude.faults
        self.refuse_if(only_one_given, "longitude and latitude only count together")
        self.refuse_if(f"abs({self.value}) > 180", "a longitude is between -180 and 180")
        self.refuse_if(f"abs({latitude.value}) > 90", "a latitude is between -90 and 90")
        self._take_parsed(point_sql(engine, self.value, latitude.value), "BLOB")

    @property
    def _has_value(self) -> str:
        """The condition that the value so far is neither NULL nor blank."""
        return f"{trimmed_cell_sql(self.value, self.value_type, ReadSettings())} IS NOT NULL"

    def _add_step(self, sql: str) -> str:
        """Add a column, and return its name."""
        name = f"{self.alias}_{len(self.steps)}"
        self.steps.append((name, sql))
        return name

    def _convert(self, sql: str, type_: str, reason_if_lost: str = "") -> None:
        """Make `sql` the new value. With SQL for a reason, refuse a value that this turns into NULL."""
        had_value = self._has_value
        self.value = self._add_step(sql)
        self.value_type = type_
        if reason_if_lost:
            self.faults.append(Fault(f"{self.value} IS NULL AND {had_value}", reason_if_lost))

    def _take_parsed(self, sql: str, type_: str) -> None:
        """Make the result of a `Parser` the new value, and its flaw a fault."""
        result = self._add_step(sql)
        self.value = f"{result}.parsed"
        self.value_type = type_
        self.faults.append(Fault(f"{result}.flaw IS NOT NULL", f"{result}.flaw"))


class _ElementConversion(Conversion):
    """The conversion of one element of a list. Its steps are no columns, but fields of the struct `ELEMENT`."""

    def _add_step(self, sql: str) -> str:
        return f"{ELEMENT}.{super()._add_step(sql)}"


def with_conversions_sql(rows: str, conversions: Sequence[Conversion]) -> str:
    """Return `rows` with a column for every step. One SELECT adds all first steps, the next all second ones, etc."""
    deepest = max((len(conversion.steps) for conversion in conversions), default=0)
    for depth in range(deepest):
        steps = [conversion.steps[depth] for conversion in conversions if depth < len(conversion.steps)]
        columns = ", ".join(f"{sql} AS {name}" for name, sql in steps)
        rows = f"SELECT *, {columns} FROM ({rows})"
    return rows


def fault_list_sql(conversions: Iterable[tuple[str | None, Conversion]]) -> str:
    """Return SQL for the list of a row's refused values, given each property's name with its conversion."""
    entries = ", ".join(
        f"{{property: {literal(name)}::TEXT, value: {conversion.input_text}, reason: {conversion.fault_reason_sql}}}"
        for name, conversion in conversions
    )
    return f"list_filter([{entries}]::{FAULT_LIST_TYPE}, lambda fault: fault.reason IS NOT NULL)"


def refused_elements_sql(conversions: Iterable[tuple[str | None, Conversion]]) -> str:
    """Return SQL for a list like that of `fault_list_sql`, of the elements that are left out of a row's sets."""
    fields = f"value: {ELEMENT}.value, reason: {ELEMENT}.reason"
    lists = [
        transform_sql(conversion.refused_elements, f"{{property: {literal(name)}, {fields}}}")
        for name, conversion in conversions
        if conversion.refused_elements
    ]
    return f"list_distinct(list_concat({', '.join([*lists, f'[]::{FAULT_LIST_TYPE}'])}))"


def _describe_type(type_: str) -> str:
    """Return what a reason calls a DuckDB type, such as "integer" for BIGINT."""
    if digits := datatypes.decimal_digits(type_):
        return f"number with {digits[1]} decimal places"
    return next((name for name, property_type in PROPERTY_TYPES.items() if property_type.storage == type_), "text")


def _exact_cast_sql(value: str, value_type: str, type_: str, zone: str | None = None) -> str:
    """Return SQL that converts a value without loss, or gives NULL."""
    if type_ == "DOUBLE" and datatypes.decimal_digits(value_type):
        return f"{value}::DOUBLE"
    settings = ReadSettings(timezone=zone) if zone else ReadSettings()
    # `to_type` checks the year itself, to give that as the reason.
    cast = convert_cell_sql(value, value_type, type_, settings, Conventions("."), any_year=True)
    if value_type == TEXT and datatypes.is_number(type_):
        # Only a whole file can tell whether a comma separates decimals or thousands, and none is at hand here.
        return f"if(contains({value}, ','), NULL, {cast})"
    return cast
