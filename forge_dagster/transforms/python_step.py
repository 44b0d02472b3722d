"""The step of a transform that is a Python function.

FORGE cannot look into a function, so it is only built incrementally if its `@transform` allows one of two ways:

- `per` promises that each row, or each group, gives its own part of the result. The function is called on the changed
  ones as they were, and again as they are. The first result is removed from the table, and the second is added.
- `stateful` passes the changes and the last result to the function, which returns the whole new result.
"""

import copy
import inspect
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from forge_dagster.core.caching import cached_property
from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.errors import ErrorCode, ForgeError, NotIncrementalError, SafeTextError
from forge_dagster.core.quoting import ident, idents
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import WEIGHT, InferredSchema, States, TableState
from forge_dagster.core.wording import suggest
from forge_dagster.pipeline.context import BuildContext, StagedResult
from forge_dagster.pipeline.distribution import DistributedJob, PartitionSpec, plan_job, stage_partitions
from forge_dagster.pipeline.landing_file import LandingFile
from forge_dagster.pipeline.step import SchemaContext, Transform
from forge_dagster.pipeline.today import TODAY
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

if TYPE_CHECKING:
    import pyarrow as pa

#: The arguments that receive the project's parameters, and a stateful function's last result.
PARAMETERS = "parameters"
PREVIOUS = "previous"
#: The column in a stateful function's inputs that is 1 for an added row and -1 for a removed one.
CHANGE = "_change"

#: For each of some tables, the query for the rows that the function receives.
InputRows = Mapping[str, str]


class _TableArgument(NamedTuple):
    table: str
    frame_type: FrameType


def _argument_name(table: str) -> str:
    """Return the name of the argument that receives a table, such as `objects_order` for `objects.Order`."""
    return re.sub(r"\W", "_", table).lower()


