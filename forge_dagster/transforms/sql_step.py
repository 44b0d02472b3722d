"""A transform that is one SELECT."""

from collections.abc import Mapping
from dataclasses import dataclass

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.errors import ForgeError
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import InferredSchema
from forge_dagster.core.wording import format_list
from forge_dagster.pipeline.context import BuildContext, StagedResult
from forge_dagster.pipeline.distribution import (
    DistributedJob,
)
from forge_dagster.pipeline.recipe import SqlRecipe
from forge_dagster.pipeline.step import SchemaContext, Transform
from forge_dagster.sql.column_lineage.edges import UNKNOWN_COLUMNS
from forge_dagster.sql.engine import Engine, SqlError, empty_table_sql
from forge_dagster.sql.statement import Statement, missing_column
from forge_dagster.sql.writer import stored_columns
from forge_dagster.transforms.incremental.distribution import SHUFFLE_COST, DistributionPlanner
from forge_dagster.transforms.query import plan_update, stage_query


@dataclass(frozen=True, kw_only=True)
class SqlStep(Transform):
    kind = "sql"

    statement: Statement

    @property
    def query(self) -> str:
        return self.statement.render(self.parameters)

    @property
    def recipe(self) -> SqlRecipe:
        return SqlRecipe(kind="sql", query=self.query, inputs=self.inputs, **self.declared_markings)

    @property
    def code(self) -> dict[str, str]:
        return {
            "code": self.statement.fingerprint,
            **self.parameter_code(list(self.statement.parameters)),
        } | self.contract_code

    def infer_schemas(self, context: SchemaContext) -> dict[str, InferredSchema]:
        inputs = {table: context.schemas[table] for table in self.inputs}
        vague = [table for table, schema in inputs.items() if not schema.complete]
        if self.statement.has_dynamic_pivot:
            known = context.head.states[self.name].columns if context.has_same_code else self.spec.columns
            return {self.name: InferredSchema(known, complete=False)}
        assumed = (
            self.assume_input_columns(context.engine, inputs) if vague else {t: s.columns for t, s in inputs.items()}
        )
        guessed = any(
            schema.guessed or not schema.columns or assumed[table] != schema.columns for table, schema in inputs.items()
        )
        if guessed:
            message = f"{self.name} could not be checked, because not all columns of {format_list(vague)} are known."
            context.diagnostics.warn(message, self.location, "Declare them under columns, or build once.")
        try:
            columns = self._columns(context.engine, assumed)
        except ForgeError:
            if not guessed:
                raise
            return {self.name: InferredSchema(self.spec.columns, complete=False)}
        if not vague:
            self.enforce_contract(columns)
        return {self.name: InferredSchema(columns, complete=not vague, guessed=guessed)}

    def assume_input_columns(self, engine: Engine, inputs: Mapping[str, InferredSchema]) -> dict[str, dict[str, str]]:
        """The inputs' columns, plus those that the query needs and an input may have. Undeclared ones are text."""
        assumed = {table: dict(schema.columns) for table, schema in inputs.items()}
        while wanted := self._first_missing(engine, assumed):
            hosts = (table for table, schema in inputs.items() if not schema.complete)
            trials = (
                {**assumed, t: {**assumed[t], wanted[0]: TEXT}} for t in hosts if not find_name(wanted[0], assumed[t])
            )
            if (better := next((t for t in trials if self._first_missing(engine, t) != wanted), None)) is None:
                break
            assumed = better
        return assumed

    def _first_missing(self, engine: Engine, inputs: Mapping[str, Mapping[str, str]]) -> tuple[str, str] | None:
        """A column that does not bind, and what tells this failure from another of that name."""
        try:
            self._describe(engine, inputs)
        except SqlError as error:
            if column := missing_column(error):
                return column, f"{error.offset} {error}"
        return None

    def _describe(self, engine: Engine, inputs: Mapping[str, Mapping[str, str]]) -> list[tuple[str, str]]:
        with engine.scratch():
            for table, columns in inputs.items():
                engine.bind(table, empty_table_sql(columns or {"unknown": TEXT}))
            return engine.describe(self.query)

    def stage(self, context: BuildContext) -> StagedResult | DistributedJob:
        inputs = {table: context.states[table].columns for table in self.inputs}
        if not self.statement.has_dynamic_pivot:
            self.enforce_contract(self._columns(context.engine, inputs))
        try:
            staged = stage_query(
                context, self.name, self.query, self.inputs, self.statement.has_dynamic_pivot, self.stage_locally
            )
        except SqlError as error:
            raise self._explained(error, Engine.create_statement(self.query), inputs) from None
        if isinstance(staged, StagedResult):
            self.enforce_contract(staged.tables[self.name].columns)
        return staged

    def may_read(self, column: str) -> bool:
        names = self.statement.referenced_names
        return names is None or column == UNKNOWN_COLUMNS or column.lower() in names

    def validate_for_spark(self, context: SchemaContext) -> None:
        schemas = {table: context.schemas[table] for table in self.inputs}
        if (
            schemas
            and all(schema.columns for schema in schemas.values())
            and (self.statement.has_dynamic_pivot or context.schemas[self.name].columns)
        ):
            columns = {table: schema.columns for table, schema in schemas.items()}
            columns = (
                columns
                if self.statement.has_dynamic_pivot
                else dict(self.assume_input_columns(context.engine, schemas))
            )
            with context.engine.scratch():
                dealing = DistributionPlanner(
                    context.engine, self.query, columns, dict.fromkeys(columns, 1), SHUFFLE_COST + 1
                )
            if not dealing.distributions:
                what, node = dealing.obstacle
                hint = f"The result is the same. engine: duckdb in {self.name}.yaml builds it on the driver."
                location = self.statement.location_of(node, self.query)
                context.diagnostics.warn(f"Spark builds {self.name} in one task, because of {what}.", location, hint)

    def require_incremental(self, context: BuildContext) -> None:
        plan_update(context, self.query, self.inputs)

    def _columns(self, engine: Engine, inputs: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
        try:
            return stored_columns(self._describe(engine, inputs))
        except SqlError as error:
            raise self._explained(error, f"DESCRIBE {self.query}", inputs) from None
        except ForgeError as error:
            raise error.at(self.location) from None

    def _explained(self, error: SqlError, statement: str, inputs: Mapping[str, Mapping[str, str]]) -> ForgeError:
        problem = self.statement.explain_error(error, statement, inputs)
        return ForgeError(problem.message, problem.location, problem.hint)
