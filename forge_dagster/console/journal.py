"""The decisions on record, as a visitor may read them."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cache

from forge_dagster.console.context import RequestContext
from forge_dagster.core.tables import LAST_DECISION_NOTE
from forge_dagster.ontology.masking import NOTHING_MASKED, TypeMask
from forge_dagster.ontology.type_decisions import ACTION
from forge_dagster.pipeline.masking import mask_if
from forge_dagster.store.records import Decision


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


def notes(context: RequestContext) -> Iterator[Note]:
    """The newest first."""
    undoing = {each.undoes: each for each in context.decisions}
    may, hidden_in = cache(context.may), cache(lambda table: context.hidden(context.models[table]))
    built = cache(lambda dataset: _last_built(context, dataset))
    for each in reversed(context.decisions):
        table, undone = table_of(each), undoing.get(each.id)
        if each.undoes is not None or (context.access and table not in context.models):
            continue
        hidden = hidden_in(table) if context.access else NOTHING_MASKED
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
            mask_if(each.reason, bool(hidden.properties) or hidden.record) if each.reason else None,
            undone.decided_by if undone else None,
            (undone or each).id > built(each.dataset),
            not undone and key != "" and may(each.kind, table, each.about.get("action", "")),
            table not in context.tables.moment.head.states,
        )


def _last_built(context: RequestContext, dataset: str) -> float:
    """The last decision that shows in what people read. What has left the project waits for nothing."""
    states, published = context.tables.moment.head.states, context.tables.published
    if dataset.startswith("records.") and (own := published.get(f"objects.{dataset.removeprefix('records.')}")):
        return int(own.records.notes[LAST_DECISION_NOTE])
    return states[dataset].notes.get(LAST_DECISION_NOTE, 0) if dataset in states else float("inf")


def _said(decision: Decision, hidden: TypeMask) -> tuple[str, str | None]:
    """A sentence, and the object's key. That is empty for a conflict which the visitor cannot see."""
    about = decision.about
    if decision.kind == ACTION:
        key = mask_if(about["object"], hidden.key)
        values = (
            f"{name} = {mask_if(value, name in hidden.properties) or 'nothing'}" for name, value in about["set"].items()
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
        left, right = (mask_if(record, hidden.record) for record in about["records"])
        return f"{'Confirmed' if decision.kind == 'confirm' else 'Rejected'} that {left} and {right} are one", None
    return f"Withdrew {about['path']}", None
