"""Runs FORGE's build as one subsettable step. A step for each asset would start a process for each."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import dagster as dg

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.build.page_paths import dagster_name
from forge_dagster.build.runner import Build, BuildHost, BuildRequest
from forge_dagster.core.errors import ForgeError
from forge_dagster.core.table_names import is_private
from forge_dagster.dagster.events import DatasetEvents, check_result_arguments
from forge_dagster.dagster.names import asset_key, check_keys
from forge_dagster.dagster.specs import asset_spec, check_specs
from forge_dagster.project import Project
from forge_dagster.store.records import Entry

#: The key of the `DuckDBResource` that FORGE computes on.
DUCKDB_RESOURCE = "forge_duckdb"
#: A run with this tag builds the whole project, including what Dagster's asset graph lacks so far.
WHOLE_PROJECT_TAG = "forge/whole"
#: Dagster's `add_asset_metadata` lists all of the run's partitions on each call. Past this many, that is too slow.
LONG_RANGE = 500
T = TypeVar("T")


@contextmanager
def open_build(project: Project, request: BuildRequest, context: Any, dagster_run: str | None) -> Iterator[Build]:
    """A build on the run's `DuckDBResource`, whose mistakes show as messages."""
    duckdb = getattr(context.resources, DUCKDB_RESOURCE)
    try:
        with duckdb.get_connection() as connection, closing(connection):
            host = BuildHost(context.log.info, dagster_run, connection, duckdb.connection_config)
            with Build(project._workspace, request, host) as build:
                yield build
        for warning in build.warnings:
            context.log.warning(warning)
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


def forge_assets(project: Project, compiled: CompiledProject) -> dg.AssetsDefinition:
    """The op is wired by hand, without the inputs that `@multi_asset` gives it for its own assets.

    With those, Dagster cannot run assets of different partitions in one step, nor any of them without a partition.
    """
    nodes = [node for node in compiled.manifest.nodes.values() if node.kind != "records"]
    branch = project._workspace.store.branch
    assets = _by_output([(node.name, asset_spec(branch, compiled, node)) for node in nodes])
    checks = _by_output([(f"{node.name}: {spec.name}", spec) for node in nodes for spec in check_specs(compiled, node)])
    outputs = {name: dg.Out(dg.Nothing if name in assets else None, is_required=False) for name in assets | checks}

    @dg.op(name="forge", out=outputs, required_resource_keys={DUCKDB_RESOURCE})
    def run(context: dg.AssetExecutionContext) -> Iterator[Any]:
        yield from _Step(project, compiled, context).events()

    return dg.AssetsDefinition(
        node_def=run,
        specs=list(assets.values()),
        keys_by_input_name={},
        keys_by_output_name={name: spec.key for name, spec in assets.items()},
        check_specs_by_output_name=checks,
        can_subset=True,
        backfill_policy=dg.BackfillPolicy.single_run(),
    )


def _by_output(specs: list[tuple[str, T]]) -> dict[str, T]:
    """The suffix keeps names apart that differ only in what Dagster does not take, and from its reserved words."""
    return {dagster_name(f"{name} "): spec for name, spec in specs}


@dataclass(frozen=True)
class _Step:
    project: Project
    compiled: CompiledProject
    context: dg.AssetExecutionContext

    def events(self) -> Iterator[Any]:
        context, nodes = self.context, self.compiled.manifest.nodes.values()
        selected_checks = context.selected_asset_check_keys
        selected = [node for node in nodes if asset_key(node.name) in context.selected_asset_keys]
        # A source takes in its new files whether or not its raw asset is selected.
        names = [name for node in selected for name in (*(node.inputs if node.kind == "source" else ()), node.name)]
        checked = [node.name for node in nodes if not selected_checks.isdisjoint(check_keys(node))]
        whole = WHOLE_PROJECT_TAG in context.run.tags
        request = BuildRequest() if whole else BuildRequest(names, upstream=False, check=checked)
        entries: dict[str, Entry] = {}
        with open_build(self.project, request, context, None if whole else context.run.run_id) as build:
            for entry in build.entries():
                if is_private(entry.dataset):
                    continue
                self._log(entry)
                if entry.dataset not in entries and entry.dataset in names and entry.in_force:
                    yield from self._materialized(
                        DatasetEvents(context.instance, build.store, self.compiled, build.head, build.run, entry)
                    )
                entries[entry.dataset] = entry
        for name, entry in entries.items():
            published = build.head.in_force.get(name)
            for check in entry.checks or (published.checks if published else ()):
                if dg.AssetCheckKey(asset_key(name), check.name) in selected_checks:
                    yield dg.AssetCheckResult(**check_result_arguments(entry, check))
        fail_on_errors(list(entries.values()))

    def _log(self, entry: Entry) -> None:
        log = self.context.log
        log.info(f"{entry.dataset}: {entry.status} ({entry.reason})")
        for warning in entry.warnings:
            log.warning(f"{entry.dataset}: {warning}")
        if entry.error:
            log.error(f"{entry.dataset}: {entry.error}")

    def _materialized(self, publication: DatasetEvents) -> Iterator[Any]:
        """A current dataset is skipped, unless partitions of it are asked for, or a backfill or user's asset waits."""
        context, entry = self.context, publication.entry
        key = asset_key(entry.dataset)
        if key not in context.selected_asset_keys:
            yield from publication.events() if publication.is_unreported else ()
            return
        layer = context.job_def.asset_layer
        in_partitioned_run = context.has_partition_key or context.has_partition_key_range
        asked = context.partition_keys if in_partitioned_run and layer.get(key).partitions_def else []
        below = (layer.get(key).child_keys & set(layer.executable_asset_keys)) - context.selected_asset_keys
        waiting = below or "dagster/backfill" in context.run.tags
        if not (
            entry.status == "built" or publication.is_unreported or (entry.status == "current" and (asked or waiting))
        ):
            return
        yield from publication.changed_partition_events(but=set(asked))
        if len(asked) > LONG_RANGE and not below:
            # The output is left out, since no step waits for it and Dagster would make these events a second time.
            yield from publication.range_events(asked)
            return
        for partition in asked:
            # Dagster makes an event for each of these, in this order.
            own = publication.partition_metadata(partition, is_last=partition == asked[-1])
            context.add_asset_metadata(own, asset_key=key, partition_key=partition)
        metadata = None if asked else publication.metadata
        yield dg.MaterializeResult(
            asset_key=key, metadata=metadata, data_version=dg.DataVersion(publication.state.version)
        )
