"""Runs a build's work on the engine of this process."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from forge_dagster.engine.session import Engine
from forge_dagster.expectations.kinds import Expectation
from forge_dagster.steps.base import Step
from forge_dagster.steps.work import Staged, Work
from forge_dagster.store.records import CheckResult
from forge_dagster.tables import TableState

T = TypeVar("T")


class Local:
    """Wherever the work runs, this engine's `written` lists the files that it staged."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def run(self, job: Callable[[Engine], T]) -> T:
        """A job may run in another process, so it holds nothing of this one, such as an engine or a whole plan."""
        with self.engine.scratch():
            return job(self.engine)

    def stage(self, step: Step, work: Work) -> Staged:
        with self.engine.scratch():
            return step.stage(work)

    def screen(
        self, table: str, expectations: Sequence[Expectation], states: Mapping[str, TableState]
    ) -> list[CheckResult]:
        """The verdicts on those that hold, as far as many tasks can tell that sooner than one."""
        return []
