"""What a project sees of `gx` expectations: refusals, checks that cannot run, and masked values."""

import re

from forge_dagster.expectations.gx.inputs import INPUTS
from forge_dagster.expectations.gx.library import expectation_classes

ROWS = "SELECT 1 AS id, 'x' AS name, 731.23 AS salary, DATE '2024-03-01' AS day, [1] AS tags, 'nan'::DOUBLE AS ratio"


def expecting(scratch, *checks, head=""):
    lines = "".join(f"- gx: {{type: expect_{check}}}\n  severity: warn\n" for check in checks)
    files = {"forge.yaml": "name: t", "transforms/t.sql": ROWS, "transforms/t.yaml": f"{head}expect:\n{lines}"}
    return scratch.write(files)


REFUSED = {
    "column_values_to_match_like_pattern, column: name, like_pattern: x": "Use a regular expression",
    "table_row_count_to_equal_other_table, other_table_name: t": "Write the check in SQL",
    "column_mean_to_be_between, column: name, min_value: 1": "Declare the column's type",
    "column_values_to_be_between, column: name, min_value: 1": "cannot be compared with a number",
    "column_values_to_not_be_in_set, column: day, value_set: [01/03/2024]": "Write a date as",
    "column_values_to_be_in_set, column: tags, value_set: [[1]]": "with holds",
    "column_values_to_not_be_in_set, column: id, value_set: {$PARAMETER: ids}": "Write $NAME",
    "column_pair_values_to_be_equal, column_A: id, column_B: name": 'compared with "name"',
    "column_values_to_be_null, column: id, row_condition: 'nmae == 1'": 'Did you mean "name"?',
    "column_values_to_be_null, column: id, row_condition: 'salary.round() > 1'": "Keep to comparisons",
    "column_values_to_be_null, column: id, row_condition: 'id = 1'": "no pandas query",
    "column_values_to_be_null, column: id, row_condition: 'name.nothing()'": "pandas cannot evaluate",
    "column_values_to_be_null, column: id, row_condition: 'ratio - 9007199254740993 > 0'": "losing digits",
    "column_values_to_be_null, column: id, row_condition: 'ratio.round() < 9007199254740993'": "pandas would round",
    "column_values_to_be_null, column: id, row_condition: 'id / 2 > name'": "cannot be compared with a number",
}


def test_what_cannot_run_exactly_is_refused_by_check_and_fails_in_a_build(scratch):
    errors = expecting(scratch, *REFUSED).errors()
    checks = scratch.build()["t"].checks
    for number, (advice, error, check) in enumerate(zip(REFUSED.values(), errors, checks, strict=True)):
        assert error.startswith(f"transforms/t.yaml:{2 + 2 * number}: ")
        assert advice in error
        assert not check.passed
        assert check.detail.startswith("This could not be checked")


def test_what_only_the_rows_reveal_fails_in_a_build(scratch):
    expecting(
        scratch,
        "column_values_to_match_json_schema, column: name, json_schema: {}, catch_exceptions: false",
        "column_value_z_scores_to_be_less_than, column: ratio, threshold: 3, double_sided: true",
        "column_values_to_not_be_null, column: id, row_condition: 'ratio.round() > 1'",
        "column_max_to_be_between, column: name, min_value: 2024-01-01",
    ).project.check()
    for check in scratch.build()["t"].checks:
        assert (check.passed, check.detail[:25]) == (False, "This could not be checked")


def test_a_missing_column_fails_an_expectation_about_the_columns(scratch):
    [error] = expecting(scratch, "column_to_exist, column: gone").errors()
    assert 'transforms/t.yaml:2: t has no column "gone"' in error
    assert not scratch.build()["t"].checks[0].passed


def test_no_detail_or_sample_shows_a_marked_value(scratch):
    expecting(
        scratch,
        "column_max_to_be_between, column: SALARY, max_value: 1",
        "column_most_common_value_to_be_in_set, column: salary, value_set: [1]",
        "column_distinct_values_to_be_in_set, column: Salary, value_set: [1]",
        "column_values_to_be_null, column: id, row_condition: 'salary > 1'",
        "column_max_to_be_between, column: id, max_value: 0, row_condition: 'salary > 1'",
        "table_columns_to_match_ordered_list, column_list: [id]",
        head="markings: {salary: [secret]}\n",
    )
    checks = scratch.build()["t"].checks
    assert [check.failing_rows for check in checks if not check.passed] == [0, 0, 1, 1, 0, 0]
    assert "731" not in repr([(check.detail, check.sample) for check in checks])
    assert "observed" not in checks[4].detail


def test_an_error_names_only_its_kind_where_a_column_is_marked(scratch):
    unfit = "A column holds a value that this check cannot work with."
    kinds = {
        """column_values_to_be_null, column: id, row_condition: 'name.astype("int") > 3'""": (
            "pandas cannot evaluate the row_condition: ValueError."
        ),
        "column_values_to_be_null, column: id, row_condition: name": (
            "pandas cannot evaluate the row_condition: KeyError."
        ),
        "column_values_to_match_json_schema, column: name, json_schema: {}": "Great Expectations failed.",
        "column_values_to_be_null, column: id, mostly: 7": "expect_column_values_to_be_null refuses its arguments.",
        "column_values_to_be_null, column: id, row_condition: 'ratio.round() > 1'": unfit,
        "column_value_z_scores_to_be_less_than, column: ratio, threshold: 3, double_sided: true": unfit,
    }
    expecting(scratch, *kinds, head="markings: {name: [secret]}\n").edit("transforms/t.sql", "'x'", "'DE4711'")
    for kind, check in zip(kinds.values(), scratch.build()["t"].checks, strict=True):
        assert f": {kind} The rest may quote marked values." in check.detail
        assert "DE4711" not in check.detail


def test_every_installed_type_that_reads_rows_in_pandas_has_an_input():
    others = "like_pattern|other_table|query_results|to_exist|table_column|type"
    assert set(INPUTS) == {name for name in expectation_classes() if not re.search(others, name)}
