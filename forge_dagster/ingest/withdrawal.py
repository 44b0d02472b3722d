"""Deliveries that no longer count, although the raw zone keeps them."""

from collections.abc import Collection, Sequence
from pathlib import Path

from forge_dagster.core.tables import TableState
from forge_dagster.ingest.landing.patterns import path_matches
from forge_dagster.ingest.notes import WITHDRAWN_NOTE
from forge_dagster.ingest.queries import DELIVERY
from forge_dagster.ingest.spec import Source
from forge_dagster.sql.engine import Engine
from forge_dagster.store.ledger.ledger import Ledger
from forge_dagster.store.records import Decision, Delivery, active_decisions

#: The kinds of decision: a person's, and a rollback's about a file that only the withdrawn release's path named.
WITHDRAW, UNMATCHED = "withdraw", "unmatched"


def withdrawn_numbers(decisions: Sequence[Decision], root: Path, pattern: str) -> list[int]:
    """The numbers of the deliveries that these decisions withdraw.

    A file that a rollback has left out counts again once the source's path, `pattern`, names it.
    """
    applying = (
        each
        for each in active_decisions(decisions)
        if each.kind == WITHDRAW or not path_matches(root, pattern, each.about["path"])
    )
    return sorted({each.about["delivery"] for each in applying})


def without_withdrawn(deliveries: Sequence[Delivery], withdrawn: Collection[int]) -> list[Delivery]:
    """The accepted deliveries that the source would have if the withdrawn ones had never come.

    A file that went from A to B and back to A made three deliveries. Without B it never changed, and made only one.
    """
    last: dict[str, str] = {}
    found = []
    for delivery in deliveries:
        if delivery.number and delivery.number not in withdrawn and last.get(delivery.path) != delivery.sha256:
            last[delivery.path] = delivery.sha256
            found.append(delivery)
    return found


def without_replaced(source: Source, deliveries: Sequence[Delivery]) -> list[Delivery]:
    """Those that no later content under their path has replaced. The raw table must have their rows."""
    if source.on_rewrite == "append":
        return list(deliveries)
    return list({delivery.path: delivery for delivery in deliveries}.values())


def missing_from_raw(engine: Engine, raw: TableState, deliveries: Sequence[Delivery]) -> list[Delivery]:
    """Those whose rows a raw table lacks, because their bytes did not fit the declaration when it was made."""
    present = {number for (number,) in engine.rows(f"SELECT DISTINCT {DELIVERY} FROM ({engine.scan(raw)})")}
    return [delivery for delivery in deliveries if delivery.rows and delivery.number not in present]


def deliveries_in(ledger: Ledger, source: str, raw: TableState, own: TableState | None = None) -> list[Delivery]:
    """Those of a raw state, or of them those that the source's `own` state was made from."""
    left_out = own.notes.get(WITHDRAWN_NOTE, ()) if own else ()
    taken = (d for d in ledger.deliveries(source) if d.number and d.number <= raw.notes["deliveries"])
    return [delivery for delivery in taken if delivery.number not in left_out]
