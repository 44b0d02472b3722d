"""The results of `gx` expectations on every stored type, against plain SQL on the same rows."""

import random
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from forge_dagster.core.errors import ForgeError, Location
from forge_dagster.core.quoting import literal
from forge_dagster.expectations.base import CheckedRows
from forge_dagster.expectations.fingerprint import CheckNode
from forge_dagster.expectations.gx.expectation import GreatExpectation, columns_named
from forge_dagster.expectations.gx.library import expectation_classes

UUID = "{}0000000-0000-0000-0000-00000000000a"
#: Values of each type as YAML gives them. Neighbours are those that pandas would confuse.
VALUES = {
    "INTEGER": [-1, 0, 2147483647],
    "BIGINT": [2**53, 2**53 + 1, 2**63 - 1],
    "DECIMAL(9,2)": [Decimal("-0.10"), Decimal("0.30"), Decimal("0.31")],
    "DECIMAL(38,0)": [-(10**37), 10**37, 10**37 + 1],
    "DECIMAL(38,30)": [Decimal("0.1"), Decimal("0.1" + "0" * 28 + "1"), 1],
    "DOUBLE": [Decimal("0.1"), Decimal("0.30000000000000004"), Decimal("1e300")],
    "FLOAT": [Decimal("0.1"), Decimal("0.3"), 16777216],
    "BOOLEAN": [False, True],
    "VARCHAR": ["", "A", "a", "ä"],
    "DATE": [date(1, 1, 1), date(2024, 3, 1), "2024-03-02", date(9999, 12, 31)],
    "TIMESTAMP": [date(1500, 1, 1), datetime(2024, 3, 1, 0, 0, 0, 1), "2024-03-01 00:00:00.000002"],
    "TIMESTAMPTZ": [date(2024, 3, 1), "2024-03-01T03:00:00+02:00", datetime(9999, 12, 31, tzinfo=UTC)],
    "TIME": ["00:00:00", "09:30:00", "09:30:00.000001"],
    "UUID": [UUID.format(0), UUID.format(7).upper(), UUID.format("f")],
    "BLOB": ["a", r"a\x00", r"\xFF"],
}
#: Values that are stored, but never written as arguments.
ONLY_STORED = {
    "DOUBLE": ["nan", "-inf"],
    "FLOAT": ["nan"],
    "DATE": ["infinity", "0044-03-15 (BC)"],
    "TIMESTAMP": ["-infinity"],
    "BIGINT[]": ["[]", "[NULL]", f"[{2**53}]", f"[{2**53 + 1}]"],
    "STRUCT(n DOUBLE)": ["{n: NULL}", "{n: nan}", "{n: 1}"],
    "MAP(TEXT, INTEGER)": ["{}", "{a=1}", "{a=2}"],
}
TYPES = list(VALUES | ONLY_STORED)


@pytest.fixture(autouse=True)
def without_saving_the_context(monkeypatch):
    """For each check, GX writes its throwaway settings as YAML three times. That takes as long as the check."""
    expectation_classes()  # Imports GX with the precautions that FORGE takes.
    monkeypatch.setattr("great_expectations.data_context.EphemeralDataContext._save_project_config", lambda _: None)


def check_rows(engine, rows, type_, /, **arguments):
    node, columns = CheckNode("gx", "", aborts=True), columns_named(arguments)
    check = GreatExpectation(node, Location("t.yaml"), type_, columns, f"expect_{type_}", arguments)
    return check.evaluate(CheckedRows(engine, rows, str))


def typed(value, type_):
    return f"CAST({literal(None if value is None else str(value))} AS {type_})"


