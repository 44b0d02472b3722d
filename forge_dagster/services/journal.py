"""The decisions on record as sentences, masked for the caller, each with what has become of it.

`journal_entries` reads only the ledger. `with_details` adds what needs the data, so it is for the entries on a page.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache, partial
from typing import Any, Literal

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.table_names import Namespace, TableName
from forge_dagster.core.tables import LAST_DECISION_NOTE
from forge_dagster.ontology.masking import TypeMask
from forge_dagster.ontology.model import split_composite_key
from forge_dagster.ontology.type_decisions import (
    ACTION,
    CREATES,
    REMOVES,
    edit_valid_from,
    is_about_referrer,
    set_changes,
)
from forge_dagster.pipeline.masking import MASK, mask_if
from forge_dagster.services.access.policy import hides_conflict, hides_free_text
from forge_dagster.services.decision_kinds import CONFIRM, CONFLICT, MATCH_KINDS, decided_table
from forge_dagster.services.objects.labels import ObjectId, labels_of, objects_of_records
from forge_dagster.services.objects.terms import parse_terms, rows_with_terms_sql
from forge_dagster.services.outbox import read_outbox
from forge_dagster.services.pages import Page, Paging
from forge_dagster.services.session import Session
from forge_dagster.sql.engine import values_sql
from forge_dagster.store.records import Decision

#: - `pending` and `undo pending` wait for a build, which in a live session no action does.
#: - A `dormant` one's table has left the project.
#: - An edit is `scheduled` until it begins, and `replaced` once later ones have set all of its properties.
#: - An action that only notifies is `recorded`.
#: - A conflict is `reopened` by a new candidate, and a match is `overruled` if the objects are not as it says.
State = Literal[
    "in force",
    "pending",
    "undo pending",
    "undone",
    "dormant",
    "scheduled",
    "replaced",
    "recorded",
    "reopened",
    "overruled",
]


@dataclass(frozen=True)
class Signature:
    """Who decided or undid something, when and why."""

    by: str
    at: datetime
    reason: str | None


@dataclass(frozen=True)
class JournalEntry:
    """One decision. It names only what the caller may see."""

    id: int
    kind: str
    table: str
    #: What was decided, as a sentence without its full stop.
    summary: str
    made: Signature
    undone: Signature | None
    state: State
    may_undo: bool
    #: The objects that it is about, the main one first. `with_details` adds those of a match's records.
    objects: tuple[ObjectId, ...] = ()
    #: The two records of a match.
    records: tuple[str, ...] = ()
    #: The `id`, `property` and `candidates` of a conflict.
    conflict: Mapping[str, Any] | None = None
    #: When an edit begins.
    begins: datetime | None = None
    #: From `with_details`: the label of each object that has one.
    labels: Mapping[ObjectId, str | None] | None = None
    #: From `with_details`: the last message to its webhook, as a row of forge.outbox.
    message: Mapping[str, Any] | None = None

    @property
    def type(self) -> str:
        """The name of its object type, link or source."""
        return TableName.parse(self.table).name

    @property
    def pending(self) -> bool:
        return self.state in ("pending", "undo pending")


def journal_entries(session: Session) -> Iterator[JournalEntry]:
    """Yield the decisions that the caller may see, the newest first."""
    policy, decisions = session.policy, session.decisions
    undos = {decision.undoes: decision for decision in decisions}
    last_applied = cache(partial(_last_applied_decision, session))
    later_edits = _LaterEdits(session.time.valid)
    for decision in reversed(decisions):
        if decision.undoes is not None or not policy.can_see_decision(decision):
            continue
        table, undo = decided_table(decision), undos.get(decision.id)
        mask = policy.mask_of(table)
        state: State = "undone" if undo else "in force"
        shows_at_once = decision.kind == ACTION and session.time.last_decision is not None
        if not shows_at_once and (undo or decision).id > last_applied(decision.dataset):
            state = "undo pending" if undo else "pending"
        elif table not in session.time.head.states:
            state = "dormant"
        elif decision.kind == ACTION and not undo:
            state = later_edits.add(decision)
        entry = JournalEntry(
            id=decision.id,
            kind=decision.kind,
            table=table,
            summary=_summary(decision, mask),
            made=_signature(decision, mask),
            undone=_signature(undo, mask) if undo else None,
            state=state,
            may_undo=undo is None and policy.can_undo(decision),
        )
        yield _with_subjects(session, entry, decision, mask)


def search_journal(session: Session, text: str, paging: Paging) -> Page[JournalEntry]:
    """Return a page of the decisions in which each word occurs: in what was decided, a name, a person or a reason."""
    entries = list(journal_entries(session))
    terms = parse_terms(session.engine, text)
    if not terms:
        page = Page.of(entries, paging)
        return replace(page, items=with_details(session, page.items))
    entries = with_details(session, entries)
    texts = values_sql({"id": "BIGINT", "text": TEXT}, ((entry.id, _searchable_text(entry)) for entry in entries))
    found = {row[0] for row in session.engine.rows(rows_with_terms_sql(texts, ["text"], terms))}
    return Page.of([entry for entry in entries if entry.id in found], paging)


def with_details(session: Session, entries: Sequence[JournalEntry]) -> list[JournalEntry]:
    """Add the objects' labels and the webhook's message, and mend the state of those that the data has overtaken."""
    entries = _with_objects_of_records(session, entries)
    labels = labels_of(session, (each for entry in entries for each in entry.objects))
    messages = {}
    if any(entry.kind == ACTION for entry in entries):
        messages = {message.body["decision"]: message.to_row() for message in read_outbox(session.ledger)}
    open_conflicts = []
    if any(entry.conflict for entry in entries):
        conflicts = session.table_sql(Namespace.FORGE.table("conflicts"))
        query = f"SELECT type, object, property, [c.value FOR c IN candidates] FROM ({conflicts})"
        open_conflicts = session.engine.rows(query)

    def state_of(entry: JournalEntry) -> State:
        is_reopened = entry.state == "in force" and any(is_about_conflict(entry, *row) for row in open_conflicts)
        return "reopened" if is_reopened else entry.state

    return [
        replace(
            entry,
            state=state_of(entry),
            labels={each: labels.get(each) for each in entry.objects},
            message=messages.get(entry.id),
        )
        for entry in entries
    ]


def is_about_conflict(entry: JournalEntry, type_: str, key: str, name: str, candidates: Sequence[str]) -> bool:
    """Return whether an entry decided an open conflict, or an earlier form of it that had other candidates too."""
    if entry.conflict is None or (entry.objects[0], entry.conflict["property"]) != ((type_, key), name):
        return False
    return entry.objects[1][1] in candidates or len(set(candidates) & set(entry.conflict["candidates"])) > 1


class _LaterEdits:
    """Tells the state of the edits in force, which have to be added from the newest to the oldest."""

    def __init__(self, instant: datetime) -> None:
        self._instant = instant
        #: By table, object, property and, in a set, value: when the earliest of the edits so far begins.
        self._begins: dict[tuple[str, str, str, str | None], datetime] = {}

    def add(self, edit: Decision) -> State:
        begins = edit_valid_from(edit)
        if "effect" in edit.about:
            return "scheduled" if begins > self._instant else "in force"
        edited: list[tuple[str, str, str, str | None]] = []
        for name in edit.about["set"]:
            changes = set_changes(edit.about, name)
            values: Sequence[str | None] = [*changes.added, *changes.removed] if changes else [None]
            edited += [(edit.dataset, edit.about["object"], name, value) for value in values]
        if not edited:
            return "recorded"
        is_replaced = all(each in self._begins and self._begins[each] <= max(begins, self._instant) for each in edited)
        self._begins |= {each: min(begins, self._begins.get(each, begins)) for each in edited}
        if is_replaced:
            return "replaced"
        return "scheduled" if begins > self._instant else "in force"


def _signature(decision: Decision, mask: TypeMask) -> Signature:
    reason = mask_if(decision.reason, hides_free_text(mask)) if decision.reason else None
    return Signature(decision.decided_by, decision.decided_at, reason)


def _with_subjects(session: Session, entry: JournalEntry, decision: Decision, mask: TypeMask) -> JournalEntry:
    about = decision.about
    if decision.kind in MATCH_KINDS:
        return entry if mask.record else replace(entry, records=tuple(about["records"]))
    if decision.kind == ACTION:
        has_effect = about["set"] or "effect" in about
        begins = edit_valid_from(decision) if has_effect and "valid_from" not in mask.times else None
        objects = [(entry.type, about["object"])]
        if TableName.parse(entry.table).is_link:
            objects = list(
                zip(session.tables.link_ends(entry.table), split_composite_key(about["object"]), strict=False)
            )
        return replace(entry, objects=() if mask.key else tuple(objects), begins=begins)
    published = session.tables.published.get(entry.table)
    if decision.kind != CONFLICT or published is None or hides_conflict(mask, about["reference"]):
        return entry
    target = next((p.target for p in published.model.references if p.name == about["reference"]), None)
    if target is None:
        return entry
    own_type, chosen_type = (entry.type, target.name) if is_about_referrer(decision) else (target.name, entry.type)
    conflict = {"id": about["conflict"], "property": about["property"], "candidates": about["candidates"]}
    return replace(entry, objects=((own_type, about["object"]), (chosen_type, about["chosen"])), conflict=conflict)


def _with_objects_of_records(session: Session, entries: Sequence[JournalEntry]) -> list[JournalEntry]:
    keys = {
        type_: objects_of_records(session, type_, (each for e in entries if e.type == type_ for each in e.records))
        for type_ in {entry.type for entry in entries if entry.records}
    }
    result = []
    for entry in entries:
        found = [(entry.type, keys[entry.type][record]) for record in entry.records if record in keys[entry.type]]
        if entry.state == "in force" and len(found) == 2 and (found[0] == found[1]) != (entry.kind == CONFIRM):
            entry = replace(entry, state="overruled")
        result.append(replace(entry, objects=tuple(dict.fromkeys(found))) if found else entry)
    return result


def _searchable_text(entry: JournalEntry) -> str:
    signatures = filter(None, (entry.made, entry.undone))
    parts = [str(entry.id), entry.type, entry.summary, entry.state, *(key for _, key in entry.objects)]
    parts += [text or "" for signature in signatures for text in (signature.by, signature.reason)]
    parts += [label or "" for label in (entry.labels or {}).values()]
    return " ".join(parts).replace(MASK, "")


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
    purpose = {CREATES: "to create", REMOVES: "to remove"}.get(about.get("effect", ""), "on")
    summary = f"Ran {about['action']} {purpose} {mask_if(about['object'], mask.key)}"
    values = [_edit_summary(about, name, mask) for name in about["set"]]
    return f"{summary}: {', '.join(values)}" if values else summary


def _edit_summary(about: Mapping[str, Any], name: str, mask: TypeMask) -> str:
    changes = set_changes(about, name)
    if changes is None or name in mask.properties:
        return f"{name} = {mask_if(about['set'][name], name in mask.properties) or 'nothing'}"
    verbs = {"gains": changes.added, "loses": changes.removed}
    parts = [f"{verb} {'; '.join(values)}" for verb, values in verbs.items() if values]
    return f"{name} {' and '.join(parts) or 'stays as it is'}"
