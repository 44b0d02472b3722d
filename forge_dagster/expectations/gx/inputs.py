"""What Great Expectations is given for each type of expectation, so that pandas changes no verdict.

pandas has no exact decimals, no dates and no NaN apart from NULL. So it never sees the stored values. It gets their
ranks where an expectation compares values, their text where it reads text, and DuckDB's result where it adds them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from forge_dagster.core import datatypes
from forge_dagster.core.errors import ForgeError, InvalidError
from forge_dagster.expectations.gx.floats import UNROUNDED
from forge_dagster.expectations.gx.operands import (
    USE_HOLDS,
    Operand,
    as_double,
    as_number,
    in_common_type,
    mark_as_revealing,
)
from forge_dagster.expectations.gx.ranks import ROW, fetch_series, rank_values
from forge_dagster.sql.engine import Engine

BOUNDS = ("min_value", "max_value")


@dataclass(frozen=True)
class InputRequest:
    """An expectation's arguments, the rows that it is about, and its columns by the names that it uses."""

    engine: Engine
    rows: str
    columns: Mapping[str, Operand]
    arguments: Mapping[str, Any]

    @property
    def column(self) -> Operand:
        return next(iter(self.columns.values()))

    def each(self, sql: Callable[[Operand], str]) -> dict[str, Any]:
        """An array for each column."""
        return {name: fetch_series(self.engine, self.rows, sql(column)) for name, column in self.columns.items()}


@dataclass(frozen=True)
class GxInput:
    """The columns of the data frame, and the arguments that replace the written ones.

    `shown` turns the value that Great Expectations observes back into what the table holds. `type` names
    another expectation to run in place of the written one.
    """

    columns: Mapping[str, Any]
    arguments: Mapping[str, Any] = field(default_factory=dict)
    shown: Callable[[Any], Any] = lambda observed: observed
    type: str | None = None


def _row_count(request: InputRequest) -> GxInput:
    return GxInput({ROW: range(request.engine.count(request.rows))})


def _presence(request: InputRequest) -> GxInput:
    return GxInput(request.each(lambda column: f"if({column.sql} IS NULL, NULL, 1::DOUBLE)"))


def _texts(request: InputRequest) -> GxInput:
    return GxInput(request.each(lambda column: f"{column.sql}::TEXT"))


def _lengths(request: InputRequest) -> GxInput:
    if request.column.type == "BLOB" or datatypes.nested(request.column.type)[0]:
        raise request.column.type_error("measured in characters", USE_HOLDS)
    return _texts(request)


def _ranks(
    request: InputRequest, values: Sequence[Any] = (), ordered: bool = False
) -> tuple[GxInput, list[int | None]]:
    """The columns and the values, all ranked together."""
    arrays, ranks = rank_values(request.engine, request.rows, list(request.columns.values()), values, ordered)
    return GxInput(dict(zip(request.columns, arrays, strict=True))), ranks


def _compared(request: InputRequest) -> GxInput:
    return _ranks(request)[0]


def _compared_by_family(request: InputRequest) -> GxInput:
    """For columns that need not be comparable. Values of different families get different ranks."""
    arrays: dict[str, Any] = {}
    for number, family in enumerate(dict.fromkeys(column.family for column in request.columns.values())):
        members = {name: column for name, column in request.columns.items() if column.family == family}
        for name, ranks in _compared(replace(request, columns=members)).columns.items():
            arrays[name] = ranks * len(request.columns) + number
    return GxInput(arrays)


def _value_at(request: InputRequest, given: GxInput, observed: Any) -> Any:
    """The stored value, as text, that has the observed rank."""
    if isinstance(observed, list):
        return [_value_at(request, given, rank) for rank in observed[:20]]
    if observed is None:
        return None
    [ranks] = given.columns.values()
    position = (ranks == observed).idxmax()
    row = f"FROM ({request.rows}) ORDER BY {ROW} LIMIT 1 OFFSET {position}"
    return request.engine.value(f"SELECT {request.column.sql}::TEXT FROM ({row})")


def _between(request: InputRequest) -> GxInput:
    given, bounds = _ranks(request, [request.arguments.get(name) for name in BOUNDS], ordered=True)
    return GxInput(given.columns, dict(zip(BOUNDS, bounds, strict=True)), partial(_value_at, request, given))


