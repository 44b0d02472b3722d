"""Which deliveries count, in which order, and from when to when."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import PurePosixPath

from forge_dagster.ingest.landing.patterns import natural_sort_key
from forge_dagster.ingest.spec import Source
from forge_dagster.store.records import Delivery

#: Files that were accepted before `dated_by` was set, and do not fit it, come first.
_UNDATED = datetime.min.replace(tzinfo=UTC)


@dataclass(frozen=True)
class ActivePeriod:
    """The time in which a delivery counted. Where two hold one key, the higher `rank` wins."""

    delivery: Delivery
    rank: int
    start: datetime
    end: datetime | None


def date_in_name(source: Source, path: str) -> datetime | None:
    """`dated_by` describes the file's name, and as many folders above it as it has slashes. None if it does not fit."""
    if source.dated_by is None:
        return None
    name = "/".join(PurePosixPath(path).parts[-1 - source.dated_by.count("/") :])
    try:
        found = datetime.strptime(name, source.dated_by)  # noqa: DTZ007
    except ValueError:
        return None
    return found if found.tzinfo else found.replace(tzinfo=UTC)


def in_source_order(source: Source, deliveries: Sequence[Delivery]) -> list[Delivery]:
    """Accepted deliveries, given in the order of arrival, from the earliest in the source's order to the latest."""
    if source.order == "path":
        return sorted(
            deliveries,
            key=lambda delivery: (date_in_name(source, delivery.path) or _UNDATED, natural_sort_key(delivery.path)),
        )
    if source.on_rewrite == "append":
        return list(deliveries)
    places = {path: place for place, path in enumerate(dict.fromkeys(delivery.path for delivery in deliveries))}
    return sorted(deliveries, key=lambda delivery: places[delivery.path])


def active_deliveries(source: Source, deliveries: Sequence[Delivery]) -> list[Delivery]:
    """The deliveries whose rows make up the source now, earliest first."""
    ordered = in_source_order(source, deliveries)
    if source.mode == "snapshot":
        return ordered[-1:]
    standing = ordered if source.on_rewrite == "append" else list({d.path: d for d in ordered}.values())
    if not skips_duplicate_files(source):
        return standing
    first = {d.sha256: d.path for d in sorted(standing, key=lambda d: d.arrived_at, reverse=True)}
    return [delivery for delivery in standing if first[delivery.sha256] == delivery.path]


def skips_duplicate_files(source: Source) -> bool:
    """Whether files with the same bytes count once. With a key they do no harm, and a date makes them two days'."""
    return source.on_duplicate == "skip" and source.mode == "append" and not source.key and not source.dated_by


def active_periods(source: Source, deliveries: Sequence[Delivery]) -> list[ActivePeriod]:
    """A delivery counts from its date until one replaces it. Those that never counted are left out."""
    timeline = sorted(
        (date_in_name(source, delivery.path) or delivery.arrived_at, rank, delivery)
        for rank, delivery in enumerate(in_source_order(source, deliveries))
    )
    closed: list[ActivePeriod] = []
    current: dict[object, ActivePeriod] = {}
    for start, rank, delivery in timeline:
        slot = None if source.mode == "snapshot" else rank if source.on_rewrite == "append" else delivery.path
        if earlier := current.get(slot):
            if earlier.rank > rank:
                continue
            closed.append(ActivePeriod(earlier.delivery, earlier.rank, earlier.start, start))
        current[slot] = ActivePeriod(delivery, rank, start, None)
    return [span for span in closed if span.start != span.end] + list(current.values())