def row_checks(type_, rng):
    """Each type with its arguments, and SQL for its failing rows."""
    a, pair, both = {"column": "a"}, {"column_A": "a", "column_B": "b"}, {"column_list": ["a", "b"]}
    filled, previous = "a IS NOT NULL", "lag(a IGNORE NULLS) OVER (ORDER BY i)"
    yield "column_values_to_be_null", a, filled
    yield "column_values_to_not_be_null", a, "a IS NULL"
    yield "column_values_to_be_unique", a, f"{filled} AND count(*) OVER (PARTITION BY a) > 1"
    yield "column_values_to_be_increasing", a, f"a < {previous}"
    yield "column_values_to_be_decreasing", a | {"strictly": True}, f"a >= {previous}"
    yield "column_values_to_match_regex", a | {"regex": "[13a]$"}, "NOT regexp_matches(a::TEXT, '[13a]$')"
    yield "column_pair_values_to_be_equal", pair, "a IS DISTINCT FROM b"
    yield "column_pair_values_a_to_be_greater_than_b", pair | {"ignore_row_if": "either_value_is_missing"}, "a <= b"
    yield "multicolumn_values_to_be_equal", both, "a IS DISTINCT FROM b"
    yield "select_column_values_to_be_unique_within_record", both, f"{filled} AND a IS NOT DISTINCT FROM b"
    yield "compound_columns_to_be_unique", both | {"ignore_row_if": "never"}, "count(*) OVER (PARTITION BY a, b) > 1"
    if type_ not in VALUES:
        return
    low, high = (VALUES[type_][index] for index in sorted(rng.sample(range(len(VALUES[type_])), 2)))
    one, two, chosen = typed(low, type_), typed(high, type_), a | {"value_set": [low, high]}
    bounds = {"min_value": low, "max_value": high, "strict_max": True}
    yield "column_values_to_be_between", a | bounds, f"a < {one} OR a >= {two}"
    yield "column_values_to_be_in_set", chosen, f"a NOT IN ({one}, {two})"
    yield "column_values_to_not_be_in_set", chosen, f"a IN ({one}, {two})"
    yield "column_distinct_values_to_be_in_set", chosen, f"a NOT IN ({one}, {two})"
    listed = f"a = {one} AND b = {two} OR a = {two} AND b IS NULL OR a IS NULL AND b IS NULL"
    pairs = {"value_pairs_set": [[low, high], [high, None]]}
    yield "column_pair_values_to_be_in_set", pair | pairs, f"({listed}) IS NOT TRUE"
    for operator, sign in (("!=", "<>"), (">=", ">=")):
        condition = {"type": "comparison", "column": {"name": "B"}, "operator": operator, "parameter": high}
        yield "column_values_to_be_null", a | {"row_condition": condition}, f"{filled} AND b {sign} {two}"


def table_checks(type_, rng):
    """Each type with its arguments, and SQL for whether it holds."""
    yield "column_unique_value_count_to_be_between", {"min_value": 3}, "count(DISTINCT a) >= 3"
    yield (
        "column_proportion_of_non_null_values_to_be_between",
        {"min_value": Decimal("0.8")},
        "avg((a IS NOT NULL)::INT) >= 0.8",
    )
    yield (
        "column_proportion_of_unique_values_to_be_between",
        {"min_value": Decimal("0.4")},
        "count(DISTINCT a) / nullif(count(a), 0) >= 0.4",
    )
    if type_ not in VALUES:
        return
    value = rng.choice(VALUES[type_])
    sql = typed(value, type_)
    yield "column_min_to_be_between", {"min_value": value}, f"min(a) >= {sql}"
    yield "column_max_to_be_between", {"max_value": value}, f"max(a) <= {sql}"
    yield "column_distinct_values_to_contain_set", {"value_set": [value]}, f"bool_or(a = {sql})"
    yield "column_distinct_values_to_equal_set", {"value_set": [value]}, f"bool_and(a = {sql})"
    most = f"count(*) FILTER (a = {sql}) = (SELECT max(n) FROM (SELECT count(a) AS n FROM t GROUP BY a) WHERE n > 0)"
    yield "column_most_common_value_to_be_in_set", {"value_set": [value], "ties_okay": True}, most


