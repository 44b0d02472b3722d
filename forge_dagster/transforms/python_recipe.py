"""What a Python transform's table records about how it was made, for lineage and traces."""

from typing import Literal

from forge_dagster.pipeline.recipe import DatasetRecipe


class PythonRecipe(DatasetRecipe):
    """The arguments of `@transform`, with table names resolved. The names of the fields are stored."""

    kind: Literal["python"]
    inputs: tuple[str, ...]
    #: For each output column, the table and column of each input column whose values flow into it.
    lineage: dict[str, tuple[tuple[str, str], ...]]
    per: Literal["row"] | tuple[str, ...] | None
