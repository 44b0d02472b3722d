"""Starts a run for what is stale, and shows the builds that ran outside this Dagster's assets."""

import time
from collections.abc import Mapping

import dagster as dg

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.build.runner import BuildRequest
from forge_dagster.build.workspace import Workspace
from forge_dagster.core.digest import digest
from forge_dagster.core.errors import ForgeError
from forge_dagster.core.table_names import is_private
from forge_dagster.core.wording import format_list
from forge_dagster.dagster.assets import DUCKDB_RESOURCE, WHOLE_PROJECT_TAG, fail_on_errors, open_build
from forge_dagster.dagster.backlog import BacklogBatch
from forge_dagster.dagster.names import asset_key, check_keys
from forge_dagster.pipeline.manifest import Manifest, Node
from forge_dagster.pipeline.staleness import RETRY_AFTER, NodeStatus, attempt_digest, compute_statuses
from forge_dagster.project import Project
from forge_dagster.store.ledger.ledger import Head
from forge_dagster.store.records import now

NAME = "forge_sensor"
_UNDER_WAY = [dg.DagsterRunStatus.QUEUED, dg.DagsterRunStatus.NOT_STARTED, dg.DagsterRunStatus.STARTING]


def build_job(project: Project) -> dg.JobDefinition:
    @dg.op(name="forge_build_project", required_resource_keys={DUCKDB_RESOURCE})
    def build_project(context: dg.OpExecutionContext) -> None:
        with open_build(project, BuildRequest(), context, dagster_run=None) as build:
            entries = list(build.entries())
        if aborted := [f"{entry.dataset}: {entry.error}" for entry in entries if any(c.aborts for c in entry.checks)]:
            raise dg.Failure("\n".join(aborted))
        fail_on_errors(entries)

    @dg.job(name="forge_build", executor_def=dg.in_process_executor)
    def forge_build() -> None:
        """Builds everything that is stale, with no partitions to choose."""
        build_project()

    return forge_build


def forge_sensor(project: Project, loaded: CompiledProject, assets: dg.AssetsDefinition) -> dg.SensorDefinition:
    """`loaded` is the plan that Dagster's asset graph shows."""
    branch = project._workspace.store.branch

    @dg.sensor(
        name=NAME,
        asset_selection=dg.AssetSelection.assets(assets),
        minimum_interval_seconds=10,
        default_status=dg.DefaultSensorStatus.RUNNING,
        description="Builds what new files and changed code have made stale.",
    )
    def sense(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        started, workspace = time.monotonic(), project._workspace
        if workspace.store.branch != branch:
            return dg.SensorResult(skip_reason="Git is on another branch now. Reload the definitions to build that.")
        starting = dg.RunsFilter(statuses=_UNDER_WAY, tags={"dagster/sensor_name": NAME})
        if workspace.store.is_locked() or context.instance.get_run_ids(starting, limit=1):
            return dg.SensorResult(skip_reason="A build is under way.")
        head = workspace.head()
        decision = _decide(context, workspace, loaded, head)
        report = BacklogBatch(context, workspace.store, loaded, head, started)
        report.collect()
        if isinstance(decision, dg.RunRequest):
            return dg.SensorResult([decision], asset_events=report.events, cursor=str(report.cursor))
        reason = f"{decision} Earlier builds are still being reported." if report.has_more else decision
        return dg.SensorResult(skip_reason=reason, asset_events=report.events, cursor=str(report.cursor))

    return sense


def _decide(
    context: dg.SensorEvaluationContext, workspace: Workspace, loaded: CompiledProject, head: Head
) -> dg.RunRequest | str:
    """The run that is due, or the reason why there is none."""
    try:
        manifest = workspace.manifest()
    except ForgeError as error:
        context.log.error(str(error))
        return f"The project is invalid. {error}"
    pending = workspace.pending_files(manifest)
    statuses = compute_statuses(manifest, head, pending)
    due = [node_status for node_status in statuses.values() if node_status.status in ("stale", "unchecked")]
    # A data branch's catalog is only made when it is asked for.
    behind = sorted(workspace.store.tables_behind(head)) if workspace.is_production else []
    if not due and not behind:
        return _idle(statuses)
    # Dagster starts one run for a key, so a run that dies without a trace in the ledger is not repeated.
    # A failed Iceberg commit leaves no entry there either, so while a table is behind, the key changes with time.
    first_run = workspace.store.ledger.first_run_id()
    period = [int(now().timestamp() // RETRY_AFTER.total_seconds())] if behind else []
    if not due:
        owners = [node for node in manifest.nodes.values() if not set(behind).isdisjoint(node.tables)]
        due = [NodeStatus(node, "stale") for node in owners]
        return _request(digest(first_run, behind, *period), due, manifest, loaded.manifest)
    attempts = [(s.node.name, s.reason, attempt_digest(s.node, head, pending.get(s.node.name, ()))) for s in due]
    return _request(digest(f"{head.entry} {first_run}", attempts, *period), due, manifest, loaded.manifest)


def _request(key: str, due: list[NodeStatus], manifest: Manifest, loaded: Manifest) -> dg.RunRequest:
    """A run can only select what Dagster has loaded. For anything else it gets the tag that widens it."""

    def is_loaded(node: Node) -> bool:
        return node.name in loaded.nodes and check_keys(node) == check_keys(loaded.nodes[node.name])

    due = [node_status for node_status in due if node_status.node.kind != "records"]
    known = [node_status for node_status in due if is_loaded(node_status.node)]
    assets = [asset_key(s.node.name) for s in known if s.status == "stale" or not s.node.checks]
    checks = [check for node_status in known for check in check_keys(node_status.node)]
    if not known:
        shown = [name for name in loaded.nodes if not is_private(name)]
        assets = [asset_key(next((name for name in manifest.nodes if name in shown), shown[0]))]
    tags = {WHOLE_PROJECT_TAG: "true"} if len(known) < max(len(due), 1) else {}
    return dg.RunRequest(run_key=key, asset_selection=assets, asset_check_keys=checks, tags=tags)


def _idle(statuses: Mapping[str, NodeStatus]) -> str:
    stuck = dict.fromkeys(s.node.dataset for s in statuses.values() if s.status != "current")
    return f"Waiting for a change that mends {format_list(stuck)}." if stuck else "Everything is current."
