"""A transform that is a Python function."""

import copy
import inspect
import re
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from forge_dagster import datatypes
from forge_dagster.engine import changes
from forge_dagster.engine.session import Engine, empty
from forge_dagster.engine.writer import Writer, stored_columns
from forge_dagster.errors import DiscreetError, ForgeError, suggest
from forge_dagster.incremental.dealing import hashable
from forge_dagster.incremental.relation import Keys, NotIncrementalError
from forge_dagster.lineage.recipes import PythonRecipe
from forge_dagster.loader.python import PythonTransform
from forge_dagster.quoting import ident, idents
from forge_dagster.readers.values import strict_cast
from forge_dagster.steps.base import Look, Transform
from forge_dagster.steps.division import Cut, States
from forge_dagster.steps.frames import CHOICES, Frame, as_arrow, as_frame, wanted_frame
from forge_dagster.steps.work import Staged, Work, as_settled
from forge_dagster.tables import WEIGHT, Shape, TableState, find_name

PARAMETERS, PREVIOUS, CHANGE = "parameters", "previous", "_change"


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
    def recipe(self) -> PythonRecipe:
        declaration = self.source.declaration
        split = {name: [origin.rpartition(".") for origin in origins] for name, origins in declaration.lineage.items()}
        lineage = {
            name: tuple((find_name(table, self.inputs) or table, column) for table, _, column in origins)
            for name, origins in split.items()
        }
        return PythonRecipe(kind="python", inputs=self.inputs, lineage=lineage, per=declaration.per, **self.marks)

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
        if self.source.declaration.stateful:
            if PREVIOUS not in self._signature:
                raise ForgeError(
                    f"{self.name} is stateful, but has no argument for its last result.",
                    self.place,
                    f'Add "{PREVIOUS}".',
                )
            tables[PREVIOUS] = self.name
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
        per = self.source.declaration.per
        for column in per if isinstance(per, tuple) else ():
            look.shapes[self.inputs[0]].require(column, self.inputs[0], self.place)
        if not look.same_code:
            return {self.name: Shape(self.spec.columns, complete=False)}
        # New rows may bring new columns, so the published ones are only certain while the dataset is current.
        return {self.name: Shape(look.head.states[self.name].columns, complete=look.current)}

    def foresee(self, work: Work) -> None:
        declaration = self.source.declaration
        if not declaration.stateful and not declaration.per:
            raise NotIncrementalError("a Python function without per or stateful")
        for table in filter(work.has_moved, self.inputs if declaration.per else ()):
            if table not in self._split(work):
                raise NotIncrementalError(f"a change in {table}, which the function reads whole")

    def stage(self, work: Work) -> Staged:
        writer, previous = Writer(work.engine, self.name), work.states.get(self.name)
        stateful = self.source.declaration.stateful

        def update(previous: TableState) -> TableState:
            self.foresee(work)
            return self._carried_on(work, writer, previous) if stateful else self._patched(work, writer, previous)

        def rebuild() -> TableState:
            work.divide(self._cuts(work), self._part, as_settled)
            rows = {
                t: f"SELECT *, 1 AS {CHANGE} FROM ({work.rows(t)})" if stateful else work.rows(t) for t in self.inputs
            }
            return writer.rewrite(self.call(work, rows), previous)

        return work.update_or_rebuild(self.name, self.inputs, update, rebuild)

    def vet_for_spark(self, look: Look) -> None:
        if self.inputs and not self.source.declaration.per:
            hint = f"Give it per, or set engine: duckdb in {self.name}.yaml to build it on the driver."
            look.findings.warn(f"Spark builds {self.name} in one task, which holds its whole inputs.", self.place, hint)

    def _cuts(self, work: Work) -> dict[str, Cut]:
        """None where a group's columns differ in type between inputs, since their hashes then do."""
        per = self.source.declaration.per
        states = {table: work.states[table] for table in self._split(work)} if per else {}
        if not isinstance(per, tuple):
            return {table: Cut(state) for table, state in states.items()}
        keys = {
            table: [hashable(ident(name), state.columns[find_name(name, state.columns) or name]) for name in per]
            for table, state in states.items()
        }
        if len({tuple(type_ for _, type_ in key) for key in keys.values()}) > 1:
            return {}
        return {table: Cut(states[table], ", ".join(sql for sql, _ in key)) for table, key in keys.items()}

    def _part(self, work: Work) -> States:
        if not any(map(work.engine.exists, work.shares.values())):
            return {}
        result = self.call(work, {table: work.rows(table) for table in self.inputs})
        state = Writer(work.engine, self.name).rewrite(result, work.states.get(self.name))
        # Without rows, Python has nothing to infer types from.
        return {self.name: state} if state.rows else {}

    def _split(self, work: Work) -> list[str]:
        """The inputs that the function may receive in part: the first, or each that has the columns of a group."""
        per = self.source.declaration.per
        if not isinstance(per, tuple):
            return list(self.inputs[:1])
        return [table for table in self.inputs if all(find_name(column, work.states[table].columns) for column in per)]

    def _patched(self, work: Work, writer: Writer, previous: TableState) -> TableState:
        """The result for the changed rows or groups as they were goes, and that for them as they are comes."""
        engine, per, split = work.engine, self.source.declaration.per, self._split(work)
        work.require_small_changes(split)
        if isinstance(per, tuple):
            keys = Keys.of(
                engine, per, [f"SELECT {idents(per)} FROM ({work.change(t)})" for t in split if work.has_moved(t)]
            )
            sides = [
                {table: f"FROM {engine.table(keys.select(rows(table)))}" for table in split}
                for rows in (work.old_rows, work.rows)
            ]
        else:
            sides = [{split[0]: part(work.change(split[0]))} for part in (changes.removed, changes.added)]
        whole = {table: work.rows(table) for table in self.inputs}
        old, new = (
            self._like(work, previous, self.call(work, whole | side))
            if any(map(engine.exists, side.values()))
            else empty(previous.columns)
            for side in sides
        )
        return writer.patch(previous, changes.difference(old, new, previous.columns))

    def _carried_on(self, work: Work, writer: Writer, previous: TableState) -> TableState:
        rows = {self.name: work.rows(self.name)}
        for table in self.inputs:
            change = (
                work.change(table) if work.has_moved(table) else empty({**work.states[table].columns, WEIGHT: "BIGINT"})
            )
            parts = (
                f"SELECT *, {sign} AS {CHANGE} FROM ({part(change)})"
                for sign, part in ((-1, changes.removed), (1, changes.added))
            )
            rows[table] = " UNION ALL ".join(parts)
        result = self._like(work, previous, self.call(work, rows))
        return writer.patch(previous, changes.difference(work.rows(self.name), result, previous.columns))

    @staticmethod
    def _like(work: Work, previous: TableState, result: str) -> str:
        """A few rows may have narrower types than all. A value that does not fit the stored type is an error."""
        held = work.engine.columns(result)
        kinds = [(type_ == datatypes.TEXT, name) for name, type_ in stored_columns(list(held.items())).items()]
        if kinds != [(type_ == datatypes.TEXT, name) for name, type_ in previous.columns.items()]:
            raise NotIncrementalError("a change of its columns")
        picks = (
            f"{strict_cast(ident(name), held[name], type_, name)} AS {ident(name)}"
            for name, type_ in previous.columns.items()
        )
        return f"SELECT {', '.join(picks)} FROM ({result})"

    def call(self, work: Work, rows: Mapping[str, str]) -> str:
        """Run the function on these queries' rows, by table, and return the query for its result."""
        engine = work.engine
        with ExitStack() as stack:
            confined = cache(
                lambda: stack.enter_context(Engine(engine.warehouse, engine.options, spill=engine.folder, reach=()))
            )
            given: dict[str, Any] = {
                name: as_frame(engine.arrow(rows[table]), frame, confined) if table in rows else None
                for name, (table, frame) in self.arguments().items()
            }
            if PARAMETERS in self._signature:
                given[PARAMETERS] = _Parameters(copy.deepcopy(dict(self.parameters)), self.source.parameters or ())
            with self.source.code.running(self.place.file), work.guard():
                table = as_arrow(self.source.function(**given))
        try:
            stored_columns([(name, datatypes.TEXT) for name in table.column_names])
            if not table.column_names:
                raise ForgeError("The function returned no columns.", hint="Return the columns even without rows.")
            for column in table.schema:
                if getattr(column.type, "extension_name", "").startswith("pandas."):
                    what = f'Column "{column.name}" is a {column.type.extension_name}, which Iceberg cannot store.'
                    raise ForgeError(what, hint="Convert it to a date, a number or text.")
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
    """`written` holds the names that stand in the function's code. Any other may be a value from the data."""

    def __init__(self, values: Mapping[str, Any], written: Collection[str]) -> None:
        super().__init__(values)
        self._written = written

    def __missing__(self, name: str) -> Any:
        failure = DiscreetError if name in self._written else ForgeError
        raise failure(f'transforms/parameters.yaml has no parameter "{name}".', hint=suggest(name, self))
