"""The sensor. It requests a run for whatever is stale, and reports the builds that ran outside Dagster's assets."""

import time
from collections.abc import Mapping, Sequence

import dagster as dg

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.build.workspace import Workspace
from forge_dagster.core.digest import digest
from forge_dagster.core.errors import ForgeError
from forge_dagster.core.wording import format_list
from forge_dagster.dagster.assets import SENSOR_NAME, WHOLE_PROJECT_TAG
from forge_dagster.dagster.backlog import BacklogBatch
from forge_dagster.dagster.names import asset_key, check_keys
from forge_dagster.dagster.reloading import Reloader
from forge_dagster.pipeline.landing_file import LandingFile
from forge_dagster.pipeline.manifest import Manifest, Node
from forge_dagster.pipeline.staleness import RETRY_AFTER, NodeStatus, attempt_digest, compute_statuses
from forge_dagster.project import Project
from forge_dagster.store.ledger.ledger import Head
from forge_dagster.store.records import now

#: A run in one of these states does not hold the build lock yet.
_ABOUT_TO_START = [dg.DagsterRunStatus.QUEUED, dg.DagsterRunStatus.NOT_STARTED, dg.DagsterRunStatus.STARTING]


def forge_sensor(project: Project, loaded: CompiledProject, assets: dg.AssetsDefinition) -> dg.SensorDefinition:
    """Return the sensor. `loaded` is the project as Dagster's asset graph shows it, which may be out of date."""
    loaded_branch = project._workspace.store.branch
    reloader = Reloader(loaded.manifest)

    @dg.sensor(
        name=SENSOR_NAME,
        asset_selection=dg.AssetSelection.assets(assets),
        minimum_interval_seconds=10,
        default_status=dg.DefaultSensorStatus.RUNNING,
        description="Builds what new files and changed code have made stale.",
    )
    def tick(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        started = time.monotonic()
        workspace = project._workspace
        if workspace.store.branch != loaded_branch:
            return dg.SensorResult(skip_reason="Git is on another branch now. Reload the definitions to build that.")
        starting_runs = dg.RunsFilter(statuses=_ABOUT_TO_START, tags={"dagster/sensor_name": SENSOR_NAME})
        if workspace.store.is_locked() or context.instance.get_run_ids(starting_runs, limit=1):
            return dg.SensorResult(skip_reason="A build is under way.")

        try:
            manifest = workspace.manifest()
        except ForgeError as error:
            raise dg.Failure(f"Nothing is built while the project is invalid. {error}") from None
        if reloader.reload_if_changed(context, manifest):
            return dg.SensorResult(skip_reason="The project has changed, so its definitions were reloaded.")

        head = workspace.head()
        pending = workspace.pending_files(manifest)
        statuses = compute_statuses(manifest, head, pending)
        outcome = _request_or_skip(workspace, manifest, loaded.manifest, head, pending, statuses)
        current = {name for name, status in statuses.items() if status.status in ("current", "unchecked")}
        backlog = BacklogBatch(context, workspace.store, loaded, head, current, started)
        backlog.collect()
        if isinstance(outcome, dg.RunRequest):
            return dg.SensorResult([outcome], asset_events=backlog.events, cursor=str(backlog.cursor))
        if backlog.has_more:
            outcome += " Earlier builds are still being reported."
        return dg.SensorResult(skip_reason=outcome, asset_events=backlog.events, cursor=str(backlog.cursor))

    return tick


def _request_or_skip(
    workspace: Workspace,
    manifest: Manifest,
    loaded: Manifest,
    head: Head,
    pending: Mapping[str, Sequence[LandingFile]],
    statuses: Mapping[str, NodeStatus],
) -> dg.RunRequest | str:
    """Return the run that is due, or the reason why none is.

    Dagster starts only one run for a run key. The key is a digest of the work to do, so a run that dies without a
    trace in the ledger is not repeated in a loop.
    """
    due = [status for status in statuses.values() if status.status in ("stale", "unchecked")]
    # A data branch's Iceberg catalog is only made when it is asked for, so it is never behind.
    tables_behind = sorted(workspace.store.tables_behind(head)) if workspace.is_production else []
    if not due and not tables_behind:
        return _idle_message(statuses)

    first_run = workspace.store.ledger.first_run_id()
    # A failed Iceberg commit leaves no ledger entry but has to be retried, so the key then changes with time.
    retry_period = [int(now().timestamp() // RETRY_AFTER.total_seconds())] if tables_behind else []
    if due:
        attempts = [
            (status.node.name, status.reason, attempt_digest(status.node, head, pending.get(status.node.name, ())))
            for status in due
        ]
        run_key = digest(f"{head.entry} {first_run}", attempts, *retry_period)
    else:
        due = [NodeStatus(node, "stale") for node in manifest.nodes.values() if set(node.tables) & set(tables_behind)]
        run_key = digest(first_run, tables_behind, *retry_period)
    return _run_request(run_key, due, manifest, loaded)


def _run_request(run_key: str, due: Sequence[NodeStatus], manifest: Manifest, loaded: Manifest) -> dg.RunRequest:
    """Return the request for a run that builds or checks what is due.

    A run can only select the assets and checks that Dagster has loaded. If anything else is due, the run gets the tag
    that makes it build the whole project.
    """

    def is_loaded(node: Node) -> bool:
        return node.name in loaded.nodes and check_keys(node) == check_keys(loaded.nodes[node.name])

    public = [status for status in due if not status.node.is_private]
    selectable = [status for status in public if is_loaded(status.node)]
    checks = [check for status in selectable for check in check_keys(status.node)]
    if selectable:
        to_build = [status.node for status in selectable if status.status == "stale" or not status.node.checks]
        assets = [asset_key(node.name) for node in to_build]
    else:
        assets = [_any_loaded_asset(manifest, loaded)]
    selects_everything = bool(selectable) and len(selectable) == len(public)
    tags = {} if selects_everything else {WHOLE_PROJECT_TAG: "true"}
    return dg.RunRequest(run_key=run_key, asset_selection=assets, asset_check_keys=checks, tags=tags)


def _any_loaded_asset(manifest: Manifest, loaded: Manifest) -> dg.AssetKey:
    """Return an asset for a run that has to select something, if possible one that is still in the project."""
    names = [node.name for node in loaded.nodes.values() if not node.is_private]
    return asset_key(next((name for name in manifest.nodes if name in names), names[0]))


def _idle_message(statuses: Mapping[str, NodeStatus]) -> str:
    stuck = dict.fromkeys(status.node.dataset for status in statuses.values() if status.status != "current")
    return f"Waiting for a change that mends {format_list(stuck)}." if stuck else "Everything is current."
