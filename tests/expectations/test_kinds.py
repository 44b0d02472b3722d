"""The built-in kinds of expectation, and the codes of their results."""

from dataclasses import asdict
from datetime import UTC, datetime, timedelta

import pytest
import time_machine
from projects import SHOP

from forge_dagster.core.check_codes import CheckCode
from forge_dagster.store.records import CheckResult

ROWS = "a,b,n,t\nx,1,5,A-1\nx,1,-1,A-22\nx,2,,B-3\n,,101,\n,,7,A-4x\ny,,0,A-5\ny,,100,A-6\n"
#: Each kind, the Great Expectations expectation that must agree with it, and the rows that fail.
CASES = [
    ("unique: a", "type: expect_column_values_to_be_unique, column: a", 5),
    ("unique: [a, b]", "type: expect_compound_columns_to_be_unique, column_list: [a, b]", 4),
    ("not_null: b", "type: expect_column_values_to_not_be_null, column: b", 4),
    (
        "range: {column: n, min: 0, max: $top}",
        "type: expect_column_values_to_be_between, column: n, min_value: 0, max_value: $top",
        2,
    ),
    ("one_of: {column: a, values: [x]}", "type: expect_column_values_to_be_in_set, column: a, value_set: [x]", 2),
    (
        r"matches: {column: t, pattern: 'A-\d+'}",
        r"type: expect_column_values_to_match_regex, column: t, regex: '^A-\d+$'",
        2,
    ),
]
MEAN = "gx: {type: expect_column_mean_to_be_between, column: n, min_value: 1.5}"


def expecting(scratch, *lines):
    files = {"1.csv": ROWS, "transforms/parameters.yaml": "top: 100", "transforms/known.csv": "a,b\nx,1\n,\nz,\n"}
    files["transforms/s.yaml"] = "expect:\n" + "".join(f"  - {line}\n" for line in lines)
    return scratch.source("path: '*.csv', columns: {n: integer}", files)


def sales_refer_to_people(scratch):
    expect = "expect: [references: {column: customer, to: people.id}, range: {column: amount, min: 0}]"
    scratch.write({**SHOP, "transforms/sales.yaml": expect}).remove("transforms/towns.sql").build()


def test_built_in_kinds_count_as_great_expectations_does(scratch):
    lines = [line for built_in, oracle, _ in CASES for line in (built_in, f"gx: {{{oracle}}}")]
    checks = expecting(scratch, *lines).build("s", ok=False)["s"].checks
    assert [check.failing_rows for check in checks] == [count for *_, count in CASES for _ in range(2)]
    assert all(len(check.sample) == check.failing_rows and not check.passed for check in checks)
    assert {check.code for check in checks} == {CheckCode.FAILING_ROWS}


def test_gx_reports_an_observed_aggregate_or_an_error(scratch):
    lines = MEAN, MEAN.replace("1.5", "99"), MEAN.replace(": n,", ": t,")
    within, too_low, of_text = expecting(scratch, *lines).build("s", ok=False)["s"].checks
    assert (within.passed, within.code) == (True, CheckCode.PASSED)
    assert ("observed 35.3" in too_low.detail, too_low.code) == (True, CheckCode.FAILING_DATASET)
    assert ("could not be checked" in of_text.detail, of_text.code) == (True, CheckCode.ERROR)
    assert too_low.severity == of_text.severity == "abort"


def test_gx_suggests_the_right_spelling(scratch):
    in_type, in_argument = expecting(scratch, MEAN.replace("mean", "maen"), MEAN.replace("_value", "_val")).errors()
    assert 'Did you mean "expect_column_mean_to_be_between"' in in_type
    assert 'Did you mean "min_value"' in in_argument


def test_a_warning_counts_the_failing_rows_and_publishes(scratch):
    failing = {
        "holds: n < $top OR a = 'y'": 0,
        "holds: n > 0": 2,
        "references: {column: a, to: known.a}": 2,
        "references: {column: [a, b], to: [known.a, known.b]}": 1,
        "references: {column: b, to: s.b}": 0,
        "references: {column: t, to: s.n}": 6,
        "one_of: {column: b, values: [1, 2]}": 0,
    }
    checks = expecting(scratch, *(f"{line}\n    severity: warn" for line in failing)).build()["s"].checks
    assert [(check.passed, check.failing_rows, check.severity) for check in checks] == [
        (not count, count, "warn") for count in failing.values()
    ]
    assert scratch.value("SELECT count(*) FROM s") == 7


