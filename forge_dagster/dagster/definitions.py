"""Puts a FORGE project's assets, jobs, sensors and resources together as Dagster definitions."""

from os import PathLike
from typing import Any

import dagster as dg
from dagster_duckdb import DuckDBResource

from forge_dagster.core.errors import ErrorCode, InvalidError
from forge_dagster.dagster.actions import action_job, outbox_sensor
from forge_dagster.dagster.assets import DUCKDB_RESOURCE, build_job, forge_assets
from forge_dagster.dagster.resource import ForgeResource
from forge_dagster.dagster.schedules import fetch_schedules
from forge_dagster.dagster.sensor import forge_sensor
from forge_dagster.project import Project


def load_definitions(
    root: str | PathLike[str] = ".", *, duckdb: DuckDBResource | None = None, branch: str | None = None
) -> dg.Definitions:
    """Return the project's assets and checks, their jobs, schedules and sensors, and the resource `forge`.

    Args:
        root: The folder of forge.yaml.
        duckdb: The connection to compute on. Its `connection_config` wins over `engine` in forge.yaml.
        branch: The data branch. By default it follows Git's branch, so pass `main` to deploy from a detached HEAD.
    """
    project = Project.open(root, branch=branch)
    if duckdb is not None and duckdb.database != ":memory:":
        raise InvalidError(
            "FORGE keeps its tables in Iceberg, not in a DuckDB file.",
            hint='Set database=":memory:".',
            code=ErrorCode.INVALID_SETTING,
            fields={"setting": "database"},
        )
    compiled = project._workspace.compile()
    resources = {
        "forge": ForgeResource(project_dir=str(project.root), branch=branch),
        DUCKDB_RESOURCE: duckdb or DuckDBResource(database=":memory:"),
    }
    if not compiled.steps:
        return dg.Definitions(resources=resources)

    assets = forge_assets(project, compiled)
    actions = compiled.consumers.actions.values()
    jobs: list[Any] = [build_job(project)]
    if assets.check_keys:
        checks_job = dg.define_asset_job(
            "forge_checks",
            dg.AssetSelection.checks(*assets.check_keys),
            description="Checks the published data, without building.",
            executor_def=dg.in_process_executor,
        )
        jobs.append(checks_job)
    jobs += [action_job(project, action) for action in actions]
    sensors = [forge_sensor(project, compiled, assets)]
    if any(action.spec.notify for action in actions):
        sensors.append(outbox_sensor(project))
    schedules = list(fetch_schedules(compiled))
    return dg.Definitions(assets=[assets], jobs=jobs, schedules=schedules, sensors=sensors, resources=resources)
