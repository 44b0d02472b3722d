"""Runs a FORGE build inside a Dagster run.

All assets share one op, of which a run may select any part. An op for each asset would start a process for each.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import dagster as dg

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.build.page_paths import dagster_name
from forge_dagster.build.reports import SourceFetch
from forge_dagster.build.runner import Build, BuildHost, BuildRequest
from forge_dagster.core.errors import ForgeError
from forge_dagster.core.table_names import TableName, is_private
from forge_dagster.core.wording import pluralize
from forge_dagster.dagster.events import DatasetEvents, check_result_arguments, describe_reason
from forge_dagster.dagster.names import asset_key, check_keys
from forge_dagster.dagster.specs import asset_spec, check_specs
from forge_dagster.project import Project
from forge_dagster.store.records import Entry

#: The key of the `DuckDBResource` that FORGE computes on.
DUCKDB_RESOURCE = "forge_duckdb"
#: The sensor whose runs build what is stale. Unlike all others, they fetch no source.
SENSOR_NAME = "forge_sensor"
#: A run with this tag builds the whole project, including datasets that Dagster has not loaded yet.
WHOLE_PROJECT_TAG = "forge/whole"
#: Dagster's `add_asset_metadata` lists all of the run's partitions on each call. Past this many, that is too slow.
LONG_RANGE = 500


def forge_assets(project: Project, compiled: CompiledProject) -> dg.AssetsDefinition:
    """Return all datasets as assets, and their expectations as asset checks.

    The op is wired by hand, without the inputs that `@multi_asset` would give it for its own assets. With those,
    Dagster cannot run assets with different partitions in one step, nor any of them without naming a partition.
    """
    branch = project._workspace.store.branch
    assets, checks = {}, {}
    for node in compiled.manifest.nodes.values():
        if node.is_private:
            continue
        assets[_output_name(node.name)] = asset_spec(branch, compiled, node)
        for check in check_specs(compiled, node):
            checks[_output_name(f"{node.name}: {check.name}")] = check
    outputs = {name: dg.Out(dg.Nothing, is_required=False) for name in assets}
    outputs |= {name: dg.Out(None, is_required=False) for name in checks}

    @dg.op(name="forge", out=outputs, required_resource_keys={DUCKDB_RESOURCE})
    def run(context: dg.AssetExecutionContext) -> Iterator[Any]:
        yield from _AssetRun(project, compiled, context).events()

    return dg.AssetsDefinition(
        node_def=run,
        specs=list(assets.values()),
        keys_by_input_name={},
        keys_by_output_name={name: spec.key for name, spec in assets.items()},
        check_specs_by_output_name=checks,
        can_subset=True,
        backfill_policy=dg.BackfillPolicy.single_run(),
    )


def build_job(project: Project) -> dg.JobDefinition:
    """Return the job `forge_build`. It is no asset job, so the sensor reports its results afterwards."""

    @dg.op(name="forge_build_project", required_resource_keys={DUCKDB_RESOURCE})
    def build_project(context: dg.OpExecutionContext) -> None:
        with _open_build(project, BuildRequest(), context, dagster_run=None) as build:
            entries = list(build.entries())
        _fail_on_errors(entries, shows_checks=False, unfetched={})

    @dg.job(name="forge_build", executor_def=dg.in_process_executor)
    def forge_build() -> None:
        """Builds everything that is stale, with no partitions to choose."""
        build_project()

    return forge_build


def _output_name(name: str) -> str:
    """Return the name of the op's output for an asset or check.

    The added space makes `dagster_name` append a digest, so that no output is one of Dagster's reserved words.
    """
    return dagster_name(f"{name} ")


@contextmanager
def _open_build(project: Project, request: BuildRequest, context: Any, dagster_run: str | None) -> Iterator[Build]:
    """Open a build on the run's `DuckDBResource`.

    `dagster_run` is the id of the run, if that reports the build's check results itself.
    """
    duckdb = getattr(context.resources, DUCKDB_RESOURCE)
    with _failing_the_run():
        with duckdb.get_connection() as connection, closing(connection):
            host = BuildHost(context.log.info, dagster_run, connection, duckdb.connection_config)
            with Build(project._workspace, request, host) as build:
                yield build
        for warning in build.warnings:
            context.log.warning(warning)


@contextmanager
def _failing_the_run() -> Iterator[None]:
    """Let FORGE's errors fail the run with their message, and no retry."""
    try:
        yield
    except ForgeError as error:
        raise dg.Failure(str(error), allow_retries=False) from None


