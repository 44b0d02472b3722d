"""Tables that are a projection of a type's objects."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from forge_dagster.digest import digest
from forge_dagster.lineage.recipes import SqlRecipe
from forge_dagster.ontology.links import Via
from forge_dagster.quoting import table_ident
from forge_dagster.specs.ontology import ENDS
from forge_dagster.steps.base import Look, Step
from forge_dagster.steps.query import derive
from forge_dagster.steps.work import Staged, Work
from forge_dagster.tables import Shape


@dataclass(frozen=True, kw_only=True)
class LinkStep(Step):
    """A link that a reference holds."""

    kind = "link"

    via: Via

    @property
    def code(self) -> dict[str, str]:
        return {"link": digest(self.via.notes)}

    @property
    def recipe(self) -> SqlRecipe:
        return SqlRecipe(kind="sql", query=self.via.links(table_ident(self.via.table)), inputs=self.inputs)

    def shapes(self, look: Look) -> dict[str, Shape]:
        objects = look.shapes[self.via.table]
        ends = {end: objects.columns[name] for end, name in zip(ENDS, self.via.columns, strict=True) if objects.columns}
        return {self.name: Shape(ends, objects.complete)}

    def stage(self, work: Work) -> Staged:
        staged = derive(work, self.name, self.recipe.query, self.inputs)
        state = staged.tables[self.name]
        return replace(staged, tables={self.name: state.noting({**state.notes, **self.via.notes})})


@dataclass(frozen=True, kw_only=True)
class VersionStep(Step):
    """A version of a type that another step reads."""

    kind = "version"

    query: str
    columns: Mapping[str, str]

    @property
    def code(self) -> dict[str, str]:
        return {"migration": digest(self.query)}

    @property
    def recipe(self) -> SqlRecipe:
        return SqlRecipe(kind="sql", query=self.query, inputs=self.inputs)

    def shapes(self, look: Look) -> dict[str, Shape]:
        return {self.name: Shape(self.columns)}

    def stage(self, work: Work) -> Staged:
        return derive(work, self.name, self.query, self.inputs, stage=self.stage)
