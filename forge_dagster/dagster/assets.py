"""Runs FORGE's build as one subsettable multi-asset, which is fifty times faster than a step for each asset."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import dagster as dg

from forge_dagster.compiler.plan import Plan
from forge_dagster.dagster import events
from forge_dagster.dagster.specs import asset_key, asset_spec, check_keys, check_specs
from forge_dagster.errors import ForgeError
from forge_dagster.run.build import Build, Host, Request
from forge_dagster.run.workspace import Workspace
from forge_dagster.store.records import Entry

#: The key of the `DuckDBResource` that FORGE computes on.
COMPUTE = "forge_duckdb"


@contextmanager
def building(root: Path, request: Request, context: Any, dagster_run: str | None) -> Iterator[Build]:
    """A build on the run's `DuckDBResource`, whose mistakes show as messages."""
    duckdb = getattr(context.resources, COMPUTE)
    try:
        with duckdb.get_connection() as connection, closing(connection):
            host = Host(context.log.info, dagster_run, connection, duckdb.connection_config)
            with Build(Workspace(root), request, host) as build:
                yield build
    except ForgeError as error:
        raise dg.Failure(str(error), allow_retries=False) from None


def fail_on_errors(entries: list[Entry]) -> None:
    """An abort is told by its red check. Anything else that went wrong has to fail the run."""
    unexplained = [e for e in entries if e.status == "failed" and not any(check.aborts for check in e.checks)]
    if not any(entry.status == "failed" for entry in entries):
        unexplained = [entry for entry in entries if entry.status == "blocked"]
    if unexplained:
        lines = (f"{entry.dataset.removeprefix('raw.')}: {entry.error or entry.reason}" for entry in unexplained)
        raise dg.Failure("\n".join(dict.fromkeys(lines)))


def forge_assets(root: Path, plan: Plan) -> dg.AssetsDefinition:
    nodes = list(plan.outline.nodes.values())

    @dg.multi_asset(
        name="forge",
        specs=[asset_spec(root, plan, node) for node in nodes],
        check_specs=[spec for node in nodes for spec in check_specs(plan, node)],
        can_subset=True,
        required_resource_keys={COMPUTE},
    )
    def run(context: dg.AssetExecutionContext) -> Iterator[Any]:
        selected, selected_checks = context.selected_asset_keys, context.selected_asset_check_keys
        names = [node.name for node in nodes if asset_key(node.name) in selected]
        checked = [node.name for node in nodes if not selected_checks.isdisjoint(check_keys(node))]
        entries: dict[str, Entry] = {}
        with building(root, Request(names, upstream=False, check=checked), context, context.run.run_id) as build:
            for entry in build.entries():
                first = entry.dataset not in entries
                entries[entry.dataset] = entry
                _log(context, entry)
                if first and entry.dataset in names and entry.in_force and _is_news(context, build, entry):
                    state = build.head.states[entry.dataset]
                    yield dg.MaterializeResult(
                        asset_key=asset_key(entry.dataset),
                        metadata=events.metadata(build.run, entry, state),
                        data_version=dg.DataVersion(state.version),
                    )
        for name, entry in entries.items():
            published = build.head.in_force.get(name)
            for check in entry.checks or (published.checks if published else ()):
                if dg.AssetCheckKey(asset_key(name), check.name) in selected_checks:
                    yield dg.AssetCheckResult(**events.verdict(entry, check))
        fail_on_errors(list(entries.values()))

    return run


def _log(context: dg.AssetExecutionContext, entry: Entry) -> None:
    context.log.info(f"{entry.dataset}: {entry.status} ({entry.reason})")
    for warning in entry.warnings:
        context.log.warning(f"{entry.dataset}: {warning}")
    if entry.error:
        context.log.error(f"{entry.dataset}: {entry.error}")


def _is_news(context: dg.AssetExecutionContext, build: Build, entry: Entry) -> bool:
    """A current dataset is skipped, unless Dagster has not seen its state or would skip a user's asset with it."""
    if entry.status == "built" or not events.is_shown(
        context.instance, entry.dataset, build.head.states[entry.dataset]
    ):
        return True
    layer = context.job_def.asset_layer
    waiting = layer.get(asset_key(entry.dataset)).child_keys & set(layer.executable_asset_keys)
    return entry.status == "current" and not waiting <= context.selected_asset_keys
