"""Runs steps and checks on the DuckDB of this process."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from forge_dagster.core.tables import States
from forge_dagster.expectations.base import Expectation
from forge_dagster.pipeline.context import BuildContext, StagedResult
from forge_dagster.pipeline.step import Step
from forge_dagster.sql.engine import Engine
from forge_dagster.store.records import CheckResult

T = TypeVar("T")


class LocalExecutor:
    """The default executor, and the base of the others.

    Wherever the work runs, `engine.staged_paths` must afterwards list the files that it wrote.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def run(self, function: Callable[[Engine], T]) -> T:
        """Call a function with an engine. It may be sent to another process, so it must hold no connection."""
        with self.engine.scratch():
            return function(self.engine)

    def stage(self, step: Step, context: BuildContext) -> StagedResult:
        with self.engine.scratch():
            return step.stage_locally(context)

    def precheck(self, table: str, expectations: Sequence[Expectation], states: States) -> list[CheckResult]:
        """Return the results of those expectations that many tasks can show to pass faster than one task could."""
        return []
