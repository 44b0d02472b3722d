"""The step of a transform that is one SELECT."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.digest import digest
from forge_dagster.core.errors import ForgeError, Location
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import InferredSchema, TableState, ViewQuery
from forge_dagster.core.wording import format_list
from forge_dagster.pipeline.context import BuildContext, StagedResult
from forge_dagster.pipeline.distribution import DistributedJob
from forge_dagster.pipeline.recipe import SqlRecipe
from forge_dagster.pipeline.step import SchemaContext, Transform
from forge_dagster.sql.column_lineage.edges import UNKNOWN_COLUMNS
from forge_dagster.sql.engine import Engine, SqlError
from forge_dagster.sql.result_columns import describe_result
from forge_dagster.sql.statement import Statement, missing_column
from forge_dagster.sql.writer import stored_columns
from forge_dagster.transforms.incremental.analysis import has_collation
from forge_dagster.transforms.incremental.builder import QueryBuilder
from forge_dagster.transforms.incremental.distribution import SHUFFLE_COST, DistributionPlanner
from forge_dagster.transforms.query import stage_query
from forge_dagster.transforms.views import InlinedQuery, combine, inline_views, view_state

#: For each input, its columns with their types.
InputColumns = Mapping[str, Mapping[str, str]]


class _MissingColumn(NamedTuple):
    name: str
    #: DuckDB's error with its position. It tells this failure from that of another column with the same name.
    error: str


@dataclass(frozen=True, kw_only=True)
class SqlStep(Transform):
    """Builds the dataset of a file NAME.sql."""

    kind = "sql"
    reads_views = True

    statement: Statement

    @property
    def query(self) -> str:
        """The user's SQL, with the values of the parameters filled in."""
        return self.statement.render(self.parameters)

    @property
    def recipe(self) -> SqlRecipe:
        return SqlRecipe(kind="sql", query=self.query, inputs=self.inputs, **self.declared_markings)

    @property
    def code(self) -> dict[str, str]:
        parameters = self.parameter_code(list(self.statement.parameters))
        view = {"view": "true"} if self.spec.view else {}
        return {**self.statement.code, **parameters, **self.contract_code, **view}

    @property
    def unsupported_settings(self) -> dict[str, str]:
        settings = {"read": "Remove it."}
        if self.statement.has_dynamic_pivot:
            settings["view"] = "The columns of a view cannot come from the data. List the values of its PIVOT."
        if self.spec.view:
            settings["partition_by"] = "A view has no rows of its own to partition."
        return settings

    def infer_schemas(self, context: SchemaContext) -> dict[str, InferredSchema]:
        """Let DuckDB bind the query on empty inputs. Columns of inputs that are not known yet have to be guessed."""
        if self.statement.has_dynamic_pivot:
            # Its columns come from the data.
            known = context.head.states[self.name].columns if context.has_same_code else self.spec.columns
            return {self.name: InferredSchema(known, complete=False)}

        schemas = {table: context.schemas[table] for table in self.inputs}
        incomplete = [table for table, schema in schemas.items() if not schema.complete]
        inputs: InputColumns = {table: schema.columns for table, schema in schemas.items()}
        if incomplete:
            inputs = self.assume_input_columns(context.engine, schemas)
        is_guessed = any(
            schema.guessed or not schema.columns or inputs[table] != schema.columns for table, schema in schemas.items()
        )
        if is_guessed:
            message = (
                f"{self.name} could not be checked, because not all columns of {format_list(incomplete)} are known."
            )
            hint = "Declare them under columns, or build once."
            context.diagnostics.warn(message, self.location, hint, fields={"dataset": self.name})
        try:
            columns = self._result_columns(context.engine, inputs)
        except ForgeError:
            if not is_guessed:
                raise
            # The guess may be at fault, so the build will tell.
            return {self.name: InferredSchema(self.spec.columns, complete=False)}
        if not incomplete:
            self.enforce_contract(columns)
        return {self.name: InferredSchema(columns, complete=not incomplete, guessed=is_guessed)}

    def assume_input_columns(self, engine: Engine, schemas: Mapping[str, InferredSchema]) -> dict[str, dict[str, str]]:
        """Return the known columns of the inputs, plus as text those that the query needs and an input may yet have.

        Each column that DuckDB misses is tried in each incomplete input, until the error goes away.
        """
        assumed = {table: dict(schema.columns) for table, schema in schemas.items()}
        while missing := self._first_missing_column(engine, assumed):
            for table, schema in schemas.items():
                if schema.complete or find_name(missing.name, assumed[table]):
                    continue
                trial = {**assumed, table: {**assumed[table], missing.name: TEXT}}
                if self._first_missing_column(engine, trial) != missing:
                    assumed = trial
                    break
            else:
                return assumed
        return assumed

    def stage(self, context: BuildContext) -> StagedResult | DistributedJob:
        inputs = {table: context.states[table].columns for table in self.inputs}
        has_dynamic_pivot = self.statement.has_dynamic_pivot
        if not has_dynamic_pivot:
            self.enforce_contract(self._result_columns(context.engine, inputs))
        if self.spec.view and (state := self._view_state(context, inputs)):
            return StagedResult({self.name: state})
        inlined = None
        try:
            inlined = inline_views(context.without_view(self.name), self.query, self.inputs)
            staged = stage_query(
                inlined.context,
                self.name,
                inlined.sql,
                inlined.inputs,
                has_dynamic_pivot=has_dynamic_pivot,
                columns=() if has_dynamic_pivot else describe_result(context.engine, self.query, inputs),
                stage=self.stage_locally,
            )
        except SqlError as error:
            raise self._explain_in_build(error, inlined, inputs) from None
        if isinstance(staged, StagedResult):
            self.enforce_contract(staged.tables[self.name].columns)
        return replace(staged, full_build_cause=staged.full_build_cause or inlined.full_build_cause)

    def _view_state(self, context: BuildContext, inputs: InputColumns) -> TableState | None:
        """Return its state as a view, or None if its rows have to be stored.

        That is so while its inputs disagree, and if it has a collation, which its readers would inherit.
        """
        beneath = combine(context.states, self.inputs)
        if beneath is None or find_name(self.name, beneath.names) or has_collation(self.statement.tree):
            return None
        lines = range(1, self.query.count("\n") + 2) if self.statement.written is not self.statement else ()
        origins = [[each.file, each.line] for each in map(self.statement.line_location, lines)]
        query = ViewQuery(self.name, self.query, digest(self.code), self.location.file, origins)
        state = view_state(context.engine, query, describe_result(context.engine, self.query, inputs), beneath)
        previous = context.states.get(self.name)
        return previous if previous and previous.version == state.version else state

    def require_incremental(self, context: BuildContext) -> None:
        if not self.spec.view and not any(context.states[name].view for name in self.inputs):
            QueryBuilder(context, self.name, self.query, self.inputs).require_incremental()

    def may_read(self, column: str) -> bool:
        names = self.statement.referenced_names
        return names is None or column == UNKNOWN_COLUMNS or column.lower() in names

    def validate_for_spark(self, context: SchemaContext) -> None:
        schemas = {table: context.schemas[table] for table in self.inputs}
        if self.spec.view or not schemas or not all(schema.columns for schema in schemas.values()):
            return
        inputs: InputColumns
        if self.statement.has_dynamic_pivot:
            inputs = {table: schema.columns for table, schema in schemas.items()}
        elif context.schemas[self.name].columns:
            inputs = self.assume_input_columns(context.engine, schemas)
        else:
            return
        # The sizes are not known yet. With inputs of equal size and this many tasks, every way to split would pay.
        with context.engine.scratch():
            planner = DistributionPlanner(
                context.engine, self.query, inputs, dict.fromkeys(inputs, 1), SHUFFLE_COST + 1
            )
        if not planner.distributions:
            cause, node = planner.obstacle
            context.diagnostics.warn(
                f"Spark builds {self.name} in one task, because of {cause}.",
                self.statement.location_of(node, self.query),
                f"The result is the same. engine: duckdb in {self.name}.yaml builds it on the driver.",
                fields={"dataset": self.name},
            )

    def _result_columns(self, engine: Engine, inputs: InputColumns) -> dict[str, str]:
        """Return the columns of the result as they would be stored. Raise if the query does not fit these inputs."""
        try:
            return stored_columns(describe_result(engine, self.query, inputs))
        except SqlError as error:
            raise self._explain(error, f"DESCRIBE {self.query}", inputs) from None
        except ForgeError as error:
            raise error.at(self.location) from None

    def _first_missing_column(self, engine: Engine, inputs: InputColumns) -> _MissingColumn | None:
        try:
            describe_result(engine, self.query, inputs)
        except SqlError as error:
            if name := missing_column(error):
                return _MissingColumn(name, f"{error.offset} {error}")
        return None

    def _explain_in_build(self, error: SqlError, inlined: InlinedQuery | None, inputs: InputColumns) -> ForgeError:
        """Return an error that the data has caused, with its line in this file or in that of a view."""
        if inlined is None:
            return error.at(self.location)
        executed = Engine.create_statement(inlined.sql)
        line = error.line_in(executed)
        if line and (found := inlined.view_at(line)):
            view, line = found
            return error.at(Location(*view.origins[:line][-1]) if view.origins else Location(view.file, line))
        return ForgeError.of(self.statement.explain_error(error, executed, inputs, inlined.first_line))

    def _explain(self, error: SqlError, executed: str, inputs: InputColumns) -> ForgeError:
        """Return DuckDB's error with its line in the user's file. `executed` is the statement that held the query."""
        return ForgeError.of(self.statement.explain_error(error, executed, inputs))
