"""What people decide. A decision goes into the ledger at once, and takes effect with the next build."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from forge_dagster.build.workspace import Workspace
from forge_dagster.core.errors import ForgeError, InvalidError
from forge_dagster.core.quoting import literal
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import LAST_DECISION_NOTE
from forge_dagster.core.wording import format_list, suggest
from forge_dagster.ingest.withdrawal import WITHDRAW
from forge_dagster.ontology.matching.contradictions import find_contradiction
from forge_dagster.ontology.model import records_table
from forge_dagster.services import outbox
from forge_dagster.services.matching import keys_and_objects, type_with_identity
from forge_dagster.services.point_in_time import PointInTime
from forge_dagster.services.query import open_read_engine
from forge_dagster.services.readable_tables import ReadableTables
from forge_dagster.store.records import Decision, OutboxMessage, active_decisions, now


def resolve_conflict(workspace: Workspace, conflict: str, chosen: str, reason: str) -> Decision:
    if not reason.strip():
        raise InvalidError("A decision needs a reason.", hint="Say why, for whoever reads it later.")
    ledger = workspace.store.ledger
    decisions = ledger.decisions()
    table, built, about = next(_conflicts(workspace, conflict.strip()), (None, 0, {}))
    for each in active_decisions(decisions):
        if each.about.get("conflict") == conflict.strip() and (table is None or each.id > built):
            message = f"{each.decided_by} has decided {conflict} for {each.about['chosen']}."
            raise ForgeError(message, hint=f"To change that, run forge undo {each.id} and build.")
    if table is None:
        hint = "forge.conflicts lists the open ones. An id changes when its candidates do."
        raise ForgeError(f'There is no open conflict "{conflict}".', hint=hint)
    if chosen not in about["candidates"]:
        hint = f"Choose from: {format_list(about['candidates'], 12)}."
        raise ForgeError(f'"{chosen}" is no candidate for {about["property"]} of {about["object"]}.', hint=hint)
    decision = Decision(table, "conflict", {**about, "chosen": chosen}, workspace.user_name, now(), reason)
    return ledger.record_decision(decision, decisions)


def decide_pair(workspace: Workspace, kind: str, type_: str, left: str, right: str, reason: str) -> Decision:
    """`kind` is confirm or reject. It is refused if it would contradict other decisions or a primary key."""
    ledger, records = workspace.store.ledger, sorted([left, right])
    decisions = ledger.decisions()
    with open_read_engine(workspace) as engine:
        published = type_with_identity(ReadableTables(engine, ledger, PointInTime.of(ledger, None, None)), type_)
        keys_and_objects(published, records)
        decision = Decision(
            records_table(published.model.name), kind, {"records": records}, workspace.user_name, now(), reason
        )
        others = [each for each in active_decisions(decisions) if each.dataset == decision.dataset]
        named = literal(sorted({record for each in (*others, decision) for record in each.about["records"]}))
        features = published.scan_pinned(published.model.side_table("features"))
        keys = dict(engine.rows(f"SELECT record, key::TEXT FROM ({features}) WHERE record IN {named}"))
    if same := next((each for each in others if (each.kind, each.about) == (kind, decision.about)), None):
        raise ForgeError(f"{same.decided_by} has {kind}ed this pair already, in decision {same.id}.")
    if chain := find_contradiction(decision, others, keys):
        hint = "Undo one of these decisions first." if "decision" in "".join(chain) else "Correct the key in a source."
        hint += "".join(
            f" {each.decided_by} made decision {each.id}." for each in others if each.about == decision.about
        )
        raise ForgeError(f"This contradicts what is known: {'; '.join(chain)}.", hint=hint)
    return ledger.record_decision(decision, decisions)


def withdraw(workspace: Workspace, name: str, which: str, reason: str) -> Decision:
    """`which` is a delivery's number or path."""
    workspace.require_branch()
    ledger = workspace.store.ledger
    decisions, accepted = ledger.decisions(), [each for each in ledger.deliveries() if each.number]
    if (source := find_name(name, (each.source for each in accepted))) is None:
        hint = suggest(name, (each.source for each in accepted))
        raise InvalidError(f'No source "{name}" has taken a delivery.', hint=hint)
    own, path = [each for each in accepted if each.source == source], Path(which).as_posix()
    named = [each for each in own if each.path == path] or [each for each in own if str(each.number) == which]
    if not named:
        hint = f"{suggest(which, (each.path for each in own))} forge.deliveries lists them."
        raise ForgeError(f'{source} has no delivery "{which}".', hint=hint)
    gone = {
        each.about["delivery"]: each
        for each in active_decisions(decisions)
        if (each.dataset, each.kind) == (source, WITHDRAW)
    }
    if not (standing := [each for each in named if each.number not in gone]):
        earlier = gone[named[-1].number]
        raise ForgeError(f"{earlier.decided_by} has withdrawn {named[-1].path} already, in decision {earlier.id}.")
    about = {"delivery": standing[-1].number, "path": standing[-1].path}
    return ledger.record_decision(Decision(source, WITHDRAW, about, workspace.user_name, now(), reason), decisions)


def undo(workspace: Workspace, number: int, reason: str) -> None:
    """Whoever was told of an action is told of its undoing."""
    ledger = workspace.store.ledger
    decisions = ledger.decisions()
    if earlier := next((each for each in decisions if each.undoes == number), None):
        raise ForgeError(f"{earlier.decided_by} has undone decision {number} already.")
    if (undone := next((each for each in active_decisions(decisions) if each.id == number), None)) is None:
        raise ForgeError(f"There is no decision {number}.", hint="forge.decisions lists them.")
    decision = Decision(undone.dataset, undone.kind, undone.about, workspace.user_name, now(), reason, undoes=number)
    told = next((each for each in ledger.messages() if each.decision == number), None)
    message = told and OutboxMessage(told.webhook, {**told.body, "event": "undone"})
    ledger.record_decision(decision, decisions, message)
    if message:
        outbox.send_now(workspace, message)


def _conflicts(workspace: Workspace, conflict: str) -> Iterator[tuple[str | None, int, dict[str, Any]]]:
    """The dataset that has this open conflict, the last decision that it was built with, and what is contested."""
    ledger, found = workspace.store.ledger, []
    with open_read_engine(workspace) as engine:
        for table, published in ReadableTables(engine, ledger, PointInTime.of(ledger, None, None)).published.items():
            if rows := published.scan_pinned(published.model.side_table("conflicts")):
                values = "list_sort(list_distinct([each.value FOR each IN candidates]))"
                about = f"{{conflict: id, type: type, object: object, property: property, candidates: {values}}}"
                if row := engine.value(f"SELECT {about} FROM ({rows}) WHERE id = {literal(conflict)}"):
                    prop = next(s for s in published.model.slots if row["property"] in (s.name, s.one_to_one))
                    more = {"reference": prop.name, "version": published.model.number}
                    found.append((table, published.state.notes[LAST_DECISION_NOTE], {**row, **more}))
    return iter(found)
