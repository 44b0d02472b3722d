"""The recipe of a Python transform."""

from typing import Literal

from forge_dagster.pipeline.recipe import DatasetRecipe


class PythonRecipe(DatasetRecipe):
    """`lineage` holds the table and column of each declared origin."""

    kind: Literal["python"]
    inputs: tuple[str, ...]
    lineage: dict[str, tuple[tuple[str, str], ...]]
    per: Literal["row"] | tuple[str, ...] | None