def test_an_expectation_that_cannot_be_evaluated_does_not_pass(scratch):
    broken, fine = expecting(scratch, "holds: t::INT > 0", "holds: n < 999").build("s", ok=False)["s"].checks
    assert "could not be checked" in broken.detail
    assert (broken.code, list(broken.fields)) == (CheckCode.ERROR, ["error"])
    assert fine.passed


def test_a_result_that_was_stored_without_a_code_gets_the_one_that_it_would_have_today(scratch):
    lines = "unique: a", "holds: n < 999", "holds: t::INT > 0", MEAN.replace("1.5", "99")
    expecting(scratch, *lines, "{references: {column: a, to: broken.a}, severity: warn}")
    scratch.write({"transforms/broken.sql": "SELECT error('no')::TEXT AS a"})
    checks = scratch.build(ok=False)["s"].checks
    assert {check.code for check in checks} == set(CheckCode)
    assert checks[-1].fields == {"table": "broken"}
    for check in checks:
        stored = {key: value for key, value in asdict(check).items() if key not in ("code", "fields")}
        assert CheckResult.from_dict(stored).code is check.code


def test_a_key_treats_null_as_a_value(scratch):
    files = {"transforms/t.sql": "SELECT NULL::INT AS k FROM range(2)", "transforms/t.yaml": "key: k"}
    assert scratch.write({"forge.yaml": "name: t", **files}).build(ok=False).check("t", "key").failing_rows == 2


def test_freshness_is_checked_again_when_the_clock_moves(scratch):
    start = datetime.now(UTC)
    files = {
        "1.csv": f"t\n{start:%F %T}\n2999-01-01\n",
        "transforms/s.yaml": "expect: [fresh: {column: t, within: 36h}]",
    }
    scratch.source("path: '*.csv', columns: {t: timestamp}", files).build()
    with time_machine.travel(start + timedelta(hours=35)):
        assert scratch.status() == {}
    with time_machine.travel(start + timedelta(hours=37)):
        assert scratch.status() == {"s": ("unchecked", "the result of fresh_t expired")}
        for _ in range(2):
            assert not scratch.build(ok=False).check("s", "fresh_t").passed
        scratch.write({"2.csv": f"t\n{datetime.now(UTC):%F %T}\n"}).build()


@pytest.mark.slow
def test_references_are_checked_again_when_their_target_moves(built):
    shop = built(sales_refer_to_people)
    build = shop.write({"data/people/2.csv": "id,name,town\n1,Ada,Bonn\n"}).build(ok=False)
    assert (build["sales"].mode, build.check("sales", "references_customer").failing_rows) == (None, 1)
    assert not shop.project.expect("sales").ok
    assert shop.write({"data/people/3.csv": "id,name,town\n1,A,B\n2,C,D\n"}).build()["sales"].status == "current"
    assert shop.project.expect().ok


def test_a_new_expectation_is_checked_without_a_rebuild(built):
    build = built(sales_refer_to_people).edit("transforms/sales.yaml", "min: 0", "min: 5").build(ok=False)
    assert (build.having("built"), build.check("sales", "range_amount").failing_rows) == (set(), 1)


def test_datasets_may_refer_to_each_other(scratch):
    files = {
        "forge.yaml": "name: t",
        "transforms/a.csv": "k\n1\n",
        "transforms/b.csv": "k\n1\n",
        "transforms/a.yaml": "expect: [references: {column: k, to: b.k}]",
        "transforms/b.yaml": "expect: [references: {column: k, to: a.k}]",
    }
    build = scratch.write(files).build()
    assert build.having("built") == {"a", "b"}
    assert all(check.passed for dataset in build.values() for check in dataset.checks)
    assert scratch.status() == {}
