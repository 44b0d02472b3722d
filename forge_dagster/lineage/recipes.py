"""Reads back the recipe that a state stores, whichever kind of step wrote it."""

from typing import Annotated

from pydantic import ConfigDict, Field, TypeAdapter

from forge_dagster.core.tables import TableState
from forge_dagster.ingest.recipes import LookupRecipe, SourceRecipe
from forge_dagster.ontology.model import TypeModel
from forge_dagster.ontology.published import is_object_state
from forge_dagster.pipeline.recipe import SqlRecipe
from forge_dagster.transforms.python_recipe import PythonRecipe

Recipe = SourceRecipe | LookupRecipe | SqlRecipe | PythonRecipe | TypeModel
_DATASET_RECIPE: TypeAdapter[Recipe] = TypeAdapter(
    Annotated[SourceRecipe | LookupRecipe | SqlRecipe | PythonRecipe, Field(discriminator="kind")],
    config=ConfigDict(defer_build=True),
)


def recipe_of(state: TableState) -> Recipe | None:
    """Return the recipe by which a state was made. Raw tables and histories store none."""
    if is_object_state(state):
        return TypeModel.model_validate(state.notes["model"])
    if "recipe" in state.notes:
        return _DATASET_RECIPE.validate_python(state.notes["recipe"])
    return None
