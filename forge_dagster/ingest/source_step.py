"""The step that builds a source's current rows from its raw table, and its history if another step reads that."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.digest import digest
from forge_dagster.core.table_names import Namespace, find_name
from forge_dagster.core.tables import InferredSchema
from forge_dagster.ingest.columns import type_of
from forge_dagster.ingest.queries import HISTORY_COLUMNS
from forge_dagster.ingest.readers.cells import LINE
from forge_dagster.ingest.recipes import SourceRecipe
from forge_dagster.ingest.source_builder import SourceBuilder
from forge_dagster.ingest.spec import Source
from forge_dagster.pipeline.context import BuildContext, StagedResult
from forge_dagster.pipeline.step import SchemaContext, Step
from forge_dagster.sql.engine import locate_sql_errors
from forge_dagster.sql.expression import Expression


@dataclass(frozen=True, kw_only=True)
class SourceStep(Step):
    """Builds `NAME`, and perhaps `history.NAME`. Its only input is the raw table."""

    kind = "source"
    needs_own_tables = True

    source: Source
    #: The source's `deleted_when`.
    deleted: Expression | None
    stores_history: bool = False

    def as_needed(self, tables_in_use: Collection[str]) -> Self:
        """The history is stored only if another step reads it. Queries compute it when they need it."""
        return replace(self, stores_history=self._history_table in tables_in_use)

    @property
    def unsupported_settings(self) -> dict[str, str]:
        move = "Move it to the source in forge.yaml."
        return {"read": move, "columns": move, "tests": "Remove it."}

    @property
    def helper(self) -> str:
        return self.inputs[0]

    @property
    def tables(self) -> tuple[str, ...]:
        return (self.name, self._history_table) if self.stores_history else (self.name,)

    @property
    def recipe(self) -> SourceRecipe:
        deleted = self.deleted.sql if self.deleted else None
        return SourceRecipe(kind="source", source=self.source, deleted=deleted, **self.declared_markings)

    @property
    def code(self) -> dict[str, str]:
        """One digest for each setting, except for those that only decide whether and when a file is accepted."""
        # The path of a fetched source stands for its table, query or function.
        left_out = {"deleted_when", "columns", "may_lack", "may_be_empty", "settle", "database", "python", "every"}
        settings = self.source.model_dump(exclude=left_out)
        settings["columns"] = self.source.read.columns_to_digest(self.source.columns)
        settings["deleted_when"] = self.deleted.fingerprint if self.deleted else None
        code = {name: digest(value) for name, value in settings.items()}
        if self.stores_history:
            code["use of its history"] = "stored"
        return code

    def infer_schemas(self, context: SchemaContext) -> dict[str, InferredSchema]:
        """Check the source's settings against its columns, which the raw step has inferred from the files."""
        schema = context.schemas[self.name]
        for column in self.source.key:
            schema.require_column(column, self.name, self.source.at("key"))
        for column in self.source.order_by:
            if column != LINE:
                schema.require_column(column, self.name, self.source.at("order_by"))
            if type_of(column, schema.columns) == TEXT and not find_name(column, self.source.columns):
                context.diagnostics.warn(
                    f'order_by compares "{column}" as text, where 9 comes after 10.',
                    self.source.at("order_by"),
                    "Declare its type under columns.",
                    fields={"source": self.name, "column": column},
                )
        if self.deleted:
            self.deleted.validate_against(context.engine, self.name, schema, condition=True)

        schemas = {self.name: schema}
        if self.source.key:
            schemas[self._history_table] = InferredSchema({**schema.columns, **HISTORY_COLUMNS}, schema.complete)
        return schemas

    def stage(self, context: BuildContext) -> StagedResult:
        history_table = self._history_table if self.stores_history else None
        # The condition is the only SQL here that the user has written.
        with locate_sql_errors(self.source.at("deleted_when")):
            return SourceBuilder(self.name, self.location, self.recipe, history_table, context).stage()

    @property
    def _history_table(self) -> str:
        return Namespace.HISTORY.table(self.name)
