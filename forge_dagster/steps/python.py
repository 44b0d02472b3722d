"""A transform that is a Python function."""

import copy
import inspect
import re
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from forge_dagster import datatypes
from forge_dagster.engine.session import Engine
from forge_dagster.engine.writer import Writer, stored_columns
from forge_dagster.errors import ForgeError, suggest
from forge_dagster.loader.python import PythonTransform
from forge_dagster.quoting import ident
from forge_dagster.readers.values import strict_cast
from forge_dagster.steps.base import Look, Staged, Transform, Work
from forge_dagster.steps.frames import CHOICES, Frame, as_arrow, as_frame, wanted_frame
from forge_dagster.tables import Shape, find_name

PARAMETERS = "parameters"


def argument_name(table: str) -> str:
    return re.sub(r"\W", "_", table).lower()


@dataclass(frozen=True, kw_only=True)
class PythonStep(Transform):
    kind = "python"

    source: PythonTransform

    @property
    def description(self) -> str:
        return self.spec.description or inspect.getdoc(self.source.function) or ""

    @property
    def code(self) -> dict[str, str]:
        modules = {"code" if file == self.place.file else file: code for file, code in self.source.modules.items()}
        return modules | self.parameter_code(self._parameters_used) | self.contract_code

    @cached_property
    def _signature(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.source.function).parameters

    @property
    def _parameters_used(self) -> list[str]:
        if PARAMETERS not in self._signature:
            return []
        return list(self.parameters if self.source.parameters is None else self.source.parameters)

    def arguments(self) -> dict[str, tuple[str, Frame]]:
        """The table and the type of each argument that is an input. Raises unless they match `reads`."""
        tables = {argument_name(table): table for table in self.inputs}
        found = {}
        for name, argument in self._signature.items():
            if name.lower() in tables:
                if (frame := wanted_frame(self.source.function, argument)) is None:
                    what = f'FORGE cannot provide "{name}" as {argument.annotation}.'
                    raise ForgeError(what, self.place, f"Annotate it as {CHOICES}.")
                found[name] = tables.pop(name.lower()), frame
            elif name != PARAMETERS and argument.default is argument.empty:
                hint = suggest(name, [*tables, PARAMETERS]) if tables else "Add its dataset to reads."
                raise ForgeError(f'The argument "{name}" is not a declared input.', self.place, hint)
        for name, table in tables.items():
            raise ForgeError(f"{self.name} reads {table}, but has no argument for it.", self.place, f'Add "{name}".')
        return found

    def shapes(self, look: Look) -> dict[str, Shape]:
        self.arguments()
        for origins in self.source.declaration.lineage.values():
            for origin in origins:
                table, _, column = origin.rpartition(".")
                if (known := find_name(table, self.inputs)) is None:
                    what = f'The lineage names "{origin}", which is not a column of an input.'
                    raise ForgeError(what, self.place, "Write it as dataset.column, of a dataset in reads.")
                look.shapes[known].require(column, known, self.place)
        if not look.same_code:
            return {self.name: Shape(self.spec.columns, complete=False)}
        # What a function returned once is what it returns, unless its inputs have gained columns since.
        states = look.head.states
        alike = all(table in states and states[table].has_columns(look.shapes[table].columns) for table in self.inputs)
        return {self.name: Shape(states[self.name].columns, complete=alike)}

    def stage(self, work: Work) -> Staged:
        result = self.call(work, {table: work.rows(table) for table in self.inputs})
        return Staged({self.name: Writer(work.engine, self.name).rewrite(result, work.states.get(self.name))})

    def call(self, work: Work, rows: Mapping[str, str]) -> str:
        """Run the function on these queries' rows, and return the query for its result."""
        engine = work.engine
        with ExitStack() as stack:
            confined = cache(
                lambda: stack.enter_context(Engine(engine.warehouse, engine.options, spill=engine.folder, reach=()))
            )
            given: dict[str, Any] = {
                name: as_frame(engine.arrow(rows[table]), frame, confined)
                for name, (table, frame) in self.arguments().items()
            }
            if PARAMETERS in self._signature:
                given[PARAMETERS] = _Parameters(copy.deepcopy(dict(self.parameters)))
            with self.source.code.running(self.place.file), work.guard():
                table = as_arrow(self.source.function(**given))
        try:
            stored_columns([(name, datatypes.TEXT) for name in table.column_names])
            if not table.column_names:
                raise ForgeError("The function returned no columns.", hint="Return the columns even without rows.")
            untyped = [name for name in table.column_names if table[name].null_count == len(table)]
            query = self._conformed(work, engine.load(table), untyped)
            columns = stored_columns(engine.describe(query))
        except ForgeError as error:
            raise error.at(self.place) from None
        self.honour_contract(columns)
        return query

    def _conformed(self, work: Work, result: str, valueless: list[str]) -> str:
        """Python infers types from values. So cast to the contract, and keep the type of a column without values."""
        earlier = work.states[self.name].columns if work.since is not None else {}
        picks = []
        for name, held in work.engine.describe(f"FROM {result}"):
            promised = self.spec.columns.get(find_name(name, self.spec.columns) or "")
            if name in valueless and (promised or name in earlier):
                value = f"CAST(NULL AS {promised or earlier[name]})"
            elif promised and (datatypes.TEXT in (held, promised)) == (held == promised):
                value = strict_cast(ident(name), held, promised, name)
            else:
                value = ident(name)
            picks.append(f"{value} AS {ident(name)}")
        return f"SELECT {', '.join(picks)} FROM {result}"


class _Parameters(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise ForgeError(f'transforms/parameters.yaml has no parameter "{name}".', hint=suggest(name, self))
