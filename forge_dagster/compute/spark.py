"""Runs a build's work in Spark's tasks, each with a DuckDB of its own. The driver handles names of files, no rows."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from functools import cached_property, partial
from math import ceil
from typing import Any

from forge_dagster.compute.context import context_for, pyspark, spark_errors
from forge_dagster.compute.local import Local, T
from forge_dagster.compute.shares import Stretch, joined, parcels, shares, stretches
from forge_dagster.compute.task import Failure, Job, Outcome, perform, versions
from forge_dagster.engine.session import Engine
from forge_dagster.errors import counted
from forge_dagster.expectations.evaluate import holds_among, passed
from forge_dagster.expectations.kinds import Expectation
from forge_dagster.quoting import idents
from forge_dagster.specs.config import SparkSettings
from forge_dagster.steps.base import Step
from forge_dagster.steps.division import Cut, DividedError, Division, States
from forge_dagster.steps.work import Staged, Work
from forge_dagster.store.records import CheckResult
from forge_dagster.store.store import Store
from forge_dagster.tables import TableState

#: A step's work, once it is given the engine of a task.
Portable = Callable[[Engine], Work]
_UNALIKE = "Its tasks returned other columns or types, so one task built it again. Declare them under columns."


class Spark(Local):
    def __init__(self, engine: Engine, store: Store, settings: SparkSettings) -> None:
        super().__init__(engine)
        self._store, self._settings = store, settings

    @cached_property
    def _context(self) -> Any:
        return context_for(self._settings)

    def run(self, job: Callable[[Engine], T]) -> T:
        call = self._packed(job)
        value: T = self._collected(self._context.parallelize([0], 1).map(lambda _: call()))[0]
        return value

    def stage(self, step: Step, work: Work) -> Staged:
        """One task begins. If it finds a full build that is too large, it returns how to divide that."""
        if step.kind == "raw" and not self._settings.is_local and not all(file.remote for file in work.pending):
            return super().stage(step, work)
        whole = self._portable(work, step)
        portable = partial(whole, rows_per_task=self._settings.rows_per_task)
        outcome, cause = self.run(partial(_begun, step.stage, portable)), ""
        while isinstance(outcome, DividedError):
            division, cause = outcome.division, cause or outcome.cause
            work.progress(f"dividing {step.serves or step.name} among {counted(division.tasks, 'task')}")
            emptied = {name: work.states[name].emptied() for name in step.tables if name in work.states}
            parts = self._each(
                partial(whole, states={**work.states, **emptied}), division.cuts, division.tasks, division.part
            )
            if (tables := joined(parts)) is None:
                staged = self.run(lambda engine: step.stage(whole(engine)))
                return replace(staged, warnings=[*staged.warnings, *([_UNALIKE] if any(parts) else [])])
            outcome = self.run(partial(_begun, partial(_finished, division, tables), portable))
        return replace(outcome, cause=cause or outcome.cause)

    def screen(
        self, table: str, expectations: Sequence[Expectation], states: Mapping[str, TableState]
    ) -> list[CheckResult]:
        work = Work(self.engine, self._store, states, rows_per_task=self._settings.rows_per_task)
        tasks, holding = work.tasks_for(states[table]), []
        for together in dict.fromkeys(each.together for each in expectations) if tasks > 1 else ():
            alike = [each for each in expectations if each.together == together and together is not None]
            if alike:
                cut = Cut(states[table], idents(together), partial(_only, together)) if together else Cut(states[table])
                verdicts = self._each(self._portable(work), {table: cut}, tasks, partial(_holding, table, alike))
                holding += [each for each, *holds in zip(alike, *verdicts, strict=True) if all(holds)]
        return [passed(each, states) for each in holding]

    def _portable(self, work: Work, step: Step | None = None) -> "partial[Work]":
        given = {each.name: getattr(work, each.name) for each in fields(work) if each.init}
        left_out = ("engine", "progress", "reach", *(() if step and step.kind == "raw" else ("landing",)))
        portable = partial(Work, **{name: value for name, value in given.items() if name not in left_out})
        # It holds all of the project's code, which a task loads only if it has to explain a missing column.
        return (
            partial(portable, reach=partial(_unpacked, _dumps(work.reach)))
            if "landing" in portable.keywords
            else portable
        )

    def _each(self, portable: Portable, cuts: Mapping[str, Cut], tasks: int, part: Callable[[Work], T]) -> list[T]:
        """Run a part in each task, once the rows that go by their hash have been sent there."""
        most = self._settings.rows_per_task
        sources = [
            (name, stretch)
            for name, cut in cuts.items()
            if cut.by and cut.state.rows
            for stretch in stretches(cut.state, min(tasks, ceil(cut.state.rows / most)))
        ]
        send = self._packed(lambda engine, name, stretch: parcels(portable(engine), cuts[name], stretch, tasks))
        call = self._packed(lambda engine, task, got: part(shares(portable(engine), cuts, task, tasks, got)))
        if sources:
            sent = self._context.parallelize(sources, len(sources)).flatMap(partial(_sent, send))
            received = sent.partitionBy(tasks, int).values()
        else:
            received = self._context.parallelize([], tasks)
        return self._collected(received.mapPartitionsWithIndex(partial(_received, call)))

    def _packed(self, function: Callable[..., Any]) -> Callable[..., Outcome]:
        return partial(perform, _dumps(Job(self._store, self.engine.options, function)), versions())

    def _collected(self, outcomes: Any) -> list[Any]:
        with spark_errors(self._settings):
            collected: list[Outcome] = outcomes.collect()
        for outcome in collected:
            self.engine.written += outcome.stamps
            self._store.warehouse.stamps.update(outcome.stamps)
        for failure in filter(None, (outcome.failure for outcome in collected)):
            raise failure.error
        return [outcome.value for outcome in collected]


def _dumps(value: object) -> bytes:
    return bytes(pyspark().cloudpickle.dumps(value))


def _unpacked(function: bytes, *given: Any) -> Any:
    return pickle.loads(function)(*given)


def _begun(stage: Callable[[Work], Staged], portable: Portable, engine: Engine) -> Staged | DividedError:
    try:
        return stage(portable(engine))
    except DividedError as divided:
        return divided


def _finished(division: Division, tables: States, work: Work) -> Staged:
    return division.finish(work, tables)


def _only(columns: Sequence[str], _: Work, rows: str) -> str:
    return f"SELECT {idents(columns)} FROM ({rows})"


def _holding(table: str, expectations: Sequence[Expectation], work: Work) -> list[bool]:
    return holds_among(work.engine, work.rows(table), expectations, work.states)


def _sent(send: Callable[..., Outcome], source: tuple[str, Stretch]) -> list[tuple[int, tuple[str, Any]]]:
    """A failure goes to the first task in place of rows, which then reports it."""
    outcome = send(*source)
    return [(task, (source[0], content)) for task, content in outcome.value or [(0, outcome.failure)] if content]


def _received(call: Callable[..., Outcome], task: int, items: Iterable[tuple[str, Any]]) -> Iterator[Outcome]:
    def rows() -> Iterator[tuple[str, bytes]]:
        for name, content in items:
            if isinstance(content, Failure):
                raise content.error
            yield name, content

    yield call(task, rows())
