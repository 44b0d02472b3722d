"""Decides in which order a source's deliveries apply, which of them are active, and from when to when each was.

A delivery is *active* while its rows help to make up the source. It stops being so when a later snapshot, a full
fetch or new content under its path replaces it. All functions take accepted deliveries in the order of their arrival,
and callers leave out the withdrawn ones first.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import PurePosixPath

from forge_dagster.ingest.landing.fetched import FetchedPath, is_fetched, is_full_fetch
from forge_dagster.ingest.landing.patterns import natural_sort_key
from forge_dagster.ingest.spec import Source
from forge_dagster.store.records import Delivery

#: Files that were accepted before `dated_by` was set, and do not fit it, come first.
_UNDATED = datetime.min.replace(tzinfo=UTC)


@dataclass(frozen=True)
class ActivePeriod:
    """The time in which a delivery was active."""

    delivery: Delivery
    #: Its position in the source's order. Where two active deliveries hold one key, the higher rank wins.
    rank: int
    start: datetime
    #: None if it is still active.
    end: datetime | None


def date_in_name(source: Source, path: str) -> datetime | None:
    """Return the date that `dated_by` reads from a file's path, or None if it is not set or does not fit.

    The format describes the file's name, and as many folders above it as it has slashes.
    """
    if source.dated_by is None:
        return None
    part_count = source.dated_by.count("/") + 1
    name = "/".join(PurePosixPath(path).parts[-part_count:])
    try:
        date = datetime.strptime(name, source.dated_by)  # noqa: DTZ007
    except ValueError:
        return None
    return date if date.tzinfo else date.replace(tzinfo=UTC)


def in_source_order(source: Source, deliveries: Sequence[Delivery]) -> list[Delivery]:
    """Return the deliveries from the earliest to the latest, as the source's `order` defines that."""
    # What was fetched for an earlier declaration of the source must not outrank what it reads now.
    return sorted(_by_order_setting(source, deliveries), key=lambda each: _is_from_present_origin(source, each.path))


def _is_from_present_origin(source: Source, path: str) -> bool:
    return path.rpartition("/")[0] == source.path if source.is_fetched else not is_fetched(path)


def _date_of(source: Source, path: str) -> datetime | None:
    fetched = FetchedPath.parse(path)
    return fetched.fetched_at if fetched else date_in_name(source, path)


def _by_order_setting(source: Source, deliveries: Sequence[Delivery]) -> list[Delivery]:
    if source.order == "path":
        return sorted(
            deliveries,
            key=lambda delivery: (_date_of(source, delivery.path) or _UNDATED, natural_sort_key(delivery.path)),
        )
    if source.on_rewrite == "append":
        return list(deliveries)
    # A correction takes the place of the file that it replaces.
    paths = dict.fromkeys(delivery.path for delivery in deliveries)
    positions = {path: position for position, path in enumerate(paths)}
    return sorted(deliveries, key=lambda delivery: positions[delivery.path])


def without_replaced(source: Source, deliveries: Sequence[Delivery]) -> list[Delivery]:
    """Return the deliveries that no later full fetch, and no later content under the same path, has replaced."""
    if any(is_full_fetch(delivery.path) for delivery in deliveries):
        ordered = in_source_order(source, deliveries)
        last_full = max(index for index, delivery in enumerate(ordered) if is_full_fetch(delivery.path))
        deliveries = except_deliveries(deliveries, ordered[:last_full])
    if source.on_rewrite == "append":
        return list(deliveries)
    return list({delivery.path: delivery for delivery in deliveries}.values())


def active_deliveries(source: Source, deliveries: Sequence[Delivery]) -> list[Delivery]:
    """Return the deliveries whose rows make up the source now, in the source's order."""
    ordered = in_source_order(source, deliveries)
    if source.mode == "snapshot":
        return ordered[-1:]
    current = without_replaced(source, ordered)
    if not skips_duplicate_files(source):
        return current
    newest_first = sorted(current, key=lambda delivery: delivery.arrived_at, reverse=True)
    first_path_by_content = {delivery.sha256: delivery.path for delivery in newest_first}
    return [delivery for delivery in current if first_path_by_content[delivery.sha256] == delivery.path]


def skips_duplicate_files(source: Source) -> bool:
    """Return whether files with the same bytes count only once.

    With a key a copy does no harm, and with `dated_by` two equal files are the data of two different days. A fetch
    has already left out what was stored before.
    """
    if source.key or source.dated_by or source.is_fetched:
        return False
    return source.on_duplicate == "skip" and source.mode == "append"


def active_periods(source: Source, deliveries: Sequence[Delivery]) -> list[ActivePeriod]:
    """Return the period of each delivery that was ever active. It lasts from its date until another replaces it."""
    timeline = sorted(
        (_date_of(source, delivery.path) or delivery.arrived_at, rank, delivery)
        for rank, delivery in enumerate(in_source_order(source, deliveries))
    )
    ended: list[ActivePeriod] = []
    ongoing: dict[Hashable, ActivePeriod] = {}
    rank_of_full_fetch = -1
    for start, rank, delivery in timeline:
        slot = _slot(source, delivery, rank)
        if rank < rank_of_full_fetch or (slot in ongoing and ongoing[slot].rank > rank):
            # It came late, after the one that would have replaced it.
            continue
        replaced = [slot] if slot in ongoing else []
        if is_full_fetch(delivery.path):
            rank_of_full_fetch = rank
            replaced = [other for other, period in ongoing.items() if period.rank < rank]
        ended += [replace(earlier, end=start) for earlier in map(ongoing.pop, replaced) if earlier.start != start]
        ongoing[slot] = ActivePeriod(delivery, rank, start, end=None)
    return [*ended, *ongoing.values()]


def _slot(source: Source, delivery: Delivery, rank: int) -> Hashable:
    """Return a value that is equal for deliveries which replace each other."""
    if source.mode == "snapshot":
        return None
    if source.on_rewrite == "append":
        return rank
    return delivery.path


def except_deliveries(deliveries: Sequence[Delivery], others: Sequence[Delivery]) -> list[Delivery]:
    """Return the deliveries that are not among the others."""
    numbers = {delivery.number for delivery in others}
    return [delivery for delivery in deliveries if delivery.number not in numbers]
