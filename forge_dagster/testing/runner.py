"""Runs unit tests."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from forge_dagster.compiler.plan import Plan
from forge_dagster.engine.session import Engine
from forge_dagster.engine.writer import Writer
from forge_dagster.errors import ForgeError
from forge_dagster.quoting import idents
from forge_dagster.specs.dataset import UnitTest
from forge_dagster.steps.base import Transform
from forge_dagster.steps.python import PythonStep
from forge_dagster.steps.sql import SqlStep
from forge_dagster.steps.work import Work
from forge_dagster.store.records import now
from forge_dagster.store.store import Store
from forge_dagster.tables import Shape, TableState, find_name
from forge_dagster.testing.compare import Row, row_diff
from forge_dagster.testing.guard import guarded
from forge_dagster.testing.replay import replay
from forge_dagster.testing.rows import as_query, given_columns, named_columns

#: Another year, month, weekday, hour and minute.
_LATER = timedelta(days=403, hours=7, minutes=13)


@dataclass(frozen=True)
class TestResult:
    """`message` says why it failed."""

    __test__ = False

    dataset: str
    name: str
    place: str
    passed: bool
    message: str


@dataclass(frozen=True)
class TestReport:
    """`untested` names the transforms without a test."""

    __test__ = False

    tests: tuple[TestResult, ...]
    untested: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return all(test.passed for test in self.tests)


def run_tests(plan: Plan, names: Collection[str]) -> TestReport:
    with open_bench(plan) as bench:
        results = tuple(bench.run(step, test) for step, test in unit_tests(plan) if step.name in names)
    transforms = (step for step in plan.steps.values() if isinstance(step, Transform) and step.name in names)
    return TestReport(results, tuple(step.name for step in transforms if not step.spec.tests))


def unit_tests(plan: Plan) -> list[tuple[Transform, UnitTest]]:
    return [(step, test) for step in plan.steps.values() if isinstance(step, Transform) for test in step.spec.tests]


@contextmanager
def open_bench(plan: Plan) -> Iterator["Bench"]:
    with TemporaryDirectory(prefix="forge-test-") as folder:
        store = Store(Path(folder))
        with Engine(store.warehouse, plan.engine_options) as engine:
            yield Bench(plan, engine, store)


@dataclass(frozen=True)
class Bench:
    plan: Plan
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
        names = named_columns(test.then, step.name, Shape(result.columns), test.at("then")) or list(result.columns)
        expected = as_query(self.engine, test.then, {name: result.columns[name] for name in names}, test.at("then"))
        if isinstance(step, PythonStep) and (diff := self._unrepeatable(step, inputs, result)):
            return f"{step.place}: The transform is not repeatable. It may depend on the clock or on chance.\n{diff}"
        if diff := row_diff(
            self._rows(expected), self._rows(f"SELECT {idents(names)} FROM ({self.engine.scan(result)})")
        ):
            return diff
        work = Work(self.engine, self.store, inputs, guard=partial(guarded, self.plan.folder), economical=False)
        return replay(step, work)

    def _unrepeatable(self, step: PythonStep, inputs: Mapping[str, TableState], result: TableState) -> str:
        import time_machine

        with time_machine.travel(now() + _LATER):
            again = self._stage(step, inputs)
        first, second = (self._rows(self.engine.scan(state)) for state in (result, again))
        return row_diff(first, second, ("first run", "second run"))

    def _given(self, step: Transform, test: UnitTest) -> dict[str, TableState]:
        given, shapes = {}, {}
        for table in step.inputs:
            written = find_name(table, test.given)
            rows, place = test.given[written] if written else (), test.at("given", written or "")
            given[table], known = (rows, place), self.plan.shapes[table]
            shapes[table] = Shape(given_columns(self.engine, rows, table, known, place), known.complete)
        columns = {table: dict(shape.columns) for table, shape in shapes.items()}
        if isinstance(step, SqlStep) and not step.statement.pivots:
            columns = step.assume_columns(self.engine, shapes)
        states = {}
        for table, (rows, place) in given.items():
            if not columns[table]:
                raise ForgeError(f"The columns of {table} are not known yet.", place, "Give it a row, or declare them.")
            states[table] = Writer(self.engine, table).rewrite(as_query(self.engine, rows, columns[table], place), None)
        return states

    def _stage(self, step: Transform, states: Mapping[str, TableState]) -> TableState:
        with self.engine.scratch():
            work = Work(self.engine, self.store, states, guard=partial(guarded, self.plan.folder))
            return step.stage(work).tables[step.name]

    def _rows(self, query: str) -> list[Row]:
        rows: list[Row] = self.engine.arrow(query).to_pylist()
        return rows