def _in_set(request: InputRequest) -> GxInput:
    values = request.arguments.get("value_set")
    given, ranks = _ranks(request, values or ())
    return GxInput(given.columns, {"value_set": values and ranks}, partial(_value_at, request, given))


def _pairs_in_set(request: InputRequest) -> GxInput:
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in request.arguments["value_pairs_set"]):
        raise InvalidError("value_pairs_set is a list of pairs.", hint="Write it like [[1, a], [2, b]].")
    arrays, sides = {}, []
    names = [str(request.arguments[key]) for key in ("column_A", "column_B")]
    values = [value for pair in request.arguments["value_pairs_set"] for value in pair]
    for side, name in enumerate(names):
        # A column that is both A and B needs the same ranks on both sides.
        own = [value if names[index % 2] == name else None for index, value in enumerate(values)]
        [arrays[name]], ranks = rank_values(request.engine, request.rows, [request.columns[name]], own)
        sides.append(ranks[side::2])
    return GxInput(arrays, {"value_pairs_set": list(zip(*sides, strict=True))})


def _number(column: Operand) -> str:
    """SQL for the column in a type that leaves room for sums."""
    if column.family != "number":
        raise column.type_error("used as a number")
    return f"{column.sql}::DECIMAL(38,{column.digits[1]})" if column.digits else column.sql


def _statistic(request: InputRequest, sql: str) -> GxInput:
    """A column with just the one value that DuckDB computes, so that its maximum is the statistic."""
    rows = request.engine.materialize(f"SELECT {sql} AS statistic, 0 AS {ROW} FROM ({request.rows})")
    type_ = request.engine.columns(f"FROM {rows}")["statistic"]
    columns = {name: replace(column, sql="statistic", type=type_) for name, column in request.columns.items()}
    given = _between(replace(request, rows=f"FROM {rows}", columns=columns))
    return replace(given, type="expect_column_max_to_be_between")


def _sum(request: InputRequest) -> GxInput:
    return _statistic(request, f"coalesce(sum({_number(request.column)}), 0)")


def _mean(request: InputRequest) -> GxInput:
    """The mean of exact numbers is within its bounds if their sum is within the bounds times their count."""
    column = request.column
    if not column.digits:
        return _statistic(request, f"avg({column.sql if column.family == 'instant' else _number(column)})")
    [(total, count)] = request.engine.rows(f"SELECT sum({_number(column)}), count({column.sql}) FROM ({request.rows})")
    bounds = {
        name: UNROUNDED.multiply(as_number(column, bound) or 0, count or 1)
        for name in BOUNDS
        if (bound := request.arguments.get(name)) is not None
    }
    given = _statistic(replace(request, arguments=bounds), f"sum({_number(column)})")
    return replace(given, shown=lambda _: total / count if count else None)


def _median(request: InputRequest) -> GxInput:
    """The mean of the one or two values in the middle."""
    if request.column.type in datatypes.FLOATS:
        return _statistic(request, f"median({request.column.sql})")
    filled = f"FROM ({request.rows}) WHERE {request.column.sql} IS NOT NULL"
    count = request.engine.count(filled)
    middle = f"{filled} ORDER BY {request.column.sql} LIMIT {2 - count % 2} OFFSET {max(count - 1, 0) // 2}"
    return _mean(replace(request, rows=middle))


def _above_least(request: InputRequest) -> str:
    """SQL for the column's distance from its least value. As a float, that keeps the spread of large numbers."""
    number = _number(request.column)
    return f"({number} - (SELECT min({number}) FROM ({request.rows})))" if request.column.digits else number


def _deviation(request: InputRequest) -> GxInput:
    return _statistic(request, f"stddev_samp({_above_least(request)})")


def _floats(request: InputRequest, sql: str | None = None) -> GxInput:
    """For the statistics that Great Expectations defines on floats."""
    column = request.column
    sql = sql or _number(column)
    if not column.digits and request.engine.exists(f"FROM ({request.rows}) WHERE isnan({column.sql})"):
        raise mark_as_revealing(ForgeError(f'"{column.name}" holds NaN.', hint="Turn NaN into NULL in the transform."))
    return GxInput(request.each(lambda _: f"({sql})::DOUBLE"))


