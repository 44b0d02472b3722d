"""Tells which deliveries are withdrawn. The source leaves them out, although the raw zone keeps them."""

from collections.abc import Collection, Sequence
from pathlib import Path

from forge_dagster.core.tables import TableState
from forge_dagster.ingest.landing.patterns import path_matches
from forge_dagster.ingest.notes import DELIVERY_COUNT_NOTE, WITHDRAWN_NOTE
from forge_dagster.ingest.queries import DELIVERY
from forge_dagster.sql.engine import Engine
from forge_dagster.store.ledger.ledger import Ledger
from forge_dagster.store.records import Decision, Delivery, active_decisions

#: The kind of decision with which a person withdraws a delivery.
WITHDRAW = "withdraw"
#: The kind with which a rollback withdraws a file that the restored source's path does not select.
UNMATCHED = "unmatched"


def withdrawn_numbers(decisions: Sequence[Decision], root: Path, pattern: str) -> list[int]:
    """Return the numbers of the deliveries that these decisions withdraw.

    A file that a rollback has withdrawn counts again once the source's path, `pattern`, selects it.
    """
    numbers = {
        decision.about["delivery"]
        for decision in active_decisions(decisions)
        if decision.kind == WITHDRAW or not path_matches(root, pattern, decision.about["path"])
    }
    return sorted(numbers)


def without_withdrawn(deliveries: Sequence[Delivery], withdrawn: Collection[int]) -> list[Delivery]:
    """Return the accepted deliveries that the source would have if the withdrawn ones had never come.

    A file that went from A to B and back to A made three deliveries. Without B it never changed, and made only one.
    """
    last_content: dict[str, str] = {}
    remaining = []
    for delivery in deliveries:
        if not delivery.number or delivery.number in withdrawn:
            continue
        if last_content.get(delivery.path) != delivery.sha256:
            last_content[delivery.path] = delivery.sha256
            remaining.append(delivery)
    return remaining


def missing_from_raw(engine: Engine, raw: TableState, deliveries: Sequence[Delivery]) -> list[Delivery]:
    """Return the deliveries whose rows a raw table lacks, because they did not fit the declaration when it was made."""
    present = {number for (number,) in engine.rows(f"SELECT DISTINCT {DELIVERY} FROM ({engine.scan(raw)})")}
    return [delivery for delivery in deliveries if delivery.rows and delivery.number not in present]


def deliveries_in(
    ledger: Ledger, source: str, raw: TableState, source_state: TableState | None = None
) -> list[Delivery]:
    """Return the deliveries that a raw state covers. With a state of the source, leave out those that it left out."""
    left_out = source_state.notes.get(WITHDRAWN_NOTE, ()) if source_state else ()
    return [
        delivery
        for delivery in ledger.deliveries(source)
        if delivery.number and delivery.number <= raw.notes[DELIVERY_COUNT_NOTE] and delivery.number not in left_out
    ]