def assert_agrees_with_sql(engine, type_, size, seed):
    rng = random.Random(f"{type_} {seed}")
    pool = [None, *VALUES.get(type_, ()), *ONLY_STORED.get(type_, ())]
    engine.execute(f"CREATE OR REPLACE TABLE t (i INTEGER, a {type_}, b {type_})")
    for i in range(size):
        engine.execute(f"INSERT INTO t SELECT {i}, {typed(rng.choice(pool), type_)}, {typed(rng.choice(pool), type_)}")
    for name, arguments, violation in row_checks(type_, rng):
        shown = "* EXCLUDE (fails)" if "row_condition" in arguments else ", ".join(columns_named(arguments))
        failing = f"SELECT {shown} FROM (SELECT *, {violation} AS fails FROM t) WHERE fails ORDER BY i"
        count, found = engine.count(failing), check_rows(engine, "FROM t", name, **arguments)
        expected = not count, count, engine.sample(failing, 5)
        assert (found.passed, found.failing_rows, found.sample) == expected, (name, arguments)
    for name, arguments, holds in table_checks(type_, rng):
        found = check_rows(engine, "FROM t", name, column="a", **arguments)
        assert found.passed == bool(engine.value(f"SELECT {holds} FROM t")), (name, arguments)


@pytest.mark.slow
@pytest.mark.parametrize("type_", TYPES)
def test_comparisons_agree_with_sql(engine, type_):
    assert_agrees_with_sql(engine, type_, 10, 0)


@pytest.mark.slow
@pytest.mark.parametrize("type_", TYPES)
def test_comparisons_agree_with_sql_on_more_tables_and_empty_ones(engine, type_):
    for seed, size in enumerate((0, 1, 10), 1):
        assert_agrees_with_sql(engine, type_, size, seed)


def column(type_, *values):
    return f"SELECT unnest([{', '.join(typed(value, type_) for value in values)}]::{type_}[]) AS a"


def exactly(value):
    return {"min_value": value, "max_value": value}


CENTS, NO_ROWS = column("DECIMAL(9,2)", "0.1", "0.2", None), column("DECIMAL(9,2)")
BIG = column("BIGINT", 2**62, 2**62 + 1, 2**62 + 2, None)
WIDE = column("DECIMAL(38,0)", -1, 10**38 - 1)
NAN = column("DOUBLE", 1, 2, "nan", None)
DAYS = column("DATE", "2024-03-01", "2024-03-03", None)
TEXTS = column("TEXT", "2024-03-01", "1 Mar 2024", None)
SPIKE = column("BIGINT", *(2**62 + n for n in (0, 1, 1, 2, 2, 3, 40)))
QUARTILE = {"quantiles": [Decimal("0.25")]}


