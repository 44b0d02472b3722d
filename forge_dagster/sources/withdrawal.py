"""Deliveries that no longer count, although the raw zone keeps them."""

from collections.abc import Sequence
from pathlib import Path

from forge_dagster.plan.landing import fits
from forge_dagster.store.ledger import Ledger
from forge_dagster.store.records import Decision, Delivery, in_force
from forge_dagster.tables import TableState

#: The kinds of decision: a person's, and a rollback's about a file that only the withdrawn release's path named.
WITHDRAW, UNMATCHED = "withdraw", "unmatched"
#: In the notes of a source's state: the numbers of the deliveries that it leaves out.
WITHDRAWN = "withdrawn"


def withdrawn(decisions: Sequence[Decision], root: Path, pattern: str) -> list[int]:
    """A file that a rollback has left out counts again once the source's path names it."""
    standing = (
        each for each in in_force(decisions) if each.kind == WITHDRAW or not fits(root, pattern, each.about["path"])
    )
    return sorted({each.about["delivery"] for each in standing})


def deliveries_in(ledger: Ledger, source: str, raw: TableState, own: TableState | None = None) -> list[Delivery]:
    """Those of a raw state, or of them those that the source's `own` state was made from."""
    left_out = own.notes.get(WITHDRAWN, ()) if own else ()
    taken = (d for d in ledger.deliveries(source) if d.number and d.number <= raw.notes["deliveries"])
    return [delivery for delivery in taken if delivery.number not in left_out]