@dataclass(frozen=True, kw_only=True)
class PythonStep(Transform):
    """Builds the dataset of a function with `@transform`."""

    kind = "python"

    source: PythonTransform

    @property
    def description(self) -> str:
        return self.spec.description or inspect.getdoc(self.source.function) or ""

    @property
    def recipe(self) -> PythonRecipe:
        declaration = self.source.declaration
        lineage = {name: tuple(map(self._split_origin, origins)) for name, origins in declaration.lineage.items()}
        return PythonRecipe(
            kind="python", inputs=self.inputs, lineage=lineage, per=declaration.per, **self.declared_markings
        )

    def can_run_beside_others(self, pending: Sequence[LandingFile]) -> bool:
        """A user's function need not be safe for threads, and runs with the working folder and `sys.path` changed."""
        return False

    def _split_origin(self, origin: str) -> tuple[str, str]:
        """Return the table and the column of an entry in `lineage`, with the table spelt as the project does."""
        table, _, column = origin.rpartition(".")
        return find_name(table, self.inputs) or table, column

    @property
    def code(self) -> dict[str, str]:
        own_file = self.location.file
        files = {"code" if file == own_file else file: value for file, value in self.source.file_digests.items()}
        return files | self.parameter_code(self._parameters_used) | self.contract_code

    @property
    def _parameters_used(self) -> list[str]:
        if PARAMETERS not in self._signature:
            return []
        named = self.source.named_parameters
        return list(self.parameters if named is None else named)

    @cached_property
    def _signature(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.source.function).parameters

    # Validating the declaration

    def infer_schemas(self, context: SchemaContext) -> dict[str, InferredSchema]:
        """Validate the declaration. The columns are those of the contract or of the last build, as nothing is run."""
        self._table_arguments()
        self._validate_lineage(context.schemas)
        for column in self.source.declaration.group_columns:
            context.schemas[self.inputs[0]].require_column(column, self.inputs[0], self.location)
        if not context.has_same_code:
            return {self.name: InferredSchema(self.spec.columns, complete=False)}
        # New rows may bring new columns, so the published ones are only certain while the dataset is current.
        return {self.name: InferredSchema(context.head.states[self.name].columns, complete=context.is_current)}

    def _table_arguments(self) -> dict[str, _TableArgument]:
        """Return the function's arguments that receive a table. Raise unless they match its `reads`."""
        unassigned = {_argument_name(table): table for table in self.inputs}
        if self.source.declaration.stateful:
            if PREVIOUS not in self._signature:
                message = f"{self.name} is stateful, but has no argument for its last result."
                raise self._declaration_error(message, f'Add "{PREVIOUS}".')
            unassigned[PREVIOUS] = self.name
        arguments = {}
        for name, argument in self._signature.items():
            if name.lower() in unassigned:
                frame_type = annotated_frame_type(self.source.function, argument)
                if frame_type is None:
                    message = f'FORGE cannot provide "{name}" as {argument.annotation}.'
                    raise self._declaration_error(message, f"Annotate it as {SUPPORTED_FRAMES}.")
                arguments[name] = _TableArgument(unassigned.pop(name.lower()), frame_type)
            elif name != PARAMETERS and argument.default is argument.empty:
                hint = suggest(name, [*unassigned, PARAMETERS]) if unassigned else "Add its dataset to reads."
                raise self._declaration_error(f'The argument "{name}" is not a declared input.', hint)
        if unassigned:
            name, table = next(iter(unassigned.items()))
            raise self._declaration_error(f"{self.name} reads {table}, but has no argument for it.", f'Add "{name}".')
        return arguments

    def _validate_lineage(self, schemas: Mapping[str, InferredSchema]) -> None:
        for origins in self.source.declaration.lineage.values():
            for origin in origins:
                table, column = self._split_origin(origin)
                if table not in self.inputs:
                    message = f'The lineage names "{origin}", which is not a column of an input.'
                    raise self._declaration_error(message, "Write it as dataset.column, of a dataset in reads.")
                schemas[table].require_column(column, table, self.location)

    def _declaration_error(self, message: str, hint: str) -> ForgeError:
        return ForgeError(message, self.location, hint, code=ErrorCode.INVALID, fields={"dataset": self.name})

    def validate_for_spark(self, context: SchemaContext) -> None:
        if self.inputs and not self.source.declaration.per:
            message = f"Spark builds {self.name} in one task, which holds its whole inputs."
            hint = f"Give it per, or set engine: duckdb in {self.name}.yaml to build it on the driver."
            context.diagnostics.warn(message, self.location, hint, fields={"dataset": self.name})

    # Building

    def stage(self, context: BuildContext) -> StagedResult | DistributedJob:
        writer = TableWriter(context.engine, self.name)
        is_stateful = self.source.declaration.stateful

        def update(previous: TableState) -> TableState:
            self.require_incremental(context)
            compute_change = self._stateful_change_sql if is_stateful else self._per_change_sql
            return writer.apply_change(previous, compute_change(context, previous))

        def rebuild() -> TableState | DistributedJob:
            if job := plan_job(context, self._partition_specs(context), self._build_partition, stage_partitions):
                return job
            inputs = self._whole_inputs(context)
            if is_stateful:
                inputs = {table: f"SELECT *, 1 AS {CHANGE} FROM ({rows})" for table, rows in inputs.items()}
            return writer.rewrite(self._run(context, inputs), context.states.get(self.name))

        return update_or_rebuild(context, self.name, self.inputs, update, rebuild)

    def require_incremental(self, context: BuildContext) -> None:
        if self.source.declaration.stateful:
            return
        if not self.source.declaration.per:
            raise NotIncrementalError("a Python function without per or stateful")
        for table in filter(context.has_changed, self.inputs):
            if table not in self._divisible_inputs(context):
                raise NotIncrementalError(f"a change in {table}, which the function reads whole")

    def _whole_inputs(self, context: BuildContext) -> dict[str, str]:
        return {table: context.rows_sql(table) for table in self.inputs}

    def _divisible_inputs(self, context: BuildContext) -> list[str]:
        """Return the inputs that `per` lets FORGE pass in parts: the first, or all that have the group columns."""
        group_columns = self.source.declaration.group_columns
        if not group_columns:
            return [self.inputs[0]]
        return [
            table
            for table in self.inputs
            if all(find_name(column, context.states[table].columns) for column in group_columns)
        ]

    def _per_change_sql(self, context: BuildContext, previous: TableState) -> str:
        """Return the change of the table: the result for the changed parts as they are, minus that as they were."""

        def result_for(parts: InputRows) -> str:
            if not any(map(context.engine.exists, parts.values())):
                return empty_table_sql(previous.columns)
            result = self._run(context, {**self._whole_inputs(context), **parts})
            return _cast_to_stored_types(context.engine, result, previous)

        old_parts, new_parts = self._changed_parts(context)
        return changes.difference_sql(result_for(old_parts), result_for(new_parts), previous.columns)

    def _changed_parts(self, context: BuildContext) -> tuple[InputRows, InputRows]:
        """Return the changed rows or the whole changed groups of the divisible inputs, before and after the change."""
        engine, tables = context.engine, self._divisible_inputs(context)
        context.require_small_changes(tables)
        group_columns = self.source.declaration.group_columns
        if not group_columns:
            [table] = tables
            change = context.change_sql(table)
            return {table: changes.removed_rows_sql(change)}, {table: changes.added_rows_sql(change)}
        changed_groups = [
            f"SELECT {idents(group_columns)} FROM ({context.change_sql(table)})"
            for table in filter(context.has_changed, tables)
        ]
        groups = KeySet.from_queries(engine, group_columns, changed_groups)

        def in_changed_groups(rows: str) -> str:
            return f"FROM {engine.materialize(groups.filter(rows))}"

        old_parts = {table: in_changed_groups(context.previous_rows_sql(table)) for table in tables}
        new_parts = {table: in_changed_groups(context.rows_sql(table)) for table in tables}
        return old_parts, new_parts

    def _stateful_change_sql(self, context: BuildContext, previous: TableState) -> str:
        """Return the change of the table: the function's new result minus its last one."""
        last_result = context.rows_sql(self.name)
        inputs = {self.name: last_result}
        for table in self.inputs:
            if context.has_changed(table):
                change = context.change_sql(table)
            else:
                change = empty_table_sql({**context.states[table].columns, WEIGHT: "BIGINT"})
            inputs[table] = (
                f"SELECT *, -1 AS {CHANGE} FROM ({changes.removed_rows_sql(change)}) "
                f"UNION ALL SELECT *, 1 AS {CHANGE} FROM ({changes.added_rows_sql(change)})"
            )
        new_result = _cast_to_stored_types(context.engine, self._run(context, inputs), previous)
        return changes.difference_sql(last_result, new_result, previous.columns)

    def _partition_specs(self, context: BuildContext) -> dict[str, PartitionSpec]:
        """Return how Spark may split the inputs. It is empty if the function must run in one task."""
        declaration = self.source.declaration
        if not declaration.per:
            return {}
        specs, key_types = {}, set()
        for table in self._divisible_inputs(context):
            state = context.states[table]
            keys = [
                hash_key(ident(name), state.columns[find_name(name, state.columns) or name])
                for name in declaration.group_columns
            ]
            specs[table] = PartitionSpec(state, ", ".join(sql for sql, _ in keys))
            key_types.add(tuple(type_ for _, type_ in keys))
        # Equal values of different types have different hashes, so a group's rows would not meet in one task.
        return specs if len(key_types) <= 1 else {}

    def _build_partition(self, context: BuildContext) -> States:
        if not any(map(context.engine.exists, context.partitions.values())):
            return {}
        result = self._run(context, self._whole_inputs(context))
        state = TableWriter(context.engine, self.name).rewrite(result, context.states.get(self.name))
        # Without rows, Python has nothing to infer types from, and they might differ from those of other partitions.
        return {self.name: state} if state.rows else {}

    # Calling the function

    def _run(self, context: BuildContext, inputs: InputRows) -> str:
        """Call the function, and return the query for its result, which is known to keep the contract."""
        table = self._call(context, inputs)
        try:
            _validate_result(table)
            all_null = [name for name in table.column_names if table[name].null_count == len(table)]
            query = self._cast_to_contract(context, context.engine.load_arrow(table), all_null)
            columns = stored_columns(context.engine.describe(query))
        except ForgeError as error:
            raise error.at(self.location) from None
        self.enforce_contract(columns)
        return query

    def _call(self, context: BuildContext, inputs: InputRows) -> "pa.Table":
        """Call the function. A table that is not among the `inputs`, such as `previous` in a full build, is None."""
        engine = context.engine
        with ExitStack() as stack:

            @cache
            def isolated_engine() -> Engine:
                """Open an engine for DuckDB relations, in which the function can reach no other table and no file."""
                return stack.enter_context(Engine(engine.warehouse, engine.options, spill=engine.folder, reach=()))

            arguments: dict[str, Any] = {
                name: as_frame(engine.arrow(inputs[table]), frame_type, isolated_engine) if table in inputs else None
                for name, (table, frame_type) in self._table_arguments().items()
            }
            if PARAMETERS in self._signature:
                values = copy.deepcopy(dict(self.parameters))
                arguments[PARAMETERS] = _Parameters(values, self.source.named_parameters or ())
            with self.source.code.running(self.location.file), context.guard():
                return as_arrow(self.source.function(**arguments))

    def _cast_to_contract(self, context: BuildContext, result: str, all_null: Collection[str]) -> str:
        """Return the query for a table of results, with the types that the contract promises.

        Python infers types from values, so a column without any gets the promised type, or keeps its earlier one.
        Text is not cast to another type or the other way round. That is left to fail as a breach of the contract.
        """
        earlier = context.states[self.name].columns if context.previous_inputs is not None else {}
        columns = []
        for name, type_ in context.engine.describe(f"FROM {result}"):
            promised = self.spec.columns.get(find_name(name, self.spec.columns) or "")
            if name in all_null and (promised or name in earlier):
                value = f"CAST(NULL AS {promised or earlier[name]})"
            elif promised and promised != type_ and TEXT not in (type_, promised):
                value = strict_cast(ident(name), type_, promised, name)
            else:
                value = ident(name)
            columns.append(f"{value} AS {ident(name)}")
        return f"SELECT {', '.join(columns)} FROM {result}"