@pytest.mark.parametrize(
    ("rows", "type_", "arguments", "outcome"),
    [
        (CENTS, "sum_to_be_between", exactly(Decimal("0.3")), True),
        (CENTS, "sum_to_be_between", {"min_value": Decimal("0.30000000000000000001")}, "observed 0.30."),
        (BIG, "sum_to_be_between", exactly(3 * 2**62 + 3), True),
        (BIG, "sum_to_be_between", exactly(3 * 2**62 + 2), f"observed {3 * 2**62 + 3}."),
        (NAN, "sum_to_be_between", {"max_value": 9}, "observed nan."),
        (NO_ROWS, "sum_to_be_between", exactly(0), True),
        (column("BOOLEAN", True, True, False, None), "sum_to_be_between", exactly(2), True),
        (CENTS, "mean_to_be_between", exactly(Decimal("0.15")), True),
        (BIG, "mean_to_be_between", exactly(2**62 + 1), True),
        (BIG, "mean_to_be_between", {"max_value": 2**62}, f"observed {2**62 + 1}."),
        (NO_ROWS, "mean_to_be_between", {"min_value": 0}, "observed None."),
        (DAYS, "mean_to_be_between", exactly(date(2024, 3, 2)), True),
        (CENTS, "median_to_be_between", exactly(Decimal("0.15")), True),
        (BIG, "median_to_be_between", {"min_value": 2**62 + 2}, f"observed {2**62 + 1}."),
        (NAN, "median_to_be_between", exactly(2), True),
        (column("FLOAT", "0.1"), "median_to_be_between", exactly(Decimal("0.1")), True),
        (DAYS, "median_to_be_between", exactly(date(2024, 3, 2)), True),
        (NO_ROWS, "median_to_be_between", {"min_value": 0}, "observed None."),
        (BIG, "stdev_to_be_between", exactly(1), True),
        (NO_ROWS, "stdev_to_be_between", {"min_value": 0}, "observed None."),
        (DAYS, "max_to_be_between", {"max_value": "2024-03-02"}, "observed 2024-03-03."),
        (TEXTS, "max_to_be_between", exactly(date(2024, 3, 1)), True),
        (DAYS, "most_common_value_to_be_in_set", {"value_set": ["2024-03-01"]}, "['2024-03-01', '2024-03-03']"),
        (DAYS, "distinct_values_to_contain_set", {"value_set": ["2024-03-02"]}, "lacks 1 of these values"),
        (DAYS, "values_to_be_between", {"min_value": datetime(2024, 3, 1, 0, 0, 1)}, "1 row failed"),
        (WIDE, "values_to_be_between", {"min_value": Decimal("-0.5"), "max_value": 10**38 - 2}, "2 rows failed"),
        (WIDE, "values_to_be_between", {"min_value": Decimal("-1.5"), "max_value": Decimal("1e99")}, True),
        (CENTS, "values_to_be_between", {"min_value": "0.101", "max_value": Decimal("inf")}, "1 row failed"),
        (CENTS, "values_to_be_in_set", {"value_set": [Decimal("0.1"), Decimal("0.201"), "n/a", None]}, "1 row failed"),
        (CENTS, "values_to_be_in_set", {"value_set": [Decimal("0.1")], "mostly": Decimal("0.5")}, True),
        (CENTS, "values_to_be_in_set", {"value_set": [], "result_format": "BOOLEAN_ONLY"}, "2 rows failed"),
        (column("TEXT", 1, "true"), "values_to_not_be_in_set", {"value_set": [1, True]}, "2 rows failed"),
        (DAYS, "value_z_scores_to_be_less_than", {"threshold": 0, "double_sided": False}, "1 row failed"),
        (DAYS, "values_to_be_between", {"min_value": date(2024, 3, 1), "max_value": datetime(2024, 3, 3)}, True),
        (SPIKE, "values_to_not_be_outliers", {"method": "iqr", "multiplier": Decimal("1.5")}, "1 row failed"),
        (SPIKE, "value_z_scores_to_be_less_than", {"threshold": 2, "double_sided": True}, "1 row failed"),
        (CENTS, "quantile_values_to_be_between", {"quantile_ranges": QUARTILE | {"value_ranges": [[0, 1]]}}, True),
        (NO_ROWS, "quantile_values_to_be_between", {"quantile_ranges": QUARTILE | {"value_ranges": [[0, 1]]}}, "obs"),
        (
            DAYS,
            "kl_divergence_to_be_less_than",
            {"partition_object": {"values": [date(2024, 3, 1), "2024-03-03"], "weights": [0.5, 0.5]}, "threshold": 0},
            True,
        ),
        (
            CENTS,
            "kl_divergence_to_be_less_than",
            {"partition_object": {"bins": [0, Decimal("0.15"), 1], "weights": [0.5, 0.5]}, "threshold": 0},
            True,
        ),
        (CENTS, "value_lengths_to_equal", {"value": 4}, True),
        (BIG, "value_lengths_to_be_between", {"max_value": 18}, "3 rows failed"),
        (BIG, "values_to_match_regex_list", {"regex_list": ["904$", "905$"]}, "1 row failed"),
        (CENTS, "values_to_not_match_regex", {"regex": "0$"}, "2 rows failed"),
        (NO_ROWS, "values_to_not_match_regex_list", {"regex_list": ["."]}, True),
        (TEXTS, "values_to_match_strftime_format", {"strftime_format": "%Y-%m-%d"}, "1 row failed"),
        (DAYS, "values_to_be_dateutil_parseable", {}, True),
        (column("TEXT", "{}", "{", None), "values_to_be_json_parseable", {}, "1 row failed"),
        (column("TEXT", "{}", "1"), "values_to_match_json_schema", {"json_schema": {"type": "object"}}, "1 row failed"),
        (BIG, "type_to_be", {"type_": "int64"}, True),
        (BIG, "values_to_be_of_type", {"type_": "BIGINT"}, True),
        (BIG, "values_to_be_of_type", {"type_": "int8"}, "observed BIGINT."),
        (CENTS, "values_to_be_of_type", {"type_": "float64"}, "observed DECIMAL(9,2)."),
        (DAYS, "values_to_be_in_type_list", {"type_list": ["str", "date"]}, True),
    ],
)
def test_statistics_texts_and_types_of_a_column(engine, rows, type_, arguments, outcome):
    found = check_rows(engine, rows, f"column_{type_}", column="A", **arguments)
    assert found.passed if outcome is True else outcome in found.detail


