"""Dagster partitions: one for each delivery of a raw table, and one for each period of a dataset with `partition_by`.

They only show what a build touched. What a build computes is decided by the changed rows, and never by partitions.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta

import dagster as dg

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.build.page_paths import dagster_name
from forge_dagster.core.tables import TableState
from forge_dagster.dagster.periods import count_rows_by_period
from forge_dagster.ingest.withdrawal import deliveries_in
from forge_dagster.pipeline.dataset_spec import Partitioning
from forge_dagster.store.records import Delivery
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
    """How the partitions of a state differ from those of an earlier one."""

    #: The number of rows in each partition that has any.
    rows: dict[str, int]
    #: The keys of the changed partitions. Their order is fixed, so that reporting them can resume at a position.
    changed: list[str]


def partitions_definition(compiled: CompiledProject, name: str) -> dg.PartitionsDefinition[str] | None:
    """Return the partitions of a dataset's asset, or None if it has none."""
    if source := _source_of_raw_table(compiled, name):
        return dg.DynamicPartitionsDefinition(name=_delivery_partitions_name(compiled, source))
    partitioning = compiled.steps[name].spec.partition_by
    if partitioning is None:
        return None
    return dg.TimeWindowPartitionsDefinition(
        start=_first_period(partitioning),
        fmt=_key_format(partitioning),
        cron_schedule=_CRON_SCHEDULES[partitioning.every],
        timezone="UTC",
        end_offset=1,
    )


def partition_changes(
    store: Store, compiled: CompiledProject, name: str, since: TableState | None, state: TableState
) -> PartitionChanges:
    """Return the partitions that changed between two states of a dataset. Without `since`, all have."""
    if source := _source_of_raw_table(compiled, name):
        deliveries = deliveries_in(store.ledger, source, state)
        rows = {_delivery_key(delivery): delivery.rows or 0 for delivery in deliveries}
        earlier_deliveries = since.notes["deliveries"] if since else 0
        return PartitionChanges(rows, list(rows)[earlier_deliveries:])

    step = compiled.steps.get(name)
    if step is None or (partitioning := step.spec.partition_by) is None:
        return PartitionChanges({}, [])
    counts, changed = count_rows_by_period(store, name, partitioning, since, state)
    # Dagster has no partition for a period before the start or in the future.
    first, now = _first_period(partitioning), datetime.now(UTC)
    existing = sorted(period for period in changed if first <= period.replace(tzinfo=UTC) <= now)
    key_format = _key_format(partitioning)
    return PartitionChanges(
        rows={period.strftime(key_format): count for period, count in counts.items()},
        changed=[period.strftime(key_format) for period in existing],
    )


def register_partitions(
    instance: dg.DagsterInstance, compiled: CompiledProject, name: str, keys: Sequence[str]
) -> None:
    """Add the partitions of new deliveries to the instance. Time partitions need not be added."""
    if source := _source_of_raw_table(compiled, name):
        instance.add_dynamic_partitions(_delivery_partitions_name(compiled, source), keys)


def _source_of_raw_table(compiled: CompiledProject, name: str) -> str | None:
    """Return the source whose deliveries a table takes, or None if it is no raw table of this project."""
    node = compiled.manifest.nodes.get(name)
    return node.dataset if node and node.takes_deliveries else None


def _delivery_partitions_name(compiled: CompiledProject, source: str) -> str:
    return f"{dagster_name(compiled.name)}_{dagster_name(source)}_deliveries"


def _delivery_key(delivery: Delivery) -> str:
    """Return a key such as "0002-orders/2.csv". Dagster allows neither three dots nor control characters in it."""
    path = re.sub(r"\.{3,}|[\0\a-\r]", "_", delivery.path.replace("...", "."))
    return f"{delivery.number:04}-{path}"


def _key_format(partitioning: Partitioning) -> str:
    return "%Y-%m-%d-%H:%M" if partitioning.every == "hour" else "%Y-%m-%d"


def _first_period(partitioning: Partitioning) -> datetime:
    """Return the beginning of the period in which the declared start lies."""
    day = partitioning.start
    match partitioning.every:
        case "week":
            day -= timedelta(days=day.weekday())
        case "month":
            day = day.replace(day=1)
        case "year":
            day = day.replace(month=1, day=1)
    return datetime.combine(day, time.min, UTC)
