"""Partitions show which deliveries and periods a build touched. The rows' changes decide the work."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import dagster as dg

from forge_dagster.compiler.plan import Plan
from forge_dagster.plan.pages import plain
from forge_dagster.run.partitions import partition_rows
from forge_dagster.sources.withdrawal import deliveries_in
from forge_dagster.specs.dataset import Partitioning
from forge_dagster.store.records import Delivery
from forge_dagster.store.store import Store
from forge_dagster.tables import TableState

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


def _deliveries_name(plan: Plan, name: str) -> str:
    return f"{plain(plan.name)}_{plain(name.removeprefix('raw.'))}_deliveries"


def partitions_of(plan: Plan, name: str) -> dg.PartitionsDefinition[str] | None:
    step = plan.steps[name]
    if step.kind == "raw":
        return dg.DynamicPartitionsDefinition(name=_deliveries_name(plan, name))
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
class Partitions:
    """The rows in each partition that has any, and the keys of those that changed."""

    rows: dict[str, int]
    changed: list[str]


def partitions_since(store: Store, plan: Plan, name: str, since: TableState | None, state: TableState) -> Partitions:
    """The changed keys come in the same order on every call, so that reporting them can resume at a position."""
    step = plan.steps.get(name)
    if step and step.kind == "raw":
        deliveries = deliveries_in(store.ledger, name.removeprefix("raw."), state)
        rows = {_delivery_key(delivery): delivery.rows or 0 for delivery in deliveries}
        return Partitions(rows, list(rows)[since.notes["deliveries"] if since else 0 :])
    if step is None or (partitioning := step.spec.partition_by) is None:
        return Partitions({}, [])
    counts, periods = partition_rows(store, name, partitioning, since, state)
    shown = sorted(p for p in periods if _first_period(partitioning) <= p.replace(tzinfo=UTC) <= datetime.now(UTC))
    form = _key_format(partitioning)
    return Partitions({p.strftime(form): rows for p, rows in counts.items()}, [p.strftime(form) for p in shown])


def _delivery_key(delivery: Delivery) -> str:
    """Dagster allows neither three dots nor control characters in a key."""
    path = re.sub(r"\.{3,}|[\0\a-\r]", "_", delivery.path.replace("...", "."))
    return f"{delivery.number:04}-{path}"


def register(instance: dg.DagsterInstance, plan: Plan, name: str, keys: Sequence[str]) -> None:
    """Add the partitions of new deliveries to the instance. Time partitions exist by themselves."""
    if name in plan.steps and plan.steps[name].kind == "raw":
        instance.add_dynamic_partitions(_deliveries_name(plan, name), keys)
