"""Turns the decisions on record into sentences, masked for the visitor."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cache, partial
from typing import Any

from forge_dagster.console.context import RequestContext
from forge_dagster.core.table_names import Namespace, TableName
from forge_dagster.core.tables import LAST_DECISION_NOTE
from forge_dagster.ontology.masking import TypeMask
from forge_dagster.ontology.type_decisions import ACTION
from forge_dagster.pipeline.masking import mask_if
from forge_dagster.services.access.policy import hides_conflict, hides_free_text
from forge_dagster.services.decision_kinds import CONFIRM, CONFLICT, MATCH_KINDS, decided_table
from forge_dagster.services.session import Session
from forge_dagster.store.records import Decision


@dataclass(frozen=True)
class JournalEntry:
    """One decision as the pages show it."""

    id: int
    kind: str
    table: str
    #: What was decided, as a sentence without its full stop.
    summary: str
    #: The key of the one object that it is about, if there is one that the visitor may name.
    key: str | None
    #: The two records of a match, unless their names are masked.
    records: tuple[str, ...]
    by: str
    at: datetime
    reason: str | None
    undone_by: str | None
    #: Whether the decision, or its undoing, still waits for a build.
    pending: bool
    may_undo: bool
    #: Whether its table has left the project.
    is_dormant: bool

    @property
    def type(self) -> str:
        """The name of its object type, link or source."""
        return TableName.parse(self.table).name

    @property
    def is_about_object(self) -> bool:
        return bool(self.key) and TableName.parse(self.table).is_object_type


def journal_entries(context: RequestContext) -> Iterator[JournalEntry]:
    """Yield the decisions that the visitor may see, the newest first."""
    policy = context.policy
    undos = {decision.undoes: decision for decision in context.decisions}
    last_applied = cache(partial(_last_applied_decision, context.session))
    for decision in reversed(context.decisions):
        if decision.undoes is not None or not policy.can_see_decision(decision):
            continue
        table = decided_table(decision)
        mask = policy.mask_of(table)
        undo = undos.get(decision.id)
        yield JournalEntry(
            id=decision.id,
            kind=decision.kind,
            table=table,
            summary=_summary(decision, mask),
            key=_object_key(decision, mask),
            records=() if mask.record else tuple(decision.about.get("records", ())),
            by=decision.decided_by,
            at=decision.decided_at,
            reason=mask_if(decision.reason, hides_free_text(mask)) if decision.reason else None,
            undone_by=undo.decided_by if undo else None,
            pending=(undo or decision).id > last_applied(decision.dataset),
            may_undo=undo is None and policy.can_undo(decision),
            is_dormant=table not in context.session.time.head.states,
        )


def _last_applied_decision(session: Session, dataset: str) -> float:
    """Return the id of the last decision about a dataset that shows in what people read."""
    parsed = TableName.parse(dataset)
    published = session.tables.published.get(parsed.in_namespace(Namespace.OBJECTS))
    if parsed.namespace is Namespace.RECORDS and published:
        # Newer records may exist, but people see those that the published objects were made from.
        return int(published.records.notes[LAST_DECISION_NOTE])
    if state := session.time.head.states.get(dataset):
        return int(state.notes.get(LAST_DECISION_NOTE, 0))
    # The dataset has left the project, so its decisions wait for no build.
    return math.inf


def _summary(decision: Decision, mask: TypeMask) -> str:
    about = decision.about
    if decision.kind == ACTION:
        return _action_summary(about, mask)
    if decision.kind == CONFLICT:
        if hides_conflict(mask, about["reference"]):
            return f"Decided a conflict about {about['property']}"
        return f"Chose {about['chosen']} as {about['property']} of {about['object']}"
    if decision.kind in MATCH_KINDS:
        left, right = (mask_if(record, mask.record) for record in about["records"])
        verb = "Confirmed" if decision.kind == CONFIRM else "Rejected"
        return f"{verb} that {left} and {right} are one"
    return f"Withdrew {about['path']}"


def _action_summary(about: Mapping[str, Any], mask: TypeMask) -> str:
    summary = f"Ran {about['action']} on {mask_if(about['object'], mask.key)}"
    values = [
        f"{name} = {mask_if(value, name in mask.properties) or 'nothing'}" for name, value in about["set"].items()
    ]
    return f"{summary}: {', '.join(values)}" if values else summary


def _object_key(decision: Decision, mask: TypeMask) -> str | None:
    about = decision.about
    if decision.kind == ACTION and not mask.key:
        return str(about["object"])
    # The object of a conflict that is named after a one-to-one link is the target, which is of another type.
    is_own_conflict = decision.kind == CONFLICT and about["property"] == about["reference"]
    if is_own_conflict and not hides_conflict(mask, about["reference"]):
        return str(about["object"])
    return None