def _spread(request: InputRequest) -> GxInput:
    """Outliers are the same from any origin and in any unit, so a decimal is counted in its last place."""
    if request.column.family == "instant":
        counted = replace(request.column, sql=f"epoch_us({request.column.sql})", type="BIGINT")
        request = replace(request, columns=dict.fromkeys(request.columns, counted))
    distance = _above_least(request)
    if not request.column.digits and request.engine.exists(f"FROM ({request.rows}) WHERE isinf({distance})"):
        message = f'"{request.column.name}" holds infinity.'
        raise mark_as_revealing(ForgeError(message, hint="Turn it into NULL in the transform."))
    return _floats(request, f"replace({distance}::TEXT, '.', '')" if request.column.digits else distance)


def _distribution(request: InputRequest) -> GxInput:
    partition = request.arguments.get("partition_object")
    if isinstance(partition, dict) and "values" in partition:
        given, ranks = _ranks(request, partition["values"])
        return GxInput(given.columns, {"partition_object": {**partition, "values": ranks}})
    if partition is None and request.column.family != "number":
        return _compared(request)
    return _floats(request)


def _row_sums(request: InputRequest) -> GxInput:
    """Each value that is not NULL becomes 0 where its row has the right sum, and 1 elsewhere."""
    engine, columns = request.engine, [request.columns[str(name)] for name in request.arguments["column_list"]]
    terms = [_number(column) for column in columns]
    if len({column.digits is None for column in columns}) > 1:
        terms = [as_double(column) for column in columns]
    total = f"({' + '.join(terms)})"
    [(_, type_)] = engine.describe(f"SELECT {total} FROM ({request.rows})")
    operand = Operand("the sum", total, type_)
    [found], [wanted] = in_common_type(engine, [operand], [request.arguments["sum_total"]], ordered=True)
    marks = request.each(lambda column: f"if({column.sql} IS NULL, NULL, ({found} IS DISTINCT FROM {wanted})::DOUBLE)")
    return GxInput(marks, {"sum_total": 0})


_TYPES: dict[Callable[[InputRequest], GxInput], tuple[str, ...]] = {
    _row_count: ("table_row_count_to_be_between", "table_row_count_to_equal"),
    _presence: (
        "column_values_to_be_null",
        "column_values_to_not_be_null",
        "column_proportion_of_non_null_values_to_be_between",
    ),
    _texts: (
        "column_values_to_be_dateutil_parseable",
        "column_values_to_be_json_parseable",
        "column_values_to_match_json_schema",
        "column_values_to_match_regex",
        "column_values_to_match_regex_list",
        "column_values_to_match_strftime_format",
        "column_values_to_not_match_regex",
        "column_values_to_not_match_regex_list",
    ),
    _lengths: ("column_value_lengths_to_be_between", "column_value_lengths_to_equal"),
    _compared: (
        "column_pair_values_a_to_be_greater_than_b",
        "column_pair_values_to_be_equal",
        "column_proportion_of_unique_values_to_be_between",
        "column_unique_value_count_to_be_between",
        "column_values_to_be_decreasing",
        "column_values_to_be_increasing",
        "column_values_to_be_unique",
        "multicolumn_values_to_be_equal",
    ),
    _compared_by_family: ("compound_columns_to_be_unique", "select_column_values_to_be_unique_within_record"),
    _between: ("column_max_to_be_between", "column_min_to_be_between", "column_values_to_be_between"),
    _in_set: (
        "column_distinct_values_to_be_in_set",
        "column_distinct_values_to_contain_set",
        "column_distinct_values_to_equal_set",
        "column_most_common_value_to_be_in_set",
        "column_values_to_be_in_set",
        "column_values_to_not_be_in_set",
    ),
    _pairs_in_set: ("column_pair_values_to_be_in_set",),
    _sum: ("column_sum_to_be_between",),
    _mean: ("column_mean_to_be_between",),
    _median: ("column_median_to_be_between",),
    _deviation: ("column_stdev_to_be_between",),
    _floats: ("column_quantile_values_to_be_between",),
    _spread: ("column_value_z_scores_to_be_less_than", "column_values_to_not_be_outliers"),
    _distribution: ("column_kl_divergence_to_be_less_than",),
    _row_sums: ("multicolumn_sum_to_equal",),
}
#: The function that makes the input for each type of expectation that is about rows.
INPUTS = {f"expect_{type_}": function for function, types in _TYPES.items() for type_ in types}
