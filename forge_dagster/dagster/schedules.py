"""A schedule for each source that has `every`. It materializes the source's asset, which fetches it."""

from collections.abc import Iterator

import dagster as dg

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.build.page_paths import dagster_name
from forge_dagster.dagster.names import asset_key
from forge_dagster.ingest.fetch_spec import cron_schedule

_UNFINISHED = [
    dg.DagsterRunStatus.QUEUED,
    dg.DagsterRunStatus.NOT_STARTED,
    dg.DagsterRunStatus.STARTING,
    dg.DagsterRunStatus.STARTED,
]


def fetch_schedules(compiled: CompiledProject) -> Iterator[dg.ScheduleDefinition]:
    for name, source in compiled.config.sources.items():
        if source.every:
            yield _fetch_schedule(name, source.every)


def _fetch_schedule(source: str, every: str) -> dg.ScheduleDefinition:
    name = f"fetch_{dagster_name(source)}"

    @dg.schedule(
        cron_schedule(every),
        name=name,
        target=dg.AssetSelection.assets(asset_key(source)),
        execution_timezone="UTC",
        default_status=dg.DefaultScheduleStatus.RUNNING,
        description=f"Fetches {source} every {every}.",
    )
    def tick(context: dg.ScheduleEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        own_runs = dg.RunsFilter(statuses=_UNFINISHED, tags={"dagster/schedule_name": name})
        if context.instance.get_run_ids(own_runs, limit=1):
            return dg.SkipReason("The last fetch is still under way.")
        return dg.RunRequest()

    return tick
