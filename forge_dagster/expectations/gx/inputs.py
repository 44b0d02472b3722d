"""What Great Expectations is given for each type of expectation, so that pandas changes no result.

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
    """All that an expectation's input is made from."""

    engine: Engine
    #: The query for the rows that it is about, numbered by `ROW`.
    rows: str
    #: Its columns, by the names that its arguments use.
    columns: Mapping[str, Operand]
    arguments: Mapping[str, Any]

    @property
    def column(self) -> Operand:
        """The column of an expectation that has only one."""
        return next(iter(self.columns.values()))

    def fetch(self, sql: Callable[[Operand], str]) -> dict[str, Any]:
        """Return a series for each column, with the values of the SQL that a function gives for it."""
        return {name: fetch_series(self.engine, self.rows, sql(column)) for name, column in self.columns.items()}


@dataclass(frozen=True)
class GxInput:
    """What Great Expectations receives in place of the stored values."""

    #: The columns of the data frame.
    columns: Mapping[str, Any]
    #: These replace the written arguments of the same names.
    arguments: Mapping[str, Any] = field(default_factory=dict)
    #: Turns the value that Great Expectations observes back into the one that the table holds.
    to_stored_value: Callable[[Any], Any] = lambda observed: observed
    #: Another expectation to run in place of the written one.
    type: str | None = None


def _row_count(request: InputRequest) -> GxInput:
    return GxInput({ROW: range(request.engine.count(request.rows))})


def _presence(request: InputRequest) -> GxInput:
    """Give 1 for every value, so that only NULL is missing. To pandas, NaN would be too."""
    return GxInput(request.fetch(lambda column: f"if({column.sql} IS NULL, NULL, 1::DOUBLE)"))


def _texts(request: InputRequest) -> GxInput:
    return GxInput(request.fetch(lambda column: f"{column.sql}::TEXT"))


def _lengths(request: InputRequest) -> GxInput:
    if request.column.type == "BLOB" or datatypes.nested_parts(request.column.type)[0]:
        raise request.column.type_error("measured in characters", USE_HOLDS)
    return _texts(request)


def _rank_with(
    request: InputRequest, values: Sequence[Any] = (), ordered: bool = False
) -> tuple[GxInput, list[int | None]]:
    """Rank the columns and some written values together. Return the columns as an input, and the values' ranks."""
    series, ranks = rank_values(request.engine, request.rows, list(request.columns.values()), values, ordered)
    return GxInput(dict(zip(request.columns, series, strict=True))), ranks


def _column_ranks(request: InputRequest) -> GxInput:
    return _rank_with(request)[0]


def _ranks_by_family(request: InputRequest) -> GxInput:
    """Rank columns that need not be comparable. Values of different families get different ranks."""
    series: dict[str, Any] = {}
    for number, family in enumerate(dict.fromkeys(column.family for column in request.columns.values())):
        members = {name: column for name, column in request.columns.items() if column.family == family}
        for name, ranks in _column_ranks(replace(request, columns=members)).columns.items():
            series[name] = ranks * len(request.columns) + number
    return GxInput(series)


def _value_at(request: InputRequest, gx_input: GxInput, observed: Any) -> Any:
    """Return the stored value that has an observed rank, as text. For a list of ranks, return the first values."""
    if isinstance(observed, list):
        return [_value_at(request, gx_input, rank) for rank in observed[:20]]
    if observed is None:
        return None
    [ranks] = gx_input.columns.values()
    position = (ranks == observed).idxmax()
    row = f"FROM ({request.rows}) ORDER BY {ROW} LIMIT 1 OFFSET {position}"
    return request.engine.value(f"SELECT {request.column.sql}::TEXT FROM ({row})")


def _between(request: InputRequest) -> GxInput:
    """Give ranks in place of the column and of its bounds."""
    gx_input, bounds = _rank_with(request, [request.arguments.get(name) for name in BOUNDS], ordered=True)
    return GxInput(gx_input.columns, dict(zip(BOUNDS, bounds, strict=True)), partial(_value_at, request, gx_input))


def _in_set(request: InputRequest) -> GxInput:
    """Give ranks in place of the column and of the set."""
    values = request.arguments.get("value_set")
    gx_input, ranks = _rank_with(request, values or ())
    return GxInput(gx_input.columns, {"value_set": values and ranks}, partial(_value_at, request, gx_input))


def _pairs_in_set(request: InputRequest) -> GxInput:
    """Rank each of the two columns together with its side of the pairs."""
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in request.arguments["value_pairs_set"]):
        raise InvalidError("value_pairs_set is a list of pairs.", hint="Write it like [[1, a], [2, b]].")
    series, sides = {}, []
    names = [str(request.arguments[key]) for key in ("column_A", "column_B")]
    values = [value for pair in request.arguments["value_pairs_set"] for value in pair]
    for side, name in enumerate(names):
        # A column that is both A and B needs the same ranks on both sides.
        of_column = [value if names[index % 2] == name else None for index, value in enumerate(values)]
        [series[name]], ranks = rank_values(request.engine, request.rows, [request.columns[name]], of_column)
        sides.append(ranks[side::2])
    return GxInput(series, {"value_pairs_set": list(zip(*sides, strict=True))})


def _number_sql(column: Operand) -> str:
    """Return SQL for a numeric column, in a type that leaves room for sums."""
    if column.family != "number":
        raise column.type_error("used as a number")
    return f"{column.sql}::DECIMAL(38,{column.digits[1]})" if column.digits else column.sql


