"""The decisions on record, as a visitor may read them."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cache

from forge_dagster.console.desk import Desk
from forge_dagster.lineage.markings import NO_SECRETS, TypeSecrets, masked
from forge_dagster.ontology.decided import ACTION
from forge_dagster.store.records import Decision
from forge_dagster.tables import DECIDED


@dataclass(frozen=True)
class Note:
    """It is `pending` until a build has applied it, or its undoing. `key` names its object, if it has one."""

    id: int
    kind: str
    table: str
    says: str
    key: str | None
    records: tuple[str, ...]
    by: str
    at: datetime
    reason: str | None
    undone_by: str | None
    pending: bool
    may_undo: bool
    is_orphan: bool

    @property
    def type(self) -> str:
        return self.table.partition(".")[2] or self.table


def table_of(decision: Decision) -> str:
    return (
        decision.dataset.replace("records.", "objects.", 1)
        if decision.dataset.startswith("records.")
        else decision.dataset
    )


def notes(desk: Desk) -> Iterator[Note]:
    """The newest first."""
    undoing = {each.undoes: each for each in desk.decisions}
    may, hidden_in = cache(desk.may), cache(lambda table: desk.hidden(desk.models[table]))
    built = cache(lambda dataset: _last_built(desk, dataset))
    for each in reversed(desk.decisions):
        table, undone = table_of(each), undoing.get(each.id)
        if each.undoes is not None or (desk.access and table not in desk.models):
            continue
        hidden = hidden_in(table) if desk.access else NO_SECRETS
        says, key = _said(each, hidden)
        yield Note(
            each.id,
            each.kind,
            table,
            says,
            key,
            () if hidden.record else tuple(each.about.get("records", ())),
            each.decided_by,
            each.decided_at,
            masked(each.reason, bool(hidden.properties) or hidden.record) if each.reason else None,
            undone.decided_by if undone else None,
            (undone or each).id > built(each.dataset),
            not undone and key != "" and may(each.kind, table, each.about.get("action", "")),
            table not in desk.tables.moment.head.states,
        )


def _last_built(desk: Desk, dataset: str) -> float:
    """The last decision that shows in what people read. What has left the project waits for nothing."""
    states, published = desk.tables.moment.head.states, desk.tables.published
    if dataset.startswith("records.") and (own := published.get(f"objects.{dataset.removeprefix('records.')}")):
        return int(own.records.notes[DECIDED])
    return states[dataset].notes.get(DECIDED, 0) if dataset in states else float("inf")


def _said(decision: Decision, hidden: TypeSecrets) -> tuple[str, str | None]:
    """A sentence, and the object's key. That is empty for a conflict which the visitor cannot see."""
    about = decision.about
    if decision.kind == ACTION:
        key = masked(about["object"], hidden.key)
        values = (
            f"{name} = {masked(value, name in hidden.properties) or 'nothing'}" for name, value in about["set"].items()
        )
        return ": ".join(
            filter(None, [f"Ran {about['action']} on {key}", ", ".join(values)])
        ), None if hidden.key else key
    if decision.kind == "conflict":
        if hidden.key or about["reference"] in hidden.properties:
            return f"Decided a conflict about {about['property']}", ""
        is_own = about["property"] == about["reference"]
        return f"Chose {about['chosen']} as {about['property']} of {about['object']}", about[
            "object"
        ] if is_own else None
    if "records" in about:
        left, right = (masked(record, hidden.record) for record in about["records"])
        return f"{'Confirmed' if decision.kind == 'confirm' else 'Rejected'} that {left} and {right} are one", None
    return f"Withdrew {about['path']}", None
