"""Records what people decide: conflicts, matches, withdrawals, and undoing any of them.

A decision goes into the ledger at once, and takes effect with the next build. No lock is held while it is checked.
Instead each function first reads the decisions so far, and the ledger refuses the new one with a
`CommitConflictError` if another was recorded since.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from forge_dagster.build.workspace import Workspace
from forge_dagster.core.errors import ErrorCode, ForgeError, InvalidError
from forge_dagster.core.quoting import literal
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import LAST_DECISION_NOTE
from forge_dagster.core.wording import format_list, suggest
from forge_dagster.ingest.withdrawal import WITHDRAW
from forge_dagster.ontology.matching.contradictions import find_contradiction
from forge_dagster.ontology.matching.outcomes import why_cannot_join, why_undo_changes_nothing
from forge_dagster.ontology.model import records_table
from forge_dagster.ontology.published import PublishedType
from forge_dagster.services import outbox
from forge_dagster.services.decision_kinds import CONFIRM, CONFLICT, MATCH_KINDS, decided_table
from forge_dagster.services.matching import look_up_pair, stored_graph
from forge_dagster.services.session import Session, open_session
from forge_dagster.store.records import ERASED, Decision, Delivery, OutboxMessage, active_decisions, now


@dataclass(frozen=True)
class _OpenConflict:
    """A conflict that the published state of an object type lists."""

    table: str
    #: The id of the last decision that this state was built with.
    built_until: int
    #: What a decision stores about the conflict.
    about: dict[str, Any]


def resolve_conflict(workspace: Workspace, conflict_id: str, chosen: str, reason: str, role: str | None) -> Decision:
    """Decide an open conflict for one of its candidates."""
    conflict_id = conflict_id.strip()
    decisions = workspace.store.ledger.decisions()
    with open_session(workspace, role) as session:
        session.policy.require_conflict_right()
        if not reason.strip():
            raise InvalidError("A decision needs a reason.", hint="Say why, for whoever reads it later.")
        # A conflict that the caller may not resolve is treated like one that does not exist, decided or not.
        conflict = _find_conflict(session, conflict_id)
        earlier_choices = [
            decision
            for decision in active_decisions(decisions)
            if decision.about.get("conflict") == conflict_id and session.policy.can_undo(decision)
        ]

    for earlier in earlier_choices:
        # A conflict that is open although a build has applied the earlier choice needs a new one.
        if conflict is None or earlier.id > conflict.built_until:
            message = f"{earlier.decided_by} has decided {conflict_id} for {earlier.about['chosen']}."
            raise _already_decided(message, earlier, f"To change that, run forge undo {earlier.id} and build.")
    if conflict is None:
        hint = "forge.conflicts lists the open ones. An id changes when its candidates do."
        raise ForgeError(f'There is no open conflict "{conflict_id}".', hint=hint, code=ErrorCode.NOT_FOUND)
    about = conflict.about
    if chosen not in about["candidates"]:
        raise ForgeError(
            f'"{chosen}" is no candidate for {about["property"]} of {about["object"]}.',
            hint=f"Choose from: {format_list(about['candidates'], 12)}.",
            code=ErrorCode.DECISION_REFUSED,
        )
    decision = Decision(conflict.table, CONFLICT, {**about, "chosen": chosen}, workspace.user_name, now(), reason)
    return workspace.store.ledger.record_decision(decision, decisions)


def _find_conflict(session: Session, conflict_id: str) -> _OpenConflict | None:
    """Return the open conflict with this id, if there is one that the caller may resolve."""
    candidates = "list_sort(list_distinct([c.value FOR c IN candidates]))"
    summary = f"{{conflict: id, type: type, object: object, property: property, candidates: {candidates}}}"
    for table, published in session.tables.published.items():
        model = published.model
        conflicts = published.scan_pinned(model.side_table("conflicts"))
        if conflicts is None:
            continue
        about = session.engine.value(f"SELECT {summary} FROM ({conflicts}) WHERE id = {literal(conflict_id)}")
        if about is None:
            continue
        # Where several objects compete for one target, the conflict is named after the one-to-one link.
        reference = next(prop.name for prop in model.slots if about["property"] in (prop.name, prop.one_to_one))
        if session.policy.can_resolve_conflict(table, reference):
            about |= {"reference": reference, "version": model.number}
            return _OpenConflict(table, published.state.notes[LAST_DECISION_NOTE], about)
    return None


def decide_pair(
    workspace: Workspace, kind: str, type_: str, left: str, right: str, reason: str, role: str | None
) -> Decision:
    """Record that two records are one object (`CONFIRM`) or are not (`REJECT`).

    The decision is refused if it contradicts other decisions, splits records that give the same primary key, or is a
    confirmation that cannot join the two objects whole.
    """
    decisions = workspace.store.ledger.decisions()
    with open_session(workspace, role) as session:
        decision = _validated_pair_decision(session, decisions, kind, type_, sorted([left, right]))
    return workspace.store.ledger.record_decision(replace(decision, reason=reason), decisions)


def confirmation_refusal(session: Session, type_: str, left: str, right: str) -> ForgeError | None:
    """Return the error with which a confirmation of two records would be refused, or None. Nothing is recorded."""
    try:
        _validated_pair_decision(session, session.ledger.decisions(), CONFIRM, type_, sorted([left, right]))
    except ForgeError as error:
        if error.problems[0].code is ErrorCode.DECISION_REFUSED:
            return error
        raise
    return None


def _validated_pair_decision(
    session: Session, decisions: Sequence[Decision], kind: str, type_: str, records: list[str]
) -> Decision:
    published = session.tables.object_type(type_)
    session.policy.require_match_decision(published.model.table)
    look_up_pair(published, records)
    table = records_table(published.model.name)
    decision = Decision(table, kind, {"records": records}, session.workspace.user_name, now(), reason="")
    others = [other for other in active_decisions(decisions) if other.dataset == table]
    _validate_pair(decision, others, _keys_of_decided_records(published, [*others, decision]))
    graph = stored_graph(published, decisions) if kind == CONFIRM else None
    if graph and (obstacle := why_cannot_join(graph, decision)):
        message = f"This cannot join the two objects: {obstacle.reason}."
        raise ForgeError(message, hint=obstacle.way_out, code=ErrorCode.DECISION_REFUSED)
    return decision


def _keys_of_decided_records(published: PublishedType, decisions: Sequence[Decision]) -> dict[str, str]:
    """Return the primary key that each record gives, for the records that the decisions name and that still exist."""
    records = literal(sorted({record for decision in decisions for record in decision.about["records"]}))
    features = published.scan_pinned(published.model.side_table("features"))
    return dict(published.engine.rows(f"SELECT record, key::TEXT FROM ({features}) WHERE record IN {records}"))


def _validate_pair(decision: Decision, others: Sequence[Decision], keys: Mapping[str, str]) -> None:
    """Raise if a decision about a pair repeats or contradicts what is known."""
    about_same_pair = [other for other in others if other.about == decision.about]
    for other in about_same_pair:
        if other.kind == decision.kind:
            message = f"{other.decided_by} has {other.kind}ed this pair already, in decision {other.id}."
            raise _already_decided(message, other)
    if facts := find_contradiction(decision, others, keys):
        contradicts_keys_alone = find_contradiction(decision, [], keys)
        hints = ["Correct the key in a source." if contradicts_keys_alone else "Undo one of these decisions first."]
        hints += [f"{other.decided_by} made decision {other.id}." for other in about_same_pair]
        message = f"This contradicts what is known: {'; '.join(facts)}."
        raise ForgeError(message, hint=" ".join(hints), code=ErrorCode.DECISION_REFUSED)


def withdraw(workspace: Workspace, source: str, number_or_path: str, reason: str, role: str | None) -> Decision:
    """Take a delivery's rows out of its source. A path means the latest delivery under it that is not withdrawn."""
    ledger = workspace.store.ledger
    decisions = ledger.decisions()
    with open_session(workspace, role) as session:
        session.policy.require_unrestricted("withdraw deliveries")
    candidates = _find_deliveries(ledger.deliveries(), source, number_or_path)
    source = candidates[0].source
    withdrawals = {
        decision.about["delivery"]: decision
        for decision in active_decisions(decisions)
        if decision.kind == WITHDRAW and decision.dataset == source
    }
    remaining = [delivery for delivery in candidates if delivery.number not in withdrawals]
    if not remaining:
        earlier = withdrawals[candidates[-1].number]
        message = f"{earlier.decided_by} has withdrawn {candidates[-1].path} already, in decision {earlier.id}."
        raise _already_decided(message, earlier)
    about = {"delivery": remaining[-1].number, "path": remaining[-1].path}
    return ledger.record_decision(Decision(source, WITHDRAW, about, workspace.user_name, now(), reason), decisions)


