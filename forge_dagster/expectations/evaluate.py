"""Checks a dataset's expectations, with as few scans of its rows as give the same results.

A valid result for the same rows is reused. After an incremental build, an expectation that passed is checked on the
added rows alone, if it has `new_failures_sql`. Everything else is checked in full. So is a new failure, so that its
count and sample are those that a full build would give.
"""

from collections.abc import Callable, Sequence

from forge_dagster.core.check_codes import CheckCode
from forge_dagster.core.errors import ForgeError
from forge_dagster.core.tables import States
from forge_dagster.expectations.base import PASSED, CheckedRows, CheckOutcome, Expectation
from forge_dagster.expectations.checks import RowCondition
from forge_dagster.expectations.fingerprint import check_basis, is_still_valid
from forge_dagster.sql.engine import Engine, SqlError
from forge_dagster.store.records import CheckResult

#: Returns the text to store for an error that kept an expectation from being checked.
DescribeError = Callable[[Expectation, ForgeError], str]


def _unredacted(_: Expectation, error: ForgeError) -> str:
    return str(error)


def evaluate(
    engine: Engine,
    table: str,
    expectations: Sequence[Expectation],
    states: States,
    earlier: Sequence[CheckResult] = (),
    added: str | None = None,
    describe_error: DescribeError = _unredacted,
) -> tuple[CheckResult, ...]:
    """Return a result for each expectation, in their order.

    `earlier` holds results for the same rows. If `added` is given, they are for the rows before a change instead, and
    `added` is the query for the rows which that change added.
    """
    checked = _checked_rows(engine, engine.scan(states[table]), states)
    earlier_by_name = {result.name: result for result in earlier}
    results: dict[str, CheckResult] = {}
    remaining = []
    for expectation in expectations:
        name = expectation.node.name
        result = earlier_by_name.get(name)
        if result is None or not is_still_valid(result, expectation.node, states):
            remaining.append(expectation)
        elif added is None:
            results[name] = result
        elif result.passed and _still_holds(expectation, checked, added):
            results[name] = passed_result(expectation, states)
        else:
            remaining.append(expectation)
    for expectation, outcome in zip(remaining, _check_all(remaining, checked, states, describe_error), strict=True):
        results[expectation.node.name] = _to_result(expectation, outcome, states)
    return tuple(results[expectation.node.name] for expectation in expectations)


def check_partition(engine: Engine, rows: str, expectations: Sequence[Expectation], states: States) -> list[bool]:
    """Return whether each expectation holds for one partition of a table. False may also mean an error."""
    outcomes = _check_all(expectations, _checked_rows(engine, rows, states), states, _unredacted)
    return [outcome.passed for outcome in outcomes]


def passed_result(expectation: Expectation, states: States) -> CheckResult:
    """Return the result for an expectation that is known to hold."""
    return _to_result(expectation, PASSED, states)


def _checked_rows(engine: Engine, rows: str, states: States) -> CheckedRows:
    return CheckedRows(engine, rows, lambda table: engine.scan(states[table]))


def _still_holds(expectation: Expectation, checked: CheckedRows, added: str) -> bool:
    """Return whether the added rows alone show that an expectation which held before still does."""
    try:
        new_failures = expectation.new_failures_sql(checked, added)
        return new_failures is not None and not checked.engine.exists(new_failures)
    except SqlError:
        # The full check meets the same error, and reports it.
        return False


def _check_all(
    expectations: Sequence[Expectation], checked: CheckedRows, states: States, describe_error: DescribeError
) -> list[CheckOutcome]:
    counts = _count_in_one_scan(expectations, checked)
    return [
        _check(expectation, checked, states, counts.get(expectation.node.name), describe_error)
        for expectation in expectations
    ]


def _count_in_one_scan(expectations: Sequence[Expectation], checked: CheckedRows) -> dict[str, int]:
    """Return the number of failing rows of each row condition, by its name.

    SELECT count(*) FILTER (amount < 0), count(*) FILTER (id IS NULL) FROM (...)
    """
    conditions = [expectation for expectation in expectations if isinstance(expectation, RowCondition)]
    if not conditions:
        return {}
    counts = ", ".join(f"count(*) FILTER ({condition.violation})" for condition in conditions)
    try:
        [row] = checked.engine.rows(f"SELECT {counts} FROM ({checked.rows})")
    except SqlError:
        # Each is then counted by itself, so that the error is reported for the one that causes it.
        return {}
    return {condition.node.name: count for condition, count in zip(conditions, row, strict=True)}


def _check(
    expectation: Expectation, checked: CheckedRows, states: States, count: int | None, describe_error: DescribeError
) -> CheckOutcome:
    """Check one expectation. An error fails the check, unless the machine is at fault."""
    referenced = expectation.node.referenced_table
    if referenced and referenced not in states:
        detail = f"This could not be checked, because {referenced} has no valid state yet."
        return CheckOutcome(CheckCode.MISSING_REFERENCE, detail, fields={"table": referenced})
    try:
        return expectation.evaluate(checked, count)
    except ForgeError as error:
        if error.systemic:
            raise
        detail = f"This could not be checked: {describe_error(expectation, error)}"
        return CheckOutcome(CheckCode.ERROR, detail, fields={"error": error.code.value})


def _to_result(expectation: Expectation, outcome: CheckOutcome, states: States) -> CheckResult:
    # Datasets that refer to each other could never start if a missing one stopped the other.
    aborts = expectation.node.aborts and outcome.code is not CheckCode.MISSING_REFERENCE
    return CheckResult(
        name=expectation.node.name,
        severity="abort" if aborts else "warn",
        passed=outcome.passed,
        failing_rows=outcome.failing_rows,
        detail=outcome.detail,
        sample=outcome.sample,
        basis=check_basis(expectation.node, states),
        expires_at=outcome.expires_at,
        code=outcome.code,
        fields=outcome.fields,
    )