MIXED = f"""
    FROM (VALUES (1, 0.1, 0.2, DATE '2024-03-01', {2**53}::UBIGINT::DECIMAL(20,0), 'x', true, 1),
                 (2, 0.2, 0.2, DATE '2024-03-02', {2**53 + 1}, 'a|b', false, 2),
                 (3, NULL, 0.3, NULL, NULL, NULL, NULL, NULL)) t(id, net, fee, day, big, "the kind", paid, n)"""
NAMES = ["id", "net", "fee", "day", "big", "the kind", "paid", "n"]


@pytest.mark.parametrize(
    ("type_", "arguments", "holds", "failing"),
    [
        ("table_columns_to_match_ordered_list", {"column_list": [name.upper() for name in NAMES]}, True, 0),
        ("table_columns_to_match_ordered_list", {"column_list": NAMES[::-1]}, False, 0),
        ("table_columns_to_match_ordered_list", {"column_list": NAMES[:2]}, False, 0),
        ("table_columns_to_match_set", {"column_set": ["ID", "n"], "exact_match": False}, True, 0),
        ("table_columns_to_match_set", {"column_set": ["id", "n"]}, False, 0),
        ("table_column_count_to_equal", {"value": 8}, True, 0),
        ("table_column_count_to_be_between", {"max_value": 7}, False, 0),
        ("column_to_exist", {"column": "net", "column_index": 0}, False, 0),
        ("column_to_exist", {"column": "net", "column_index": 1}, True, 0),
        ("column_to_exist", {"column": "gross"}, False, 0),
        ("table_row_count_to_equal", {"value": 3}, True, 0),
        ("table_row_count_to_be_between", {"min_value": 1, "row_condition": "id > 3"}, False, 0),
        ("multicolumn_sum_to_equal", {"column_list": ["net", "fee"], "sum_total": Decimal("0.3")}, False, 2),
        ("multicolumn_sum_to_equal", {"column_list": ["big", "n"], "sum_total": 2**53 + 1}, False, 1),
        ("column_pair_values_to_be_equal", {"column_A": "id", "column_B": "n"}, False, 1),
        ("column_pair_values_a_to_be_greater_than_b", {"column_A": "big", "column_B": "net"}, True, 0),
        ("select_column_values_to_be_unique_within_record", {"column_list": ["net", "day", "the kind"]}, True, 0),
    ],
)
def test_expectations_about_several_columns_and_the_table(engine, type_, arguments, holds, failing):
    found = check_rows(engine, MIXED, type_, **arguments)
    assert (found.passed, found.failing_rows) == (holds, failing)