def _find_deliveries(deliveries: Sequence[Delivery], name: str, number_or_path: str) -> list[Delivery]:
    """Return a source's accepted deliveries with this path, or else the one with this number. Raise if none."""
    accepted = [delivery for delivery in deliveries if delivery.number]
    sources = [delivery.source for delivery in accepted]
    if (source := find_name(name, sources)) is None:
        message = f'No source "{name}" has taken a delivery.'
        raise InvalidError(message, hint=suggest(name, sources), code=ErrorCode.UNKNOWN_NAME, fields={"source": name})
    of_source = [delivery for delivery in accepted if delivery.source == source]
    spellings = number_or_path, Path(number_or_path).as_posix()
    by_path = [delivery for delivery in of_source if delivery.path in spellings]
    by_number = [delivery for delivery in of_source if str(delivery.number) == number_or_path]
    if not by_path and not by_number:
        raise ForgeError(
            f'{source} has no delivery "{number_or_path}".',
            hint=f"{suggest(number_or_path, (delivery.path for delivery in of_source))} forge.deliveries lists them.",
            code=ErrorCode.NOT_FOUND,
            fields={"source": source},
        )
    return by_path or by_number


def undo(workspace: Workspace, decision_id: int, reason: str, role: str | None) -> str | None:
    """Record that a decision no longer counts. A webhook that heard of an action hears of its undoing too.

    If the decision is about two records that stay as they are all the same, return a sentence that says why.
    """
    ledger = workspace.store.ledger
    decisions = ledger.decisions()
    original = next(
        (other for other in decisions if other.id == decision_id and not other.undoes and other.kind != ERASED), None
    )
    with open_session(workspace, role) as session:
        session.policy.require_undo(original)
        warning = _why_undo_is_overridden(session, original, decisions) if original else None
    if original is None:
        raise ForgeError(
            f"There is no decision {decision_id}.",
            hint="forge.decisions lists them.",
            code=ErrorCode.NOT_FOUND,
            fields={"decision": decision_id},
        )
    if earlier_undo := next((other for other in decisions if other.undoes == decision_id), None):
        raise _already_decided(f"{earlier_undo.decided_by} has undone decision {decision_id} already.", original)

    undoing = replace(original, decided_by=workspace.user_name, decided_at=now(), reason=reason, undoes=decision_id)
    first_message = next((message for message in ledger.messages() if message.decision == decision_id), None)
    if first_message is None:
        ledger.record_decision(undoing, decisions)
        return warning
    message = OutboxMessage(first_message.webhook, {**first_message.body, "event": "undone"})
    ledger.record_decision(undoing, decisions, message)
    outbox.send_now(workspace, message)
    return warning


def _why_undo_is_overridden(session: Session, original: Decision, decisions: Sequence[Decision]) -> str | None:
    published = session.tables.published.get(decided_table(original)) if original.kind in MATCH_KINDS else None
    graph = published and stored_graph(published, [other for other in decisions if other is not original])
    return why_undo_changes_nothing(graph, original) if graph else None


def _already_decided(message: str, earlier: Decision, hint: str = "") -> ForgeError:
    return ForgeError(message, hint=hint, code=ErrorCode.DECISION_REFUSED, fields={"decision": earlier.id})
