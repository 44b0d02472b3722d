"""Dagster partitions: one for each period of a dataset with `partition_by`.

They only show what a build touched. What a build computes is decided by the changed rows, and never by partitions.

A period without rows is reported too. Dagster would otherwise call it missing, and hold back the assets below it.
"""

from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta

import dagster as dg

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.core.tables import TableState
from forge_dagster.dagster.periods import count_rows_by_period
from forge_dagster.pipeline.dataset_spec import Partitioning
from forge_dagster.store.records import now
from forge_dagster.store.store import Store

_CRON_SCHEDULES = {
    "hour": "0 * * * *",
    "day": "0 0 * * *",
    "week": "0 0 * * 1",
    "month": "0 0 1 * *",
    "year": "0 0 1 1 *",
}


@dataclass(frozen=True)
class PartitionChanges:
    """How the partitions of a state differ from those that Dagster has seen."""

    #: The number of rows in each partition that has any.
    rows: dict[str, int]
    #: The keys of the changed partitions, in the order of time, so that reporting them can resume at a position.
    changed: list[str]
    #: The key of the present period. Once the changes are reported, Dagster has seen all up to it.
    through: str


def partitioning_of(compiled: CompiledProject, name: str) -> Partitioning | None:
    """Return a dataset's `partition_by`. One that Dagster has not loaded yet has none."""
    step = compiled.steps.get(name)
    return step.spec.partition_by if step else None


def partitions_definition(partitioning: Partitioning) -> dg.TimeWindowPartitionsDefinition:
    """Return the partitions from the declared start up to and including the present period."""
    return dg.TimeWindowPartitionsDefinition(
        start=_first_period(partitioning),
        fmt=_key_format(partitioning),
        cron_schedule=_CRON_SCHEDULES[partitioning.every],
        timezone="UTC",
        end_offset=1,
    )


def present_partition(partitioning: Partitioning) -> str:
    """Return the key of the present period. The keys of later periods sort after it."""
    return _period_start(partitioning, now()).strftime(_key_format(partitioning))


def partition_changes(
    store: Store, name: str, partitioning: Partitioning, since: TableState | None, state: TableState, seen_through: str
) -> PartitionChanges:
    """Return the partitions that changed between two states, and those that are new to Dagster.

    Dagster has seen the periods up to the key `seen_through`.
    """
    counts, changed_periods = count_rows_by_period(store, name, partitioning, since, state)
    key_format = _key_format(partitioning)
    changed = {period.strftime(key_format) for period in changed_periods}
    # Taken first, so that a period which begins meanwhile does not count as seen.
    through = present_partition(partitioning)
    keys = partitions_definition(partitioning).get_partition_keys(now())
    return PartitionChanges(
        rows={period.strftime(key_format): count for period, count in counts.items()},
        changed=[key for key in keys if key in changed or key > seen_through],
        through=through,
    )


def _key_format(partitioning: Partitioning) -> str:
    return "%Y-%m-%d-%H:%M" if partitioning.every == "hour" else "%Y-%m-%d"


def _first_period(partitioning: Partitioning) -> datetime:
    return _period_start(partitioning, datetime.combine(partitioning.start, time.min, UTC))


def _period_start(partitioning: Partitioning, instant: datetime) -> datetime:
    """Return the beginning of the period in which an instant in UTC lies."""
    day = instant.date()
    match partitioning.every:
        case "hour":
            return datetime.combine(day, time(instant.hour), UTC)
        case "week":
            day -= timedelta(days=day.weekday())
        case "month":
            day = day.replace(day=1)
        case "year":
            day = day.replace(month=1, day=1)
    return datetime.combine(day, time.min, UTC)
