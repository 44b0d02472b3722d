"""The recipes of sources and lookup tables."""

from collections.abc import Mapping
from typing import Literal

from forge_dagster.config.read_settings import ReadSettings
from forge_dagster.ingest.queries import SourceQueries
from forge_dagster.ingest.spec import Source
from forge_dagster.pipeline.recipe import DatasetRecipe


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