def _statistic(request: InputRequest, sql: str) -> GxInput:
    """Let DuckDB compute a statistic, and give a column of that one value, whose maximum GX then checks instead."""
    rows = request.engine.materialize(f"SELECT {sql} AS statistic, 0 AS {ROW} FROM ({request.rows})")
    type_ = request.engine.columns(f"FROM {rows}")["statistic"]
    columns = {name: replace(column, sql="statistic", type=type_) for name, column in request.columns.items()}
    gx_input = _between(replace(request, rows=f"FROM {rows}", columns=columns))
    return replace(gx_input, type="expect_column_max_to_be_between")


def _sum(request: InputRequest) -> GxInput:
    return _statistic(request, f"coalesce(sum({_number_sql(request.column)}), 0)")


def _mean(request: InputRequest) -> GxInput:
    """Check a mean. For exact numbers, compare their sum with the bounds times their count, to avoid dividing."""
    column = request.column
    if not column.digits:
        return _statistic(request, f"avg({column.sql if column.family == 'instant' else _number_sql(column)})")
    [(total, count)] = request.engine.rows(
        f"SELECT sum({_number_sql(column)}), count({column.sql}) FROM ({request.rows})"
    )
    bounds = {
        name: UNROUNDED.multiply(as_number(column, bound) or 0, count or 1)
        for name in BOUNDS
        if (bound := request.arguments.get(name)) is not None
    }
    gx_input = _statistic(replace(request, arguments=bounds), f"sum({_number_sql(column)})")
    return replace(gx_input, to_stored_value=lambda _: total / count if count else None)


def _median(request: InputRequest) -> GxInput:
    """Check a median, as the mean of the one or two values in the middle."""
    if request.column.type in datatypes.FLOATS:
        return _statistic(request, f"median({request.column.sql})")
    filled = f"FROM ({request.rows}) WHERE {request.column.sql} IS NOT NULL"
    count = request.engine.count(filled)
    middle = f"{filled} ORDER BY {request.column.sql} LIMIT {2 - count % 2} OFFSET {max(count - 1, 0) // 2}"
    return _mean(replace(request, rows=middle))


def _distance_from_min_sql(request: InputRequest) -> str:
    """Return SQL for each value's distance from the least. As a float, that keeps the spread of large numbers."""
    number = _number_sql(request.column)
    return f"({number} - (SELECT min({number}) FROM ({request.rows})))" if request.column.digits else number


def _deviation(request: InputRequest) -> GxInput:
    return _statistic(request, f"stddev_samp({_distance_from_min_sql(request)})")


def _floats(request: InputRequest, sql: str | None = None) -> GxInput:
    """Give floats, for the statistics that Great Expectations defines on them."""
    column = request.column
    sql = sql or _number_sql(column)
    if not column.digits and request.engine.exists(f"FROM ({request.rows}) WHERE isnan({column.sql})"):
        raise mark_as_revealing(ForgeError(f'"{column.name}" holds NaN.', hint="Turn NaN into NULL in the transform."))
    return GxInput(request.fetch(lambda _: f"({sql})::DOUBLE"))


def _spread(request: InputRequest) -> GxInput:
    """Give floats for finding outliers. Those do not depend on origin or unit, so decimals become whole distances."""
    if request.column.family == "instant":
        counted = replace(request.column, sql=f"epoch_us({request.column.sql})", type="BIGINT")
        request = replace(request, columns=dict.fromkeys(request.columns, counted))
    distance = _distance_from_min_sql(request)
    if not request.column.digits and request.engine.exists(f"FROM ({request.rows}) WHERE isinf({distance})"):
        message = f'"{request.column.name}" holds infinity.'
        raise mark_as_revealing(ForgeError(message, hint="Turn it into NULL in the transform."))
    return _floats(request, f"replace({distance}::TEXT, '.', '')" if request.column.digits else distance)


def _distribution(request: InputRequest) -> GxInput:
    """Give ranks for a distribution over categories, and floats for one over bins."""
    partition = request.arguments.get("partition_object")
    if isinstance(partition, dict) and "values" in partition:
        gx_input, ranks = _rank_with(request, partition["values"])
        return GxInput(gx_input.columns, {"partition_object": {**partition, "values": ranks}})
    if partition is None and request.column.family != "number":
        return _column_ranks(request)
    return _floats(request)


def _row_sums(request: InputRequest) -> GxInput:
    """Let DuckDB add up each row. Give 0 for each value in a row with the right sum, and 1 in any other row."""
    engine = request.engine
    columns = [request.columns[str(name)] for name in request.arguments["column_list"]]
    terms = [_number_sql(column) for column in columns]
    if len({column.digits is None for column in columns}) > 1:
        terms = [as_double(column) for column in columns]
    total = f"({' + '.join(terms)})"
    [(_, type_)] = engine.describe(f"SELECT {total} FROM ({request.rows})")
    operand = Operand("the sum", total, type_)
    [found], [wanted] = in_common_type(engine, [operand], [request.arguments["sum_total"]], ordered=True)
    marks = request.fetch(lambda column: f"if({column.sql} IS NULL, NULL, ({found} IS DISTINCT FROM {wanted})::DOUBLE)")
    return GxInput(marks, {"sum_total": 0})


#: Each way to make an input, with the expectations that need it.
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
    _column_ranks: (
        "column_pair_values_a_to_be_greater_than_b",
        "column_pair_values_to_be_equal",
        "column_proportion_of_unique_values_to_be_between",
        "column_unique_value_count_to_be_between",
        "column_values_to_be_decreasing",
        "column_values_to_be_increasing",
        "column_values_to_be_unique",
        "multicolumn_values_to_be_equal",
    ),
    _ranks_by_family: ("compound_columns_to_be_unique", "select_column_values_to_be_unique_within_record"),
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
