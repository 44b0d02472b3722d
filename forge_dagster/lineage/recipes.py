"""How a table was made. Each state keeps its recipe, so lineage and traces need no old code."""

from typing import Annotated, Any

from pydantic import ConfigDict, Field, TypeAdapter

from forge_dagster.core.tables import TableState
from forge_dagster.ingest.recipes import LookupRecipe, SourceRecipe
from forge_dagster.ontology.model import TypeModel
from forge_dagster.ontology.published import is_object_state
from forge_dagster.pipeline.recipe import SqlRecipe
from forge_dagster.transforms.python_recipe import PythonRecipe

Recipe = SourceRecipe | LookupRecipe | SqlRecipe | PythonRecipe | TypeModel
_OF_DATASET: TypeAdapter[Any] = TypeAdapter(
    Annotated[SourceRecipe | LookupRecipe | SqlRecipe | PythonRecipe, Field(discriminator="kind")],
    config=ConfigDict(defer_build=True),
)


def recipe_of(state: TableState) -> Recipe | None:
    """A raw table has none, and a history goes by that of its source."""
    if is_object_state(state):
        return TypeModel.model_validate(state.notes["model"])
    return _OF_DATASET.validate_python(state.notes["recipe"]) if "recipe" in state.notes else None
