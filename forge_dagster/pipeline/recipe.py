"""A recipe records how a table was made. Each state keeps its own, so lineage and traces need no old code.

Recipes are stored as JSON in a state's notes, so their field names are part of the store's format.
"""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from forge_dagster.core.tables import TableState


class DatasetRecipe(BaseModel):
    """The base of the recipes of sources, lookup tables and transforms."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    #: The markings that the dataset declares, by column.
    markings: dict[str, tuple[str, ...]] = {}
    #: The markings that each column does not inherit.
    unmark: dict[str, tuple[str, ...]] = {}

    def attach_to(self, state: TableState) -> TableState:
        """Return the state with this recipe in its notes."""
        return state.with_notes({**state.notes, "recipe": self.model_dump(mode="json", exclude_defaults=True)})


class SqlRecipe(DatasetRecipe):
    """The recipe of a table that is the result of one query, with its parameters filled in."""

    kind: Literal["sql"]
    query: str
    inputs: tuple[str, ...]