@pytest.mark.parametrize(
    ("condition", "parser", "selected"),
    [
        (f"big == {2**53 + 1}", "pandas", [2]),
        ("net + fee == 0.3", "pandas", [1]),
        ("DAY == '2024-03-01' | -net < -0.15", "pandas", [1, 2]),
        ("`the kind` == 'a|b' & 0.1 < net <= fee", None, [2]),
        ("`the kind` != 'x'", None, [2, 3]),
        ("n != 1", None, [2]),
        ("n not in [1]", None, [2, 3]),
        ("~(net > 0.1)", None, [1, 3]),
        ("paid or net.isnull()", None, [1, 3]),
        ("net.between(0, 0.1) and day.isin(['2024-03-01'])", None, [1]),
        ("`the kind`.str.startswith('a') and DAY.dt.year == 2024", None, [2]),
        ("-net % 0.3 == 0.2", None, [1]),
        ("net > 0.1 or id ** 2 == 9", None, [2, 3]),
        ("'2024-03' < day <= '03/31/2024' and day != ''", None, [2]),
        (f'col("big") > {2**53}', "great_expectations", [2]),
        ('col("day") == date("2024-03-02")', "great_expectations", [2]),
        ('col("NET").notnull()', "great_expectations", [1, 2]),
        ({"column": {"name": "net"}, "operator": "NOT_IN", "parameter": [Decimal("0.1")]}, None, [2]),
        (
            {
                "type": "or",
                "conditions": [
                    {"type": "nullity", "column": {"name": "day"}, "is_null": True},
                    {
                        "type": "column_comparison",
                        "column": {"name": "net"},
                        "operator": "==",
                        "other_column": {"name": "fee"},
                    },
                ],
            },
            None,
            [2, 3],
        ),
    ],
)
def test_a_row_condition_selects_rows_by_their_exact_values(engine, condition, parser, selected):
    arguments = {"column": "id", "row_condition": condition, "condition_parser": parser}
    assert [
        int(row["id"]) for row in check_rows(engine, MIXED, "column_values_to_be_null", **arguments).sample
    ] == selected


def selected_by(engine, rows, condition):
    found = check_rows(engine, rows, "column_values_to_be_null", column="id", row_condition=condition)
    return [int(row["id"]) for row in found.sample]


@pytest.mark.parametrize(
    ("exact_type", "exact", "float_type", "stored", "order"),
    [
        ("INTEGER", 16777217, "FLOAT", 16777216, ">"),
        ("INTEGER", 2**30, "FLOAT", 2**30, "=="),
        ("INTEGER", 1073741800, "FLOAT", 2**30, "<"),
        ("INTEGER", 0, "DOUBLE", "-0.0", "=="),
        ("BIGINT", 2**53 + 1, "DOUBLE", 2**53, ">"),
        ("BIGINT", -(2**53) - 1, "DOUBLE", -(2**53), "<"),
        ("BIGINT", 2**63 - 1, "DOUBLE", 2**63, "<"),
        ("BIGINT", 2**53 + 1, "DOUBLE", "nan", "<"),
        ("DECIMAL(38,0)", 10**38 - 1, "FLOAT", "1.0000001e38", "<"),
        ("DECIMAL(10,1)", Decimal("16777215.9"), "FLOAT", 16777216, "<"),
        ("DECIMAL(38,30)", Decimal("0.1" + "0" * 29), "FLOAT", "0.1", "=="),
        ("DECIMAL(38,30)", Decimal("0.1" + "0" * 28 + "1"), "DOUBLE", "0.1", "<"),
        ("DECIMAL(12,10)", Decimal("0.1000000031"), "FLOAT", "0.1", ">"),
        ("DECIMAL(12,5)", Decimal("123456.78125"), "FLOAT", "123456.78125", "=="),
    ],
)
def test_an_exact_number_is_not_rounded_to_the_float_that_it_meets(
    engine, exact_type, exact, float_type, stored, order
):
    rows = f"SELECT 1 AS id, {typed(exact, exact_type)} AS a, {typed(stored, float_type)} AS b"
    assert check_rows(engine, rows, "column_pair_values_to_be_equal", column_A="a", column_B="b").passed == (
        order == "=="
    )
    assert check_rows(engine, rows, "column_values_to_be_between", column="b", min_value=exact).passed == (order != ">")
    assert check_rows(engine, rows, "column_values_to_be_in_set", column="b", value_set=[exact]).passed == (
        order == "=="
    )
    assert selected_by(engine, rows, f"a {order} b and {exact} {order} b") == [1]


