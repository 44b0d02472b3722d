"""How a table was made. Each state keeps its recipe, so lineage and traces need no old code."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from forge_dagster.ontology.model import Model
from forge_dagster.ontology.published import is_resolved
from forge_dagster.sources.rows import SourceQueries
from forge_dagster.specs.config import ReadSettings, Source
from forge_dagster.tables import TableState


class DatasetRecipe(BaseModel):
    """`markings` and `unmark` are what the dataset declares, by column."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    markings: dict[str, tuple[str, ...]] = {}
    unmark: dict[str, tuple[str, ...]] = {}

    def noted_in(self, state: TableState) -> TableState:
        return state.noting({**state.notes, "recipe": self.model_dump(mode="json", exclude_defaults=True)})


class SourceRecipe(DatasetRecipe):
    """`deleted` is the SQL of `deleted_when`."""

    kind: Literal["source"]
    source: Source
    deleted: str | None

    def queries(self, columns: Mapping[str, str]) -> SourceQueries:
        return SourceQueries(self.source, self.deleted, columns)


class LookupRecipe(DatasetRecipe):
    """The raw zone keeps the file's bytes under `sha256`."""

    kind: Literal["lookup"]
    file: str
    sha256: str
    read: ReadSettings | None
    columns: dict[str, str]


class SqlRecipe(DatasetRecipe):
    kind: Literal["sql"]
    query: str
    inputs: tuple[str, ...]


class PythonRecipe(DatasetRecipe):
    """`lineage` holds the table and column of each declared origin."""

    kind: Literal["python"]
    inputs: tuple[str, ...]
    lineage: dict[str, tuple[tuple[str, str], ...]]
    per: Literal["row"] | tuple[str, ...] | None


Recipe = SourceRecipe | LookupRecipe | SqlRecipe | PythonRecipe | Model
_OF_DATASET: TypeAdapter[Any] = TypeAdapter(
    Annotated[SourceRecipe | LookupRecipe | SqlRecipe | PythonRecipe, Field(discriminator="kind")],
    config=ConfigDict(defer_build=True),
)


def recipe_of(state: TableState) -> Recipe | None:
    """A raw table has none, and a history goes by that of its source."""
    if is_resolved(state):
        return Model.model_validate(state.notes["model"])
    return _OF_DATASET.validate_python(state.notes["recipe"]) if "recipe" in state.notes else None