def _validate_result(table: "pa.Table") -> None:
    """Raise if a function's result cannot be stored, for reasons that would be hidden once DuckDB has loaded it."""
    # This refuses names that repeat or are reserved.
    stored_columns([(name, TEXT) for name in table.column_names])
    if not table.column_names:
        hint = "Return the columns even without rows."
        raise ForgeError("The function returned no columns.", hint=hint, code=ErrorCode.TRANSFORM_FAILED)
    for column in table.schema:
        if getattr(column.type, "extension_name", "").startswith("pandas."):
            raise ForgeError(
                f'Column "{column.name}" is a {column.type.extension_name}, which Iceberg cannot store.',
                hint="Convert it to a date, a number or text.",
                code=ErrorCode.UNSUPPORTED_SCHEMA,
            )


def _cast_to_stored_types(engine: Engine, result: str, stored: TableState) -> str:
    """Return the query for a result with the table's stored types. A few rows may give narrower types than all do.

    A value that does not fit is an error. Other columns, or a change to or from text, need a full build.
    """

    def outline(columns: Mapping[str, str]) -> list[tuple[str, bool]]:
        return [(name, type_ == TEXT) for name, type_ in columns.items()]

    types = engine.columns(result)
    if outline(stored_columns(list(types.items()))) != outline(stored.columns):
        raise NotIncrementalError("a change of its columns")
    columns = (
        f"{strict_cast(ident(name), types[name], type_, name)} AS {ident(name)}"
        for name, type_ in stored.columns.items()
    )
    return f"SELECT {', '.join(columns)} FROM ({result})"


class _Parameters(dict[str, Any]):
    """The project's parameters as a function receives them. Asking for an unknown one gives a helpful error."""

    def __init__(self, values: Mapping[str, Any], named_in_code: Collection[str]) -> None:
        super().__init__(values)
        self._named_in_code = named_in_code

    def __missing__(self, name: str) -> Any:
        # A name that is not written in the code may be a value from the data, so that error may have to be redacted.
        error_class = SafeTextError if name in self._named_in_code else ForgeError
        message = f'transforms/parameters.yaml has no parameter "{name}".'
        hint = suggest(name, self)
        if name == TODAY:
            hint = 'For the date of the run, read parameters["today"] in the transform, and pass only values on.'
        raise error_class(message, hint=hint, code=ErrorCode.UNKNOWN_NAME)
