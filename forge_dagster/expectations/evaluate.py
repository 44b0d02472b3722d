"""Runs a dataset's expectations, with as few passes over its rows as give the same verdicts."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict

from forge_dagster.core.errors import ForgeError
from forge_dagster.core.tables import TableState
from forge_dagster.expectations.fingerprint import check_basis, is_still_valid
from forge_dagster.expectations.kinds import PASSED, CheckedRows, CheckOutcome, Expectation, RowCondition
from forge_dagster.sql.engine import Engine, SqlError
from forge_dagster.store.records import CheckResult

Describe = Callable[[Expectation, ForgeError], str]


def _in_full(_: Expectation, error: ForgeError) -> str:
    return str(error)


def evaluate(
    engine: Engine,
    table: str,
    expectations: Sequence[Expectation],
    states: Mapping[str, TableState],
    earlier: Sequence[CheckResult] = (),
    added: str | None = None,
    describe: Describe = _in_full,
) -> tuple[CheckResult, ...]:
    """`earlier` holds the verdicts on these very rows, or on the rows before a change that `added` some.

    `describe` gives the text for an error that keeps an expectation from being checked.
    """
    subject = CheckedRows(engine, engine.scan(states[table]), lambda other: engine.scan(states[other]))
    before = {result.name: result for result in earlier}
    results: dict[str, CheckResult] = {}
    for expectation in expectations:
        result = before.get(expectation.node.name)
        if result and is_still_valid(result, expectation.node, states):
            if added is None:
                results[result.name] = result
            elif result.passed and _still_holds(expectation, subject, added):
                results[result.name] = passed_result(expectation, states)
    remaining = [expectation for expectation in expectations if expectation.node.name not in results]
    counts = _count_in_one_pass(subject, [each for each in remaining if isinstance(each, RowCondition)])
    for expectation in remaining:
        name = expectation.node.name
        results[name] = _result(expectation, _verdict(expectation, subject, states, counts.get(name), describe), states)
    return tuple(results[expectation.node.name] for expectation in expectations)


def check_partition(
    engine: Engine, rows: str, expectations: Sequence[Expectation], states: Mapping[str, TableState]
) -> list[bool]:
    """Whether each is sure to hold for some of a table's rows."""
    subject = CheckedRows(engine, rows, lambda other: engine.scan(states[other]))
    counts = _count_in_one_pass(subject, [each for each in expectations if isinstance(each, RowCondition)])
    return [_verdict(each, subject, states, counts.get(each.node.name), _in_full).passed for each in expectations]


def passed_result(expectation: Expectation, states: Mapping[str, TableState]) -> CheckResult:
    return _result(expectation, PASSED, states)


def _still_holds(expectation: Expectation, subject: CheckedRows, added: str) -> bool:
    with suppress(SqlError):
        suspects = expectation.new_failures_sql(subject, added)
        return suspects is not None and not subject.engine.exists(suspects)
    return False


def _count_in_one_pass(subject: CheckedRows, conditions: Sequence[RowCondition]) -> dict[str, int]:
    """Nothing if one of them raises, so that each is then evaluated alone and the right one is blamed."""
    with suppress(SqlError):
        if conditions:
            counts = ", ".join(f"count(*) FILTER ({condition.violation})" for condition in conditions)
            [row] = subject.engine.rows(f"SELECT {counts} FROM ({subject.rows})")
            return {condition.node.name: count for condition, count in zip(conditions, row, strict=True)}
    return {}


def _verdict(
    expectation: Expectation,
    subject: CheckedRows,
    states: Mapping[str, TableState],
    count: int | None,
    describe: Describe,
) -> CheckOutcome:
    if (refers := expectation.node.referenced_table) and refers not in states:
        return CheckOutcome(False, 0, f"This could not be checked, because {refers} has no valid state yet.")
    try:
        return expectation.evaluate(subject, count)
    except ForgeError as error:
        if error.systemic:
            raise
        return CheckOutcome(False, 0, f"This could not be checked: {describe(expectation, error)}")


def _result(expectation: Expectation, verdict: CheckOutcome, states: Mapping[str, TableState]) -> CheckResult:
    node = expectation.node
    # Datasets that refer to each other could never start if a missing one stopped the other.
    severity = "abort" if node.aborts and (node.referenced_table is None or node.referenced_table in states) else "warn"
    return CheckResult(node.name, severity, basis=check_basis(node, states), **asdict(verdict))
