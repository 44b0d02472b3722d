"""Adds a FORGE project to an existing Dagster project."""

from typing import Any

import dagster as dg
from dagster_duckdb import DuckDBResource
from pydantic import Field

from forge_dagster.dagster.definitions import load_definitions


class ForgeProjectComponent(dg.Component, dg.Model, dg.Resolvable):
    """A FORGE project's assets, checks and sensor, and the resource `forge` to read them with."""

    project: str = Field(description="The folder of forge.yaml: absolute, or relative to this defs.yaml.")
    duckdb: dict[str, Any] = Field(default={}, description="DuckDB settings, such as memory_limit and threads.")
    branch: str | None = Field(default=None, description="The data branch: main for production. By default Git's.")

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        folder = context.path if context.path.is_dir() else context.path.parent
        duckdb = DuckDBResource(database=":memory:", connection_config=self.duckdb)
        return load_definitions(folder / self.project, duckdb=duckdb, branch=self.branch)
