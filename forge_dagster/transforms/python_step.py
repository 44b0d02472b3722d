"""A transform that is a Python function."""

import copy
import inspect
import re
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from forge_dagster.core import datatypes
from forge_dagster.core.errors import ForgeError, NotIncrementalError, SafeTextError
from forge_dagster.core.quoting import ident, idents
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import WEIGHT, InferredSchema, States, TableState
from forge_dagster.core.wording import suggest
from forge_dagster.pipeline.context import BuildContext, StagedResult
from forge_dagster.pipeline.distribution import (
    DistributedJob,
    PartitionSpec,
    plan_job,
    stage_partitions,
)
from forge_dagster.pipeline.step import SchemaContext, Transform
from forge_dagster.pipeline.update import update_or_rebuild
from forge_dagster.sql import changes
from forge_dagster.sql.casts.values import strict_cast
from forge_dagster.sql.engine import Engine, empty_table_sql
from forge_dagster.sql.writer import TableWriter, stored_columns
from forge_dagster.transforms.frames import SUPPORTED_FRAMES, FrameType, annotated_frame_type, as_arrow, as_frame
from forge_dagster.transforms.incremental.distribution import hash_key
from forge_dagster.transforms.incremental.relation import KeySet
from forge_dagster.transforms.python_loader import PythonTransform
from forge_dagster.transforms.python_recipe import PythonRecipe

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
        return PythonRecipe(
            kind="python", inputs=self.inputs, lineage=lineage, per=declaration.per, **self.declared_markings
        )

    @property
    def code(self) -> dict[str, str]:
        modules = {"code" if file == self.location.file else file: code for file, code in self.source.modules.items()}
        return modules | self.parameter_code(self._parameters_used) | self.contract_code

    @cached_property
    def _signature(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.source.function).parameters

    @property
    def _parameters_used(self) -> list[str]:
        if PARAMETERS not in self._signature:
            return []
        return list(self.parameters if self.source.parameters is None else self.source.parameters)

    def arguments(self) -> dict[str, tuple[str, FrameType]]:
        """The table and the type of each argument that is an input. Raises unless they match `reads`."""
        tables = {argument_name(table): table for table in self.inputs}
        if self.source.declaration.stateful:
            if PREVIOUS not in self._signature:
                raise ForgeError(
                    f"{self.name} is stateful, but has no argument for its last result.",
                    self.location,
                    f'Add "{PREVIOUS}".',
                )
            tables[PREVIOUS] = self.name
        found = {}
        for name, argument in self._signature.items():
            if name.lower() in tables:
                if (frame := annotated_frame_type(self.source.function, argument)) is None:
                    message = f'FORGE cannot provide "{name}" as {argument.annotation}.'
                    raise ForgeError(message, self.location, f"Annotate it as {SUPPORTED_FRAMES}.")
                found[name] = tables.pop(name.lower()), frame
            elif name != PARAMETERS and argument.default is argument.empty:
                hint = suggest(name, [*tables, PARAMETERS]) if tables else "Add its dataset to reads."
                raise ForgeError(f'The argument "{name}" is not a declared input.', self.location, hint)
        for name, table in tables.items():
            raise ForgeError(f"{self.name} reads {table}, but has no argument for it.", self.location, f'Add "{name}".')
        return found

    def infer_schemas(self, context: SchemaContext) -> dict[str, InferredSchema]:
        self.arguments()
        for origins in self.source.declaration.lineage.values():
            for origin in origins:
                table, _, column = origin.rpartition(".")
                if (known := find_name(table, self.inputs)) is None:
                    message = f'The lineage names "{origin}", which is not a column of an input.'
                    raise ForgeError(message, self.location, "Write it as dataset.column, of a dataset in reads.")
                context.schemas[known].require_column(column, known, self.location)
        per = self.source.declaration.per
        for column in per if isinstance(per, tuple) else ():
            context.schemas[self.inputs[0]].require_column(column, self.inputs[0], self.location)
        if not context.has_same_code:
            return {self.name: InferredSchema(self.spec.columns, complete=False)}
        # New rows may bring new columns, so the published ones are only certain while the dataset is current.
        return {self.name: InferredSchema(context.head.states[self.name].columns, complete=context.is_current)}

    def require_incremental(self, context: BuildContext) -> None:
        declaration = self.source.declaration
        if not declaration.stateful and not declaration.per:
            raise NotIncrementalError("a Python function without per or stateful")
        for table in filter(context.has_changed, self.inputs if declaration.per else ()):
            if table not in self._split(context):
                raise NotIncrementalError(f"a change in {table}, which the function reads whole")

    def stage(self, context: BuildContext) -> StagedResult | DistributedJob:
        writer, previous = TableWriter(context.engine, self.name), context.states.get(self.name)
        stateful = self.source.declaration.stateful

        def update(previous: TableState) -> TableState:
            self.require_incremental(context)
            return self._carried_on(context, writer, previous) if stateful else self._patched(context, writer, previous)

        def rebuild() -> TableState | DistributedJob:
            if job := plan_job(context, self._partition_specs(context), self._part, stage_partitions):
                return job
            rows = {
                t: f"SELECT *, 1 AS {CHANGE} FROM ({context.rows_sql(t)})" if stateful else context.rows_sql(t)
                for t in self.inputs
            }
            return writer.rewrite(self.call(context, rows), previous)

        return update_or_rebuild(context, self.name, self.inputs, update, rebuild)

    def validate_for_spark(self, context: SchemaContext) -> None:
        if self.inputs and not self.source.declaration.per:
            hint = f"Give it per, or set engine: duckdb in {self.name}.yaml to build it on the driver."
            context.diagnostics.warn(
                f"Spark builds {self.name} in one task, which holds its whole inputs.", self.location, hint
            )

    def _partition_specs(self, context: BuildContext) -> dict[str, PartitionSpec]:
        """None where a group's columns differ in type between inputs, since their hashes then do."""
        per = self.source.declaration.per
        states = {table: context.states[table] for table in self._split(context)} if per else {}
        if not isinstance(per, tuple):
            return {table: PartitionSpec(state) for table, state in states.items()}
        keys = {
            table: [hash_key(ident(name), state.columns[find_name(name, state.columns) or name]) for name in per]
            for table, state in states.items()
        }
        if len({tuple(type_ for _, type_ in key) for key in keys.values()}) > 1:
            return {}
        return {table: PartitionSpec(states[table], ", ".join(sql for sql, _ in key)) for table, key in keys.items()}

    def _part(self, context: BuildContext) -> States:
        if not any(map(context.engine.exists, context.partitions.values())):
            return {}
        result = self.call(context, {table: context.rows_sql(table) for table in self.inputs})
        state = TableWriter(context.engine, self.name).rewrite(result, context.states.get(self.name))
        # Without rows, Python has nothing to infer types from.
        return {self.name: state} if state.rows else {}

    def _split(self, context: BuildContext) -> list[str]:
        """The inputs that the function may receive in part: the first, or each that has the columns of a group."""
        per = self.source.declaration.per
        if not isinstance(per, tuple):
            return list(self.inputs[:1])
        return [
            table for table in self.inputs if all(find_name(column, context.states[table].columns) for column in per)
        ]

    def _patched(self, context: BuildContext, writer: TableWriter, previous: TableState) -> TableState:
        """The result for the changed rows or groups as they were goes, and that for them as they are comes."""
        engine, per, split = context.engine, self.source.declaration.per, self._split(context)
        context.require_small_changes(split)
        if isinstance(per, tuple):
            keys = KeySet.from_queries(
                engine,
                per,
                [f"SELECT {idents(per)} FROM ({context.change_sql(t)})" for t in split if context.has_changed(t)],
            )
            sides = [
                {table: f"FROM {engine.materialize(keys.filter(rows(table)))}" for table in split}
                for rows in (context.previous_rows_sql, context.rows_sql)
            ]
        else:
            sides = [
                {split[0]: part(context.change_sql(split[0]))}
                for part in (changes.removed_rows_sql, changes.added_rows_sql)
            ]
        whole = {table: context.rows_sql(table) for table in self.inputs}
        old, new = (
            self._like(context, previous, self.call(context, whole | side))
            if any(map(engine.exists, side.values()))
            else empty_table_sql(previous.columns)
            for side in sides
        )
        return writer.apply_change(previous, changes.difference_sql(old, new, previous.columns))

    def _carried_on(self, context: BuildContext, writer: TableWriter, previous: TableState) -> TableState:
        rows = {self.name: context.rows_sql(self.name)}
        for table in self.inputs:
            change = (
                context.change_sql(table)
                if context.has_changed(table)
                else empty_table_sql({**context.states[table].columns, WEIGHT: "BIGINT"})
            )
            parts = (
                f"SELECT *, {sign} AS {CHANGE} FROM ({part(change)})"
                for sign, part in ((-1, changes.removed_rows_sql), (1, changes.added_rows_sql))
            )
            rows[table] = " UNION ALL ".join(parts)
        result = self._like(context, previous, self.call(context, rows))
        return writer.apply_change(
            previous, changes.difference_sql(context.rows_sql(self.name), result, previous.columns)
        )

    @staticmethod
    def _like(context: BuildContext, previous: TableState, result: str) -> str:
        """A few rows may have narrower types than all. A value that does not fit the stored type is an error."""
        held = context.engine.columns(result)
        kinds = [(type_ == datatypes.TEXT, name) for name, type_ in stored_columns(list(held.items())).items()]
        if kinds != [(type_ == datatypes.TEXT, name) for name, type_ in previous.columns.items()]:
            raise NotIncrementalError("a change of its columns")
        picks = (
            f"{strict_cast(ident(name), held[name], type_, name)} AS {ident(name)}"
            for name, type_ in previous.columns.items()
        )
        return f"SELECT {', '.join(picks)} FROM ({result})"

    def call(self, context: BuildContext, rows: Mapping[str, str]) -> str:
        """Run the function on these queries' rows, by table, and return the query for its result."""
        engine = context.engine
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
            with self.source.code.running(self.location.file), context.guard():
                table = as_arrow(self.source.function(**given))
        try:
            stored_columns([(name, datatypes.TEXT) for name in table.column_names])
            if not table.column_names:
                raise ForgeError("The function returned no columns.", hint="Return the columns even without rows.")
            for column in table.schema:
                if getattr(column.type, "extension_name", "").startswith("pandas."):
                    message = f'Column "{column.name}" is a {column.type.extension_name}, which Iceberg cannot store.'
                    raise ForgeError(message, hint="Convert it to a date, a number or text.")
            untyped = [name for name in table.column_names if table[name].null_count == len(table)]
            query = self._conformed(context, engine.load_arrow(table), untyped)
            columns = stored_columns(engine.describe(query))
        except ForgeError as error:
            raise error.at(self.location) from None
        self.enforce_contract(columns)
        return query

    def _conformed(self, context: BuildContext, result: str, valueless: list[str]) -> str:
        """Python infers types from values. So cast to the contract, and keep the type of a column without values."""
        earlier = context.states[self.name].columns if context.previous_inputs is not None else {}
        picks = []
        for name, held in context.engine.describe(f"FROM {result}"):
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
        failure = SafeTextError if name in self._written else ForgeError
        raise failure(f'transforms/parameters.yaml has no parameter "{name}".', hint=suggest(name, self))
