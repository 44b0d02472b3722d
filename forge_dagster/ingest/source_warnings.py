"""Warnings for deliveries that were accepted, but whose effect on the source may surprise whoever sent them.

`deliveries` are all of the source's that are not withdrawn, and `seen` those of them that the last build had.
"""

from collections.abc import Iterator, Sequence

from forge_dagster.core.quoting import equal_on
from forge_dagster.core.wording import pluralize
from forge_dagster.ingest.ordering import active_deliveries, except_deliveries, in_source_order, skips_duplicate_files
from forge_dagster.ingest.queries import delivery_rows_sql
from forge_dagster.ingest.spec import Source
from forge_dagster.sql.engine import Engine
from forge_dagster.store.records import Delivery


def late_files(
    engine: Engine, raw_rows: str, source: Source, deliveries: Sequence[Delivery], seen: Sequence[Delivery]
) -> Iterator[str]:
    """Warn of new files that did not replace rows, because those came from a file that is later in the order."""
    seen_numbers = {delivery.number or 0 for delivery in seen}
    seen_and_active = seen_numbers & {delivery.number for delivery in active_deliveries(source, deliveries)}
    last_seen = max(seen_numbers, default=0)
    later: list[Delivery] = []
    for delivery in reversed(in_source_order(source, deliveries)):
        if delivery.number in seen_and_active:
            later.append(delivery)
        elif later and (delivery.number or 0) > last_seen:
            fact = f"{delivery.path} comes before {later[-1].path} in the source's order"
            if source.mode == "snapshot":
                yield f"{fact}, so it did not replace it."
            elif source.key:
                late_rows, later_rows = delivery_rows_sql(raw_rows, [delivery]), delivery_rows_sql(raw_rows, later)
                outranked = f"FROM ({late_rows}) r SEMI JOIN ({later_rows}) k ON {equal_on(source.key, 'r', 'k')}"
                if count := engine.count(outranked):
                    yield f"{fact}, so {pluralize(count, 'row')} of it did not replace later ones."


def duplicate_files(source: Source, deliveries: Sequence[Delivery], seen: Sequence[Delivery]) -> Iterator[str]:
    """Warn of new files that have the same bytes as an earlier one under another path."""
    ordered = in_source_order(source, deliveries)
    active = active_deliveries(source, deliveries)
    by_content: dict[str, list[Delivery]] = {}
    for delivery in deliveries:
        by_content.setdefault(delivery.sha256, []).append(delivery)

    for delivery in except_deliveries(ordered, seen):
        equal = by_content[delivery.sha256]
        originals = [other for other in equal[: equal.index(delivery)] if other.path != delivery.path]
        if not delivery.rows or not originals:
            continue
        original = originals[-1]
        fact = f"{delivery.path} has the same content as {original.path}"
        if skips_duplicate_files(source):
            if delivery not in active:
                yield f"{fact}, so its rows do not count again. on_duplicate: count would count them."
        elif source.mode == "append" and not source.key:
            if original in active:
                yield f"{fact}, and the rows of both count."
        else:
            # A copy directly after its original, such as an unchanged snapshot, changes nothing.
            position = ordered.index(delivery)
            if position > ordered.index(original) and ordered[position - 1].sha256 != delivery.sha256:
                yield f"{fact}, and so takes back what came between. If it is a stray copy, withdraw it."


def reactivated_files(source: Source, deliveries: Sequence[Delivery], before: Sequence[Delivery]) -> Iterator[str]:
    """Warn of old deliveries that are active again because their replacement is gone. The last build had `before`."""
    numbers_before = {delivery.number for delivery in before}
    for delivery in except_deliveries(active_deliveries(source, deliveries), active_deliveries(source, before)):
        if delivery.number in numbers_before and delivery.rows:
            yield f"Delivery {delivery.number}, {delivery.path}, counts now that the one in its place does not."
