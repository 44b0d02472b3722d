"""A link that a reference holds."""

from dataclasses import dataclass, replace

from forge_dagster.digest import digest
from forge_dagster.ontology.links import Via
from forge_dagster.quoting import table_ident
from forge_dagster.specs.ontology import ENDS
from forge_dagster.steps.base import Look, Step
from forge_dagster.steps.query import derive
from forge_dagster.steps.work import Staged, Work
from forge_dagster.tables import Shape


@dataclass(frozen=True, kw_only=True)
class LinkStep(Step):
    kind = "link"

    via: Via

    @property
    def code(self) -> dict[str, str]:
        return {"link": digest(self.via.notes)}

    def shapes(self, look: Look) -> dict[str, Shape]:
        objects = look.shapes[self.via.table]
        ends = {end: objects.columns[name] for end, name in zip(ENDS, self.via.columns, strict=True) if objects.columns}
        return {self.name: Shape(ends, objects.complete)}

    def stage(self, work: Work) -> Staged:
        staged = derive(work, self.name, self.via.links(table_ident(self.via.table)), self.inputs)
        return replace(staged, tables={self.name: staged.tables[self.name].noting(self.via.notes)})
