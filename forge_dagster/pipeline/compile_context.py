"""What each feature is given to turn its declarations into steps.

Compiling has two passes. In the first, every declaration registers its tables and returns a `StepFactory`. In the
second the factories are called, and can resolve the name of any table in the project.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import date
from typing import Any

from forge_dagster.core.errors import Diagnostics, Location
from forge_dagster.pipeline.step import Step
from forge_dagster.pipeline.table_registry import AlreadyReportedError, TableRegistry
from forge_dagster.pipeline.today import TODAY
from forge_dagster.sql.engine import Engine

StepFactory = Callable[[], Step]


@dataclass(frozen=True)
class CompileContext:
    """The state that all declarations of a project share while it is being compiled."""

    engine: Engine
    #: The content of transforms/parameters.yaml.
    parameters: Mapping[str, Any]
    names: TableRegistry
    diagnostics: Diagnostics
    #: Where each step names each of its inputs. It covers invalid steps too, so that their cycles are reported.
    reads: dict[str, dict[str, Location]]
    #: The value of `$today`. None if parameters.yaml has a value of that name.
    run_date: date | None

    @property
    def parameters_with_today(self) -> Mapping[str, Any]:
        return {**self.parameters, TODAY: self.run_date} if self.run_date else self.parameters

    def resolve_inputs(self, step: str, written: Mapping[str, Location]) -> tuple[str, ...]:
        """Return the tables that a step reads, given their names as it writes them. Report each unknown one."""
        inputs = self.reads[step] = {}
        resolved = 0
        for table, location in written.items():
            with self.diagnostics.collect():
                inputs.setdefault(self.names.resolve(table, location), location)
                resolved += 1
        if resolved < len(written):
            raise AlreadyReportedError
        return tuple(inputs)
