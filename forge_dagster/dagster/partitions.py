"""Partitions show which deliveries and periods a build touched. The rows' changes decide the work."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import dagster as dg

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.build.page_paths import dagster_name
from forge_dagster.core.tables import TableState
from forge_dagster.dagster.periods import count_rows_by_period
from forge_dagster.ingest.withdrawal import deliveries_in
from forge_dagster.pipeline.dataset_spec import Partitioning
from forge_dagster.store.records import Delivery
from forge_dagster.store.store import Store

_SCHEDULES = {"hour": "0 * * * *", "day": "0 0 * * *", "week": "0 0 * * 1", "month": "0 0 1 * *", "year": "0 0 1 1 *"}


def _key_format(partitioning: Partitioning) -> str:
    return "%Y-%m-%d-%H:%M" if partitioning.every == "hour" else "%Y-%m-%d"


def _first_period(partitioning: Partitioning) -> datetime:
    day = partitioning.start
    starts = {
        "week": day - timedelta(days=day.weekday()),
        "month": day.replace(day=1),
        "year": day.replace(month=1, day=1),
    }
    return datetime.combine(starts.get(partitioning.every, day), datetime.min.time(), UTC)


def _deliveries_name(compiled: CompiledProject, name: str) -> str:
    return f"{dagster_name(compiled.name)}_{dagster_name(name.removeprefix('raw.'))}_deliveries"


def partitions_definition(compiled: CompiledProject, name: str) -> dg.PartitionsDefinition[str] | None:
    step = compiled.steps[name]
    if step.kind == "raw":
        return dg.DynamicPartitionsDefinition(name=_deliveries_name(compiled, name))
    if (partitioning := step.spec.partition_by) is None:
        return None
    return dg.TimeWindowPartitionsDefinition(
        start=_first_period(partitioning),
        fmt=_key_format(partitioning),
        cron_schedule=_SCHEDULES[partitioning.every],
        timezone="UTC",
        end_offset=1,
    )


@dataclass(frozen=True)
class PartitionChanges:
    """The rows in each partition that has any, and the keys of those that changed."""

    rows: dict[str, int]
    changed: list[str]


def partition_changes(
    store: Store, compiled: CompiledProject, name: str, since: TableState | None, state: TableState
) -> PartitionChanges:
    """The changed keys come in the same order on every call, so that reporting them can resume at a position."""
    step = compiled.steps.get(name)
    if step and step.kind == "raw":
        deliveries = deliveries_in(store.ledger, name.removeprefix("raw."), state)
        rows = {_delivery_key(delivery): delivery.rows or 0 for delivery in deliveries}
        return PartitionChanges(rows, list(rows)[since.notes["deliveries"] if since else 0 :])
    if step is None or (partitioning := step.spec.partition_by) is None:
        return PartitionChanges({}, [])
    counts, periods = count_rows_by_period(store, name, partitioning, since, state)
    shown = sorted(p for p in periods if _first_period(partitioning) <= p.replace(tzinfo=UTC) <= datetime.now(UTC))
    form = _key_format(partitioning)
    return PartitionChanges({p.strftime(form): rows for p, rows in counts.items()}, [p.strftime(form) for p in shown])


def _delivery_key(delivery: Delivery) -> str:
    """Dagster allows neither three dots nor control characters in a key."""
    path = re.sub(r"\.{3,}|[\0\a-\r]", "_", delivery.path.replace("...", "."))
    return f"{delivery.number:04}-{path}"


def register_partitions(
    instance: dg.DagsterInstance, compiled: CompiledProject, name: str, keys: Sequence[str]
) -> None:
    """Add the partitions of new deliveries to the instance. Time partitions exist by themselves."""
    if name in compiled.steps and compiled.steps[name].kind == "raw":
        instance.add_dynamic_partitions(_deliveries_name(compiled, name), keys)
