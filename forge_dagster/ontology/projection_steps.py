"""The steps whose table is a simple query over the objects of one type: links in a reference, and old versions."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Self

from forge_dagster.core.digest import digest
from forge_dagster.core.quoting import table_ident
from forge_dagster.core.tables import InferredSchema
from forge_dagster.ontology.links import ReferenceLink
from forge_dagster.ontology.spec import LINK_ENDS
from forge_dagster.pipeline.context import BuildContext, StagedResult
from forge_dagster.pipeline.distribution import DistributedJob
from forge_dagster.pipeline.recipe import SqlRecipe
from forge_dagster.pipeline.step import SchemaContext, Step
from forge_dagster.transforms.query import stage_query


@dataclass(frozen=True, kw_only=True)
class LinkStep(Step):
    """Builds `links.Name` for a one-to-one or one-to-many link, from the reference that stores it."""

    kind = "link"

    via: ReferenceLink

    @property
    def code(self) -> dict[str, str]:
        return {"link": digest(self.via.notes)}

    @property
    def recipe(self) -> SqlRecipe:
        return SqlRecipe(kind="sql", query=self.via.links_sql(table_ident(self.via.table)), inputs=self.inputs)

    def infer_schemas(self, context: SchemaContext) -> dict[str, InferredSchema]:
        objects = context.schemas[self.via.table]
        ends = {}
        if objects.columns:
            ends = {end: objects.columns[name] for end, name in zip(LINK_ENDS, self.via.columns, strict=True)}
        return {self.name: InferredSchema(ends, objects.complete)}

    def stage(self, context: BuildContext) -> StagedResult | DistributedJob:
        staged = stage_query(context, self.name, self.recipe.query, self.inputs)
        assert isinstance(staged, StagedResult)
        state = staged.tables[self.name]
        return replace(staged, tables={self.name: state.with_notes({**state.notes, **self.via.notes})})


@dataclass(frozen=True, kw_only=True)
class VersionStep(Step):
    """Builds a table such as `objects.Customer@1` from the current objects, for the steps that read that version."""

    kind = "version"

    #: Applies the `backward` formulas of all migrations since that version.
    query: str
    columns: Mapping[str, str]

    def as_needed(self, tables_in_use: Collection[str]) -> Self | None:
        """Keep the step only if another one reads it. Queries compute an old version when they need it."""
        return self if self.name in tables_in_use else None

    @property
    def code(self) -> dict[str, str]:
        return {"migration": digest(self.query)}

    @property
    def recipe(self) -> SqlRecipe:
        return SqlRecipe(kind="sql", query=self.query, inputs=self.inputs)

    def infer_schemas(self, context: SchemaContext) -> dict[str, InferredSchema]:
        return {self.name: InferredSchema(self.columns)}

    def stage(self, context: BuildContext) -> StagedResult | DistributedJob:
        return stage_query(context, self.name, self.query, self.inputs, stage=self.stage_locally)
