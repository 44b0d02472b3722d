from datetime import UTC, datetime, timedelta

import pytest
import time_machine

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


def expecting(scratch, *lines):
    files = {"1.csv": ROWS, "transforms/parameters.yaml": "top: 100", "transforms/known.csv": "a,b\nx,1\n,\nz,\n"}
    files["transforms/s.yaml"] = "expect:\n" + "".join(f"  - {line}\n" for line in lines)
    return scratch.source("path: '*.csv', columns: {n: integer}", files)


def test_built_in_kinds_count_as_great_expectations_does(scratch):
    lines = [line for own, oracle, _ in CASES for line in (own, f"gx: {{{oracle}}}")]
    checks = expecting(scratch, *lines).build(ok=False)["s"].checks
    assert [check.failing_rows for check in checks] == [count for *_, count in CASES for _ in range(2)]
    assert all(len(check.sample) == check.failing_rows and not check.passed for check in checks)


def test_gx_aggregates_typos_and_errors(scratch):
    mean = "gx: {type: expect_column_mean_to_be_between, column: n, min_value: 1.5}"
    assert expecting(scratch, mean).build()["s"].checks[0].passed
    assert "observed 35.3" in expecting(scratch, mean.replace("1.5", "99")).build(ok=False)["s"].checks[0].detail
    assert (
        "could not be checked" in expecting(scratch, mean.replace(": n,", ": t,")).build(ok=False)["s"].checks[0].detail
    )
    assert (
        'Did you mean "expect_column_mean_to_be_between"'
        in expecting(scratch, mean.replace("mean", "maen")).errors()[0]
    )
    assert 'Did you mean "min_value"' in expecting(scratch, mean.replace("min_value", "min_val")).errors()[0]


@pytest.mark.parametrize(
    ("line", "failing"),
    [
        ("holds: n < $top OR a = 'y'", 0),
        ("holds: n > 0", 2),
        ("references: {column: a, to: known.a}", 2),
        ("references: {column: [a, b], to: [known.a, known.b]}", 1),
        ("references: {column: b, to: s.b}", 0),
        ("references: {column: t, to: s.n}", 6),
        ("one_of: {column: b, values: [1, 2]}", 0),
    ],
)
def test_a_warning_counts_the_failing_rows_and_publishes(scratch, line, failing):
    [check] = expecting(scratch, f"{line}\n    severity: warn").build()["s"].checks
    assert (check.passed, check.failing_rows, check.severity) == (not failing, failing, "warn")
    assert scratch.value("SELECT count(*) FROM s") == 7


def test_an_expectation_that_cannot_be_evaluated_does_not_pass(scratch):
    broken, fine = expecting(scratch, "holds: t::INT > 0", "holds: n < 999").build(ok=False)["s"].checks
    assert "could not be checked" in broken.detail
    assert fine.passed


def test_a_key_treats_null_as_a_value(scratch):
    scratch.write(
        {
            "forge.yaml": "name: t",
            "transforms/t.sql": "SELECT NULL::INT AS k FROM range(2)",
            "transforms/t.yaml": "key: k",
        }
    )
    assert scratch.build(ok=False).check("t", "key").failing_rows == 2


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
        assert scratch.status() == {"s": ("unchecked", "fresh_t ran out")}
        for _ in range(2):
            assert not scratch.build(ok=False).check("s", "fresh_t").passed
        scratch.write({"2.csv": f"t\n{datetime.now(UTC):%F %T}\n"}).build()


def test_references_are_checked_again_when_their_target_moves(shop):
    shop.write({"transforms/sales.yaml": "expect: [references: {column: customer, to: people.id}]"}).build()
    build = shop.write({"data/people/2.csv": "id,name,town\n1,Ada,Bonn\n"}).build(ok=False)
    assert (build["sales"].mode, build.check("sales", "references_customer").failing_rows) == (None, 1)
    assert not shop.project.expect("sales").ok
    assert shop.write({"data/people/3.csv": "id,name,town\n1,A,B\n2,C,D\n"}).build()["sales"].status == "current"
    assert shop.project.expect().ok


def test_a_new_expectation_is_checked_without_a_rebuild(shop):
    shop.build()
    build = shop.edit("transforms/sales.yaml", "min: 0", "min: 5").build(ok=False)
    assert (build.having("built"), build.check("sales", "range_amount").failing_rows) == (set(), 1)


def test_datasets_may_refer_to_each_other(scratch):
    files = {"forge.yaml": "name: t", "transforms/a.csv": "k\n1\n", "transforms/b.csv": "k\n1\n"}
    refer = {
        f"transforms/{one}.yaml": f"expect: [references: {{column: k, to: {other}.k}}]" for one, other in ("ab", "ba")
    }
    build = scratch.write(files | refer).build()
    assert build.having("built") == {"a", "b"}
    assert all(check.passed for dataset in build.values() for check in dataset.checks)
    assert scratch.status() == {}
