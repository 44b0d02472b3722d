"""Starts a run for what is stale, and shows the builds that ran outside this Dagster's assets."""

import time
from collections.abc import Mapping

import dagster as dg

from forge_dagster.compiler.plan import Plan
from forge_dagster.dagster.assets import COMPUTE, WHOLE, building, fail_on_errors
from forge_dagster.dagster.backlog import Report
from forge_dagster.dagster.names import asset_key, check_keys
from forge_dagster.digest import digest
from forge_dagster.errors import ForgeError, listed
from forge_dagster.plan.outline import Node, Outline
from forge_dagster.plan.staleness import RETRY_AFTER, Standing, attempt, survey
from forge_dagster.project import Project
from forge_dagster.run.build import Request
from forge_dagster.run.workspace import Workspace
from forge_dagster.store.ledger import Head
from forge_dagster.store.records import now
from forge_dagster.tables import is_private

NAME = "forge_sensor"
_UNDER_WAY = [dg.DagsterRunStatus.QUEUED, dg.DagsterRunStatus.NOT_STARTED, dg.DagsterRunStatus.STARTING]


def build_job(project: Project) -> dg.JobDefinition:
    @dg.op(name="forge_build_project", required_resource_keys={COMPUTE})
    def build_project(context: dg.OpExecutionContext) -> None:
        with building(project, Request(), context, dagster_run=None) as build:
            entries = list(build.entries())
        if aborted := [f"{entry.dataset}: {entry.error}" for entry in entries if any(c.aborts for c in entry.checks)]:
            raise dg.Failure("\n".join(aborted))
        fail_on_errors(entries)

    @dg.job(name="forge_build", executor_def=dg.in_process_executor)
    def forge_build() -> None:
        """Builds everything that is stale, with no partitions to choose."""
        build_project()

    return forge_build


def forge_sensor(project: Project, loaded: Plan, assets: dg.AssetsDefinition) -> dg.SensorDefinition:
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
        if workspace.store.busy() or context.instance.get_run_ids(starting, limit=1):
            return dg.SensorResult(skip_reason="A build is under way.")
        head = workspace.head()
        decision = _decide(context, workspace, loaded, head)
        report = Report(context, workspace.store, loaded, head, started)
        report.collect()
        if isinstance(decision, dg.RunRequest):
            return dg.SensorResult([decision], asset_events=report.events, cursor=str(report.cursor))
        reason = f"{decision} Earlier builds are still being reported." if report.has_more else decision
        return dg.SensorResult(skip_reason=reason, asset_events=report.events, cursor=str(report.cursor))

    return sense


def _decide(context: dg.SensorEvaluationContext, workspace: Workspace, loaded: Plan, head: Head) -> dg.RunRequest | str:
    """The run that is due, or the reason why there is none."""
    try:
        outline = workspace.outline()
    except ForgeError as error:
        context.log.error(str(error))
        return f"The project is invalid. {error}"
    pending = workspace.pending(outline)
    standings = survey(outline, head, pending)
    due = [standing for standing in standings.values() if standing.status in ("stale", "unchecked")]
    # A data branch's catalog is only made when it is asked for.
    behind = sorted(workspace.store.tables_behind(head)) if workspace.is_production else []
    if not due and not behind:
        return _idle(standings)
    # Dagster starts one run for a key, so a run that dies without a trace in the ledger is not repeated.
    # A failed Iceberg commit leaves no entry there either, so while a table is behind, the key changes with time.
    first_run = workspace.store.ledger.first_run()
    period = [int(now().timestamp() // RETRY_AFTER.total_seconds())] if behind else []
    if not due:
        owners = [node for node in outline.nodes.values() if not set(behind).isdisjoint(node.tables)]
        due = [Standing(node, "stale") for node in owners]
        return _request(digest(first_run, behind, *period), due, outline, loaded.outline)
    attempts = [(s.node.name, s.reason, attempt(s.node, head, pending.get(s.node.name, ()))) for s in due]
    return _request(digest(f"{head.entry} {first_run}", attempts, *period), due, outline, loaded.outline)


def _request(key: str, due: list[Standing], outline: Outline, loaded: Outline) -> dg.RunRequest:
    """A run can only select what Dagster has loaded. For anything else it gets the tag that widens it."""

    def is_loaded(node: Node) -> bool:
        return node.name in loaded.nodes and check_keys(node) == check_keys(loaded.nodes[node.name])

    due = [standing for standing in due if standing.node.kind != "records"]
    known = [standing for standing in due if is_loaded(standing.node)]
    assets = [asset_key(s.node.name) for s in known if s.status == "stale" or not s.node.checks]
    checks = [check for standing in known for check in check_keys(standing.node)]
    if not known:
        shown = [name for name in loaded.nodes if not is_private(name)]
        assets = [asset_key(next((name for name in outline.nodes if name in shown), shown[0]))]
    tags = {WHOLE: "true"} if len(known) < max(len(due), 1) else {}
    return dg.RunRequest(run_key=key, asset_selection=assets, asset_check_keys=checks, tags=tags)


def _idle(standings: Mapping[str, Standing]) -> str:
    stuck = dict.fromkeys(s.node.dataset for s in standings.values() if s.status != "current")
    return f"Waiting for a change that mends {listed(stuck)}." if stuck else "Everything is current."
