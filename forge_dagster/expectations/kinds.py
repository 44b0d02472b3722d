"""Each kind of expectation that users can write under `expect`: its YAML, and the function that compiles it.

To add a kind:

1. If it has several settings, describe them in a `Spec`.
2. Write a function that takes the settings and a `CheckBuilder`. If each row can be judged by itself, return
   `builder.row_condition(...)`, as `compile_matches` does. Otherwise add a class to `checks.py`, and return that.
3. Give `Expect` a field for it, which names that function.

By convention NULL passes every kind except `not_null`, so that users ask for values separately.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from forge_dagster.config.spec import Duration, Names, Spec, parse_duration
from forge_dagster.core.errors import ErrorCode, InvalidError
from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.wording import format_list
from forge_dagster.expectations.base import Expectation
from forge_dagster.expectations.builder import CheckBuilder, Severity
from forge_dagster.expectations.checks import Fresh, References, RowCondition, Unique
from forge_dagster.expectations.gx.expectation import GreatExpectation, columns_named
from forge_dagster.sql.expression import Expression, validate_pattern

#: How many columns or values a requirement lists. Requirements go into digests, so this must not change.
MOST_LISTED = 9


def compile_unique(columns: tuple[str, ...], builder: CheckBuilder) -> Expectation:
    requirement = f"unique {format_list(columns, MOST_LISTED)}"
    return Unique(builder.node(columns, requirement), builder.location, requirement, columns, includes_nulls=False)


def compile_not_null(columns: tuple[str, ...], builder: CheckBuilder) -> Expectation:
    requirement = f"a value in {format_list(columns, MOST_LISTED)}"
    violation = " OR ".join(f"{ident(column)} IS NULL" for column in columns)
    # `builder.row_condition` would give another digest than the one that is stored for this kind.
    return RowCondition(builder.node(columns, requirement), builder.location, requirement, columns, violation)


class RangeSpec(Spec):
    """The values of a column lie between two bounds, which count as inside. A bound may be a $parameter."""

    column: str
    min: Any = None
    max: Any = None

    @model_validator(mode="after")
    def _require_a_bound(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("A range needs min, max or both.")
        return self


def compile_range(spec: RangeSpec, builder: CheckBuilder) -> Expectation:
    bounds, violations = [], []
    if (lowest := builder.resolve_value(spec.min)) is not None:
        bounds.append(f"at least {lowest}")
        violations.append(f"{ident(spec.column)} < {literal(lowest)}")
    if (highest := builder.resolve_value(spec.max)) is not None:
        bounds.append(f"at most {highest}")
        violations.append(f"{ident(spec.column)} > {literal(highest)}")
    return builder.row_condition((spec.column,), f"{spec.column} {' and '.join(bounds)}", " OR ".join(violations))


class ReferencesSpec(Spec):
    """The values of one or more columns occur in another dataset."""

    column: Names
    to: Names
    """DATASET.COLUMN, once for each column."""

    @model_validator(mode="after")
    def _require_one_dataset(self) -> Self:
        tables = {name.rpartition(".")[0] for name in self.to}
        if len(self.column) != len(self.to) or len(tables) > 1 or not self.table:
            raise ValueError("Write to: as DATASET.COLUMN, of one dataset, once for each column.")
        return self

    @property
    def table(self) -> str:
        return self.to[0].rpartition(".")[0]

    @property
    def targets(self) -> tuple[str, ...]:
        return tuple(name.rpartition(".")[2] for name in self.to)


def compile_references(spec: ReferencesSpec, builder: CheckBuilder) -> Expectation:
    table = builder.resolve_table(spec.table, builder.location)
    requirement = f"each {format_list(spec.column, MOST_LISTED)} in {format_list(spec.to, MOST_LISTED)}"
    node = builder.node(spec.column, requirement, referenced_table=table)
    return References(node, builder.location, requirement, spec.column, table, spec.targets)


class FreshSpec(Spec):
    """The newest date or timestamp in a column is no older than a duration."""

    column: str
    within: Duration


def compile_fresh(spec: FreshSpec, builder: CheckBuilder) -> Expectation:
    columns = (spec.column,)
    requirement = f"a row with {spec.column} within {spec.within}"
    node = builder.node(columns, requirement)
    return Fresh(node, builder.location, requirement, columns, parse_duration(spec.within))


class OneOfSpec(Spec):
    """A column has only the listed values."""

    column: str
    values: tuple[Any, ...] = Field(min_length=1)


def compile_one_of(spec: OneOfSpec, builder: CheckBuilder) -> Expectation:
    values = [value for value in spec.values if value is not None]
    # As text, each value takes the column's type instead of forcing its own on the column.
    texts = [str(value).lower() if isinstance(value, bool) else str(value) for value in values]
    violation = f"{ident(spec.column)} NOT IN ({', '.join(map(literal, texts)) or 'NULL'})"
    requirement = f"{spec.column} to be one of {format_list(texts, MOST_LISTED)}"
    return builder.row_condition((spec.column,), requirement, violation)


class MatchesSpec(Spec):
    """The values of a column, as text, match a pattern."""

    column: str
    pattern: str
    """A regular expression for the whole value."""


def compile_matches(spec: MatchesSpec, builder: CheckBuilder) -> Expectation:
    validate_pattern(builder.engine, spec.pattern, builder.location)
    violation = f"NOT regexp_full_match({ident(spec.column)}::TEXT, {literal(spec.pattern)})"
    return builder.row_condition((spec.column,), f"{spec.column} to match {spec.pattern}", violation)


def compile_holds(condition: str, builder: CheckBuilder) -> Expectation:
    expression = Expression.parse(builder.engine, condition, builder.location, builder.parameters)
    requirement = " ".join(condition.split())
    node = builder.node((), [expression.fingerprint])
    return RowCondition(node, builder.location, requirement, (), f"NOT {expression.sql}", expression)


def compile_gx(written: dict[str, Any], builder: CheckBuilder) -> Expectation:
    arguments = {name: builder.resolve_value(value) for name, value in written.items()}
    type_ = arguments.pop("type", None)
    if not isinstance(type_, str):
        hint = "Add one, such as type: expect_column_mean_to_be_between."
        raise InvalidError("gx needs a type.", builder.location, hint, code=ErrorCode.INVALID_SETTING)
    settings = ", ".join(f"{name} {value}" for name, value in arguments.items())
    requirement = f"{type_.removeprefix('expect_').replace('_', ' ')} ({settings})"
    columns = columns_named(arguments)
    # The first release let pandas round the values, so its results must not be reused.
    node = replace(builder.node(columns, requirement), method="exact")
    return GreatExpectation(node, builder.location, requirement, columns, type_, arguments)


@dataclass(frozen=True)
class CompiledBy:
    """Marks a field of `Expect` as a kind of expectation, and names the function that compiles its value."""

    function: Callable[[Any, CheckBuilder], Expectation]


class Expect(Spec):
    """One condition on a dataset's rows."""

    unique: Annotated[Names | None, CompiledBy(compile_unique)] = None
    not_null: Annotated[Names | None, CompiledBy(compile_not_null)] = None
    range: Annotated[RangeSpec | None, CompiledBy(compile_range)] = None
    references: Annotated[ReferencesSpec | None, CompiledBy(compile_references)] = None
    fresh: Annotated[FreshSpec | None, CompiledBy(compile_fresh)] = None
    one_of: Annotated[OneOfSpec | None, CompiledBy(compile_one_of)] = None
    matches: Annotated[MatchesSpec | None, CompiledBy(compile_matches)] = None
    holds: Annotated[str | None, CompiledBy(compile_holds)] = None
    """An SQL condition that no row may make false."""
    gx: Annotated[dict[str, Any] | None, CompiledBy(compile_gx)] = None
    """A Great Expectations expectation: its type and its arguments."""

    severity: Severity = "abort"
    name: str | None = Field(None, pattern=r"^[A-Za-z0-9_]+$")
    """The check's name in reports and in Dagster."""


#: The function that compiles each kind, by its key in YAML.
COMPILERS = {
    key: marker.function
    for key, field in Expect.model_fields.items()
    for marker in field.metadata
    if isinstance(marker, CompiledBy)
}
