"""The recipes of sources and lookup tables: what their states record about how they were made."""

from collections.abc import Mapping
from typing import Literal

from forge_dagster.config.read_settings import ReadSettings
from forge_dagster.ingest.queries import SourceQueries
from forge_dagster.ingest.spec import Source
from forge_dagster.pipeline.recipe import DatasetRecipe


class SourceRecipe(DatasetRecipe):
    """A source's declaration, from which its rows and history can be computed again."""

    kind: Literal["source"]
    source: Source
    #: The SQL of `deleted_when`.
    deleted: str | None

    def queries(self, columns: Mapping[str, str]) -> SourceQueries:
        return SourceQueries(self.source, self.deleted, columns)


class LookupRecipe(DatasetRecipe):
    """A lookup table's file and the settings that it was read with."""

    kind: Literal["lookup"]
    file: str
    #: The digest under which the raw zone keeps the file's bytes.
    sha256: str
    read: ReadSettings | None
    columns: dict[str, str]
