"""Runs unit tests."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

from forge_dagster.core.errors import ForgeError
from forge_dagster.core.quoting import idents
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import InferredSchema, TableState
from forge_dagster.pipeline.context import BuildContext
from forge_dagster.pipeline.dataset_spec import UnitTest
from forge_dagster.pipeline.step import Step, Transform
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.writer import TableWriter
from forge_dagster.store.records import now
from forge_dagster.store.store import Store
from forge_dagster.transforms.python_step import PythonStep
from forge_dagster.transforms.sql_step import SqlStep
from forge_dagster.transforms.unit_tests.compare import Row, row_diff
from forge_dagster.transforms.unit_tests.guard import forbid_side_effects
from forge_dagster.transforms.unit_tests.replay import check_incremental_builds
from forge_dagster.transforms.unit_tests.results import TestReport, TestResult
from forge_dagster.transforms.unit_tests.rows import given_columns, named_columns, rows_sql

#: Another year, month, weekday, hour and minute.
_LATER = timedelta(days=403, hours=7, minutes=13)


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
    with open_test_runner(compiled) as bench:
        results = tuple(bench.run(step, test) for step, test in unit_tests(compiled) if step.name in names)
    transforms = (step for step in compiled.steps.values() if isinstance(step, Transform) and step.name in names)
    return TestReport(results, tuple(step.name for step in transforms if not step.spec.tests))


def unit_tests(compiled: CompiledProject) -> list[tuple[Transform, UnitTest]]:
    return [(step, test) for step in compiled.steps.values() if isinstance(step, Transform) for test in step.spec.tests]


@contextmanager
def open_test_runner(compiled: CompiledProject) -> Iterator["UnitTestRunner"]:
    with TemporaryDirectory(prefix="forge-test-") as folder:
        store = Store(Path(folder))
        with Engine(store.warehouse, compiled.engine_options) as engine:
            yield UnitTestRunner(compiled, engine, store)


@dataclass(frozen=True)
class UnitTestRunner:
    compiled: CompiledProject
    engine: Engine
    store: Store

    def run(self, step: Transform, test: UnitTest) -> TestResult:
        try:
            with self.engine.scratch():
                message = self._failure(step.with_parameters(test.parameters), test)
        except ForgeError as error:
            message = str(error)
        return TestResult(step.name, test.name, str(test.at()), not message, message)

    def _failure(self, step: Transform, test: UnitTest) -> str:
        inputs = self._given(step, test)
        result = self._stage(step, inputs)
        names = named_columns(test.then, step.name, InferredSchema(result.columns), test.at("then")) or list(
            result.columns
        )
        expected = rows_sql(self.engine, test.then, {name: result.columns[name] for name in names}, test.at("then"))
        if isinstance(step, PythonStep) and (diff := self._unrepeatable(step, inputs, result)):
            return f"{step.location}: The transform is not repeatable. It may depend on the clock or on chance.\n{diff}"
        if diff := row_diff(
            self._rows(expected), self._rows(f"SELECT {idents(names)} FROM ({self.engine.scan(result)})")
        ):
            return diff
        context = BuildContext(
            self.engine,
            self.store,
            inputs,
            guard=partial(forbid_side_effects, self.compiled.folder),
            skips_large_changes=False,
        )
        return check_incremental_builds(step, context)

    def _unrepeatable(self, step: PythonStep, inputs: Mapping[str, TableState], result: TableState) -> str:
        import time_machine

        with time_machine.travel(now() + _LATER):
            again = self._stage(step, inputs)
        first, second = (self._rows(self.engine.scan(state)) for state in (result, again))
        return row_diff(first, second, ("first run", "second run"))

    def _given(self, step: Transform, test: UnitTest) -> dict[str, TableState]:
        given, schemas = {}, {}
        for table in step.inputs:
            written = find_name(table, test.given)
            rows, location = test.given[written] if written else (), test.at("given", written or "")
            given[table], known = (rows, location), self.compiled.schemas[table]
            schemas[table] = InferredSchema(given_columns(self.engine, rows, table, known, location), known.complete)
        columns = {table: dict(schema.columns) for table, schema in schemas.items()}
        if isinstance(step, SqlStep) and not step.statement.has_dynamic_pivot:
            columns = step.assume_input_columns(self.engine, schemas)
        states = {}
        for table, (rows, location) in given.items():
            if not columns[table]:
                raise ForgeError(
                    f"The columns of {table} are not known yet.", location, "Give it a row, or declare them."
                )
            states[table] = TableWriter(self.engine, table).rewrite(
                rows_sql(self.engine, rows, columns[table], location), None
            )
        return states

    def _stage(self, step: Transform, states: Mapping[str, TableState]) -> TableState:
        with self.engine.scratch():
            context = BuildContext(
                self.engine, self.store, states, guard=partial(forbid_side_effects, self.compiled.folder)
            )
            return step.stage_locally(context).tables[step.name]

    def _rows(self, query: str) -> list[Row]:
        rows: list[Row] = self.engine.arrow(query).to_pylist()
        return rows