def _was_aborted(entry: Entry) -> bool:
    return any(check.aborts for check in entry.checks)


def _fail_on_errors(entries: Sequence[Entry], *, shows_checks: bool, unfetched: Mapping[str, str]) -> None:
    """Fail the run with a message that names everything that went wrong.

    If the run `shows_checks` and only those failed, Dagster fails it for them. Blocked datasets are only named if no
    dataset failed, since they normally follow from a failure. `unfetched` has the error of each failed fetch.
    """
    failed = [entry for entry in entries if entry.status == "failed"]
    if failed and shows_checks and not unfetched and all(map(_was_aborted, failed)):
        return
    lines = [f"{name}: {error}" for name, error in unfetched.items()]
    for entry in failed or [entry for entry in entries if entry.status == "blocked"]:
        table = TableName.parse(entry.dataset)
        lines.append(f"{table.name if table.is_raw else table}: {entry.error or entry.reason}")
    if lines:
        raise dg.Failure("\n".join(dict.fromkeys(lines)))


@dataclass(frozen=True)
class _AssetRun:
    """One execution of the op, for the assets and checks that the run has selected."""

    project: Project
    compiled: CompiledProject
    context: dg.AssetExecutionContext

    def events(self) -> Iterator[Any]:
        """Build, and yield each dataset's materializations as soon as it is published. Check results come last."""
        context = self.context
        fetched, nodes = self._fetch(), self.compiled.manifest.nodes
        unfetched = {source.name: source.error for source in fetched if source.error}
        selected = [name for name in self._selected_datasets() if nodes[name].dataset not in unfetched]
        if WHOLE_PROJECT_TAG in context.run.tags:
            request, dagster_run = BuildRequest(), None
        else:
            request = BuildRequest(selected, upstream=False, check=self._datasets_with_selected_checks())
            dagster_run = context.run.run_id

        last_entries: dict[str, Entry] = {}
        with _open_build(self.project, request, context, dagster_run) as build:
            for entry in build.entries():
                if is_private(entry.dataset):
                    continue
                self._log(entry)
                if entry.dataset not in last_entries and entry.dataset in selected and entry.in_force:
                    dataset = DatasetEvents(
                        context.instance, build.store, self.compiled, build.head, build.run, entry, is_current=True
                    )
                    was_fetched = any(source.name == entry.dataset for source in fetched)
                    yield from self._materializations(dataset, was_fetched=was_fetched)
                last_entries[entry.dataset] = entry
        shows_checks = True
        for name, entry in last_entries.items():
            results = list(self._check_results(entry, build.head.in_force.get(name)))
            if _was_aborted(entry) and all(result.passed for result in results):
                shows_checks = False
            yield from results
        _fail_on_errors(list(last_entries.values()), shows_checks=shows_checks, unfetched=unfetched)

    def _fetch(self) -> Sequence[SourceFetch]:
        """Fetch the selected sources. A long fetch reports its rows to the run's log."""
        context = self.context
        names = [
            name
            for name, source in self.compiled.config.sources.items()
            if source.is_fetched and asset_key(name) in context.selected_asset_keys
        ]
        if not names or context.run.tags.get("dagster/sensor_name") == SENSOR_NAME:
            return ()
        with _failing_the_run():
            fetched = self.project.fetch(*names, progress=context.log.info).sources
        for source in fetched:
            if source.error:
                context.log.error(f"{source.name}: {source.error}")
            else:
                context.log.info(
                    f"{source.name}: read {pluralize(source.rows_read, 'row')}, and stored {source.rows:,}"
                )
        return fetched

    def _selected_datasets(self) -> list[str]:
        """Return what to build. A source takes in its new files whether or not its raw asset is selected."""
        names = []
        for node in self.compiled.manifest.nodes.values():
            if asset_key(node.name) in self.context.selected_asset_keys:
                if node.helper and not node.private_helper:
                    names.append(node.helper)
                names.append(node.name)
        return names

    def _datasets_with_selected_checks(self) -> list[str]:
        selected = self.context.selected_asset_check_keys
        return [
            node.name for node in self.compiled.manifest.nodes.values() if not selected.isdisjoint(check_keys(node))
        ]

    def _log(self, entry: Entry) -> None:
        log = self.context.log
        log.info(f"{entry.dataset}: {entry.status} ({describe_reason(entry)})")
        for warning in entry.warnings:
            log.warning(f"{entry.dataset}: {warning}")
        if entry.error:
            log.error(f"{entry.dataset}: {entry.error}")

    def _check_results(self, entry: Entry, published: Entry | None) -> Iterator[dg.AssetCheckResult]:
        """Yield the results of an entry's selected checks. If it ran none, those of the published data still hold."""
        checks = entry.checks
        if not checks and published:
            checks = published.checks
        for check in checks:
            if dg.AssetCheckKey(asset_key(entry.dataset), check.name) in self.context.selected_asset_check_keys:
                yield dg.AssetCheckResult(**check_result_arguments(entry, check))

    def _materializations(self, dataset: DatasetEvents, *, was_fetched: bool) -> Iterator[Any]:
        """Yield the events for a dataset that the run has built or found current.

        A current dataset is skipped, unless the run asks for partitions of it, or something waits for its output:
        a backfill, or one of the user's own assets. A source that `was_fetched` is reported even if nothing was new,
        since that ends the red of an earlier failure.
        """
        context, status = self.context, dataset.entry.status
        key = asset_key(dataset.entry.dataset)
        if key not in context.selected_asset_keys:
            if dataset.is_unreported:
                yield from dataset.events()
            return

        requested = self._requested_partitions(key)
        has_waiting_assets = self._has_waiting_assets(key)
        is_awaited = was_fetched or requested or has_waiting_assets or "dagster/backfill" in context.run.tags
        if not (status == "built" or dataset.is_unreported or (status == "current" and is_awaited)):
            return

        yield from dataset.changed_partition_events(skip=set(requested))
        if len(requested) > LONG_RANGE and not has_waiting_assets:
            # The output is left out, since no step waits for it and Dagster would make these events a second time.
            yield from dataset.range_events(requested)
            return
        for partition in requested:
            # Dagster makes an event for each of these, in this order.
            metadata = dataset.partition_metadata(partition, is_last=partition == requested[-1])
            context.add_asset_metadata(metadata, asset_key=key, partition_key=partition)
        yield dg.MaterializeResult(
            asset_key=key,
            metadata=None if requested else dataset.metadata,
            data_version=dg.DataVersion(dataset.state.version),
        )

    def _requested_partitions(self, key: dg.AssetKey) -> Sequence[str]:
        context = self.context
        is_partitioned_run = context.has_partition_key or context.has_partition_key_range
        if is_partitioned_run and context.job_def.asset_layer.get(key).partitions_def:
            return list(context.partition_keys)
        return []

    def _has_waiting_assets(self, key: dg.AssetKey) -> bool:
        """Return whether another op of this run depends on the asset."""
        layer = self.context.job_def.asset_layer
        children_in_run = layer.get(key).child_keys & set(layer.executable_asset_keys)
        return bool(children_in_run - self.context.selected_asset_keys)