def test_exact_numbers_beside_the_same_float_stay_apart(engine):
    rows = f"SELECT {2**60 + 1} AS a, {2**60 + 2} AS b, {2**60}::DOUBLE AS c, true AS d"
    assert check_rows(engine, rows, "select_column_values_to_be_unique_within_record", column_list=list("abcd")).passed


SALES = f"""
    SELECT id, total::DECIMAL(10,2) AS total, n, share::DOUBLE AS share, share::FLOAT AS single, big
    FROM (VALUES (1, 0.30, 3, '0.1', {2**53 + 1}), (2, 1, -3, '-0.3333333333333333', {2**53}), (3, 1, 0, '16777216', 1),
                 (4, 0, 0, 'nan', NULL), (5, NULL, NULL, NULL, NULL)) t(id, total, n, share, big)"""


@pytest.mark.parametrize(
    ("condition", "selected"),
    [
        ("total / n == 0.1", [1]),
        ("total / n != 0.1", [2, 3, 4, 5]),
        ("total / n > 0", [1, 3]),
        ("~(total / n >= 0.1)", [2, 4, 5]),
        ("total / n in [0.1, 'n/a']", [1]),
        ("total / n * n == total", [1, 2]),
        ("abs(-(total / n)) == 1 / 3", [2]),
        ("total / n % 0.04 == 0.02", [1]),
        ("total / n == share", [1, 2]),
        ("single == total / n", [1, 2]),
        ("total / 1 < share", [3, 4]),
        ("total / n - share == 0", [1, 2]),
        ("share / 2 == 0.05 and single * 2 == 0.2", [1]),
        (f"big / 1 == {2**53}", [2]),
        (f"big * 1e1 == {2**53 * 10}", [2]),
        ("single - 16777217 == -1", [3]),
        ("single + id == 16777219", [3]),
        (f"big // 1 == {2**53 + 1}", [1]),
    ],
)
def test_arithmetic_in_a_row_condition_keeps_exact_numbers_exact(engine, condition, selected):
    assert selected_by(engine, SALES, condition) == selected


@pytest.mark.parametrize("condition", ["big - share > 0", "big / 1 - share > 0", "(big / 1).round() > 0"])
def test_a_whole_number_that_float_arithmetic_would_round_is_an_error(engine, condition):
    assert selected_by(engine, f"FROM ({SALES}) WHERE id = 2", condition) == [2]
    with pytest.raises(ForgeError, match="float"):
        selected_by(engine, SALES, condition)


def test_a_row_sum_does_not_round_an_integer_to_a_float_column(engine):
    rows, columns = "SELECT 16777217 AS a, 0::FLOAT AS b", ["a", "b"]
    assert check_rows(engine, rows, "multicolumn_sum_to_equal", column_list=columns, sum_total=16777217).passed
    assert not check_rows(engine, rows, "multicolumn_sum_to_equal", column_list=columns, sum_total=16777216).passed
