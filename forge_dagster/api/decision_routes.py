"""The routes that run actions, list what waits for a person, decide it, and undo decisions."""

from dataclasses import asdict

from starlette.exceptions import HTTPException

from forge_dagster.api import inputs
from forge_dagster.api.call import Call, Json, PageRead, Route, named
from forge_dagster.api.inputs import as_text
from forge_dagster.api.json_values import typed_values
from forge_dagster.core.quoting import literal
from forge_dagster.services import decisions
from forge_dagster.services.actions import act
from forge_dagster.services.conflict_queue import CONFLICT_ORDER, open_conflicts_sql
from forge_dagster.services.journal import JournalEntry, journal_entries, with_details
from forge_dagster.services.review_queue import ORDERS, open_reviews_sql, with_teaching_value_sql
from forge_dagster.services.session import Session

IDEMPOTENCY_HEADER = "Idempotency-Key"


def run_action(call: Call, given: inputs.ActionRequest) -> Json:
    actions = call.workspace.compiled().consumers.actions
    action = actions[named("action", call.path["name"], actions)]
    report = act(
        call.workspace,
        action.spec.action,
        given.key,
        {name: as_text(value) for name, value in given.parameters.items()},
        reason=given.reason,
        valid_from=given.valid_from,
        role=call.role,
        dry_run=given.dry_run,
        idempotency_key=call.headers.get(IDEMPOTENCY_HEADER) or None,
    )
    with call.open() as session:
        version = session.tables.published[action.table].model.versions[action.version - 1]
        masked = session.policy.mask_of(action.table).properties
        texts = {name: text for name, text in report.set.items() if name not in masked}
        values = typed_values(session.engine, [(version.get_property(name), text) for name, text in texts.items()])
    return {
        "decision": report.decision or None,
        "action": report.action,
        "type": report.type,
        "key": report.key,
        "effect": report.effect or "edits",
        "set": dict(zip(texts, values, strict=True)),
        "notification": report.notification,
    }


def list_reviews(call: Call, given: inputs.ReviewRead) -> Json:
    with call.open_page(given) as page:
        reviews = with_teaching_value_sql(open_reviews_sql(page.session))
        return _queue_page(page, reviews, given.type, ORDERS[given.order])


def decide_pair(call: Call, given: inputs.PairDecision) -> Json:
    with call.open() as session:
        type_ = _type_name(session, given.type)
    pair = given.left_record, given.right_record
    return {"decision": decisions.decide_pair(call.workspace, given.verdict, type_, *pair, given.reason, call.role).id}


def list_conflicts(call: Call, given: inputs.QueueRead) -> Json:
    with call.open_page(given) as page:
        conflicts = open_conflicts_sql(page.session, journal_entries(page.session))
        return _queue_page(page, conflicts, given.type, CONFLICT_ORDER)


def resolve_conflict(call: Call, given: inputs.ConflictDecision) -> Json:
    decision = decisions.resolve_conflict(call.workspace, call.path["id"], given.choose, given.reason, call.role)
    return {"decision": decision.id}


def _queue_page(page: PageRead, rows: str, type_: str | None, order: str) -> Json:
    if type_ is not None:
        rows = f"FROM ({rows}) WHERE type = {literal(_type_name(page.session, type_))}"
    return page.answer(page.session.engine.records(f"FROM ({rows}) ORDER BY {order} {page.sql}"))


def _type_name(session: Session, name: str) -> str:
    return named("object type", name, (published.model.name for published in session.tables.published.values()))


def list_decisions(call: Call, given: inputs.QueueRead) -> Json:
    with call.open_page(given) as page:
        type_ = None if given.type is None else _type_name(page.session, given.type)
        entries = [entry for entry in journal_entries(page.session) if type_ in (None, entry.type)]
        fetched = with_details(page.session, entries[page.offset : page.offset + page.limit])
        return page.answer([_decision_json(entry) for entry in fetched])


def _decision_json(entry: JournalEntry) -> Json:
    return {
        "id": entry.id,
        "kind": entry.kind,
        "type": entry.type,
        "summary": entry.summary,
        "objects": [{"type": type_, "key": key} for type_, key in entry.objects],
        "state": entry.state,
        "made": asdict(entry.made),
        "undone": asdict(entry.undone) if entry.undone else None,
        "may_undo": entry.may_undo,
    }


def undo(call: Call, given: inputs.Reasoned) -> Json:
    text = call.path["id"]
    if not (text.isascii() and text.isdigit() and len(text) < 16):
        raise HTTPException(404, f'There is no decision "{text}".')
    return {"decision": int(text), "warning": decisions.undo(call.workspace, int(text), given.reason, call.role)}


ROUTES = [
    Route("POST", "/actions/{name}", run_action, inputs.ActionRequest, decides=True),
    Route("GET", "/reviews", list_reviews, inputs.ReviewRead),
    Route("POST", "/reviews", decide_pair, inputs.PairDecision, decides=True),
    Route("GET", "/conflicts", list_conflicts, inputs.QueueRead),
    Route("POST", "/conflicts/{id}", resolve_conflict, inputs.ConflictDecision, decides=True),
    Route("GET", "/decisions", list_decisions, inputs.QueueRead),
    Route("POST", "/decisions/{id}/undo", undo, inputs.Reasoned, decides=True),
]
