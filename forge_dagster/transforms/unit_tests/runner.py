"""Runs the unit tests of transforms.

A test passes if the transform gives the expected rows, gives them again at another time if it is Python, and gives the
same rows incrementally as in full.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

from forge_dagster.core.errors import ErrorCode, ForgeError, Location
from forge_dagster.core.quoting import idents
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import InferredSchema, States, TableState
from forge_dagster.pipeline.context import BuildContext
from forge_dagster.pipeline.dataset_spec import UnitTest
from forge_dagster.pipeline.step import Step, Transform
from forge_dagster.pipeline.today import TEST_DATE
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.writer import TableWriter
from forge_dagster.store.records import now
from forge_dagster.store.store import Store
from forge_dagster.transforms.python_step import PythonStep
from forge_dagster.transforms.sql_step import SqlStep
from forge_dagster.transforms.unit_tests.compare import row_diff
from forge_dagster.transforms.unit_tests.guard import forbid_side_effects
from forge_dagster.transforms.unit_tests.replay import check_incremental_builds
from forge_dagster.transforms.unit_tests.results import TestReport, TestResult
from forge_dagster.transforms.unit_tests.rows import Rows, fetch_rows, given_columns, named_columns, rows_sql

#: How far the clock moves for a function's second run. That gives another year, month, weekday, hour and minute.
_CLOCK_SHIFT = timedelta(days=403, hours=7, minutes=13)


class CompiledProject(Protocol):
    """What unit tests need of a compiled project."""

    @property
    def folder(self) -> Path: ...
    @property
    def steps(self) -> Mapping[str, Step]: ...
    @property
    def schemas(self) -> Mapping[str, InferredSchema]: ...
    @property
    def engine_options(self) -> Mapping[str, Any]: ...


def run_tests(compiled: CompiledProject, names: Collection[str]) -> TestReport:
    """Run the tests of the transforms among these datasets."""
    with open_test_runner(compiled) as runner:
        results = tuple(runner.run(step, test) for step, test in unit_tests(compiled) if step.name in names)
    untested = tuple(step.name for step in _transforms(compiled) if step.name in names and not step.spec.tests)
    return TestReport(results, untested)


def unit_tests(compiled: CompiledProject) -> list[tuple[Transform, UnitTest]]:
    """Return each test of the project with its transform."""
    return [(step, test) for step in _transforms(compiled) for test in step.spec.tests]


def _transforms(compiled: CompiledProject) -> list[Transform]:
    return [step for step in compiled.steps.values() if isinstance(step, Transform)]


@contextmanager
def open_test_runner(compiled: CompiledProject) -> Iterator["UnitTestRunner"]:
    """Provide a runner with a store of its own, which is deleted afterwards."""
    with TemporaryDirectory(prefix="forge-test-") as folder:
        store = Store(Path(folder))
        with Engine(store.warehouse, compiled.engine_options) as engine:
            yield UnitTestRunner(compiled, engine, store)


@dataclass(frozen=True)
class UnitTestRunner:
    """Runs tests one after the other. They only stage tables, and never commit any."""

    compiled: CompiledProject
    engine: Engine
    store: Store

    def run(self, step: Transform, test: UnitTest) -> TestResult:
        """Run one test. An error in the transform or in the test makes it fail, and is not raised."""
        step = replace(step, spec=step.spec.model_copy(update={"view": False}))
        if step.run_date:
            step = step.on_date(TEST_DATE)
        try:
            with self.engine.scratch():
                message = self._find_failure(step.with_parameters(test.parameters), test)
        except ForgeError as error:
            message = str(error)
        return TestResult(step.name, test.name, str(test.at()), passed=not message, message=message)

    def _find_failure(self, step: Transform, test: UnitTest) -> str:
        """Return why the test fails, or "" if it passes."""
        engine = self.engine
        inputs = self._write_inputs(step, test)
        result = self._build(step, inputs)
        names = named_columns(test.then, step.name, InferredSchema(result.columns), test.at("then"))
        compared = {name: result.columns[name] for name in names or result.columns}
        expected = rows_sql(engine, test.then, compared, test.at("then"))
        if isinstance(step, PythonStep) and (diff := self._diff_of_second_run(step, inputs, result)):
            return f"{step.location}: The transform is not repeatable. It may depend on the clock or on chance.\n{diff}"
        actual = f"SELECT {idents(compared)} FROM ({engine.scan(result)})"
        if diff := row_diff(fetch_rows(engine, expected), fetch_rows(engine, actual)):
            return diff
        return check_incremental_builds(step, self._context(inputs))

    def _diff_of_second_run(self, step: PythonStep, inputs: States, first: TableState) -> str:
        import time_machine

        with time_machine.travel(now() + _CLOCK_SHIFT):
            second = self._build(step, inputs)
        first_rows, second_rows = (fetch_rows(self.engine, self.engine.scan(state)) for state in (first, second))
        return row_diff(first_rows, second_rows, ("first run", "second run"))

    def _write_inputs(self, step: Transform, test: UnitTest) -> States:
        """Write the test's rows as tables. An input that it does not give is empty."""
        given = {table: _given_rows(test, table) for table in step.inputs}
        schemas = {}
        for table, (rows, location) in given.items():
            known = self.compiled.schemas[table]
            schemas[table] = InferredSchema(given_columns(self.engine, rows, table, known, location), known.complete)
        if isinstance(step, SqlStep) and not step.statement.has_dynamic_pivot:
            # Without any data, a column that the query needs may be neither declared nor given. It is then NULL.
            columns = step.assume_input_columns(self.engine, schemas)
        else:
            columns = {table: dict(schema.columns) for table, schema in schemas.items()}

        states = {}
        for table, (rows, location) in given.items():
            if not columns[table]:
                message, hint = f"The columns of {table} are not known yet.", "Give it a row, or declare them."
                raise ForgeError(message, location, hint, code=ErrorCode.NOT_BUILT, fields={"table": table})
            query = rows_sql(self.engine, rows, columns[table], location)
            states[table] = TableWriter(self.engine, table).rewrite(query, None)
        return states

    def _build(self, step: Transform, inputs: States) -> TableState:
        with self.engine.scratch():
            return step.stage_locally(self._context(inputs)).tables[step.name]

    def _context(self, inputs: States) -> BuildContext:
        guard = partial(forbid_side_effects, self.compiled.folder)
        return BuildContext(self.engine, self.store, inputs, guard=guard, always_incremental=True)


def _given_rows(test: UnitTest, table: str) -> tuple[Rows, Location]:
    written = find_name(table, test.given)
    if written is None:
        return (), test.at("given")
    return test.given[written], test.at("given", written)
