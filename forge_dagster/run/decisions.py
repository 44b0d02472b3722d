"""What people decide. A decision goes into the ledger at once, and takes effect with the next build."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from forge_dagster.errors import ForgeError, InvalidError, listed, suggest
from forge_dagster.identity.contradictions import contradiction
from forge_dagster.ontology.model import records_table
from forge_dagster.quoting import literal
from forge_dagster.run import outbox
from forge_dagster.run.matching import identified, keys_of
from forge_dagster.run.moment import Moment
from forge_dagster.run.reading import reader
from forge_dagster.run.tables import Tables
from forge_dagster.run.workspace import Workspace
from forge_dagster.sources.withdrawal import WITHDRAW
from forge_dagster.store.records import Decision, Message, in_force, now
from forge_dagster.tables import DECIDED, find_name


def resolve_conflict(workspace: Workspace, conflict: str, chosen: str, reason: str) -> Decision:
    if not reason.strip():
        raise InvalidError("A decision needs a reason.", hint="Say why, for whoever reads it later.")
    ledger = workspace.store.ledger
    decisions = ledger.decisions()
    table, built, about = next(_conflicts(workspace, conflict.strip()), (None, 0, {}))
    for each in in_force(decisions):
        if each.about.get("conflict") == conflict.strip() and (table is None or each.id > built):
            what = f"{each.decided_by} has decided {conflict} for {each.about['chosen']}."
            raise ForgeError(what, hint=f"To change that, run forge undo {each.id} and build.")
    if table is None:
        hint = "forge.conflicts lists the open ones. An id changes when its candidates do."
        raise ForgeError(f'There is no open conflict "{conflict}".', hint=hint)
    if chosen not in about["candidates"]:
        hint = f"Choose from: {listed(about['candidates'], 12)}."
        raise ForgeError(f'"{chosen}" is no candidate for {about["property"]} of {about["object"]}.', hint=hint)
    decision = Decision(table, "conflict", {**about, "chosen": chosen}, workspace.person, now(), reason)
    return ledger.decide(decision, decisions)


def decide_pair(workspace: Workspace, kind: str, type_: str, left: str, right: str, reason: str) -> Decision:
    """`kind` is confirm or reject. It is refused if it would contradict other decisions or a primary key."""
    ledger, records = workspace.store.ledger, sorted([left, right])
    decisions = ledger.decisions()
    with reader(workspace) as engine:
        published = identified(Tables(engine, ledger, Moment.of(ledger, None, None)), type_)
        keys_of(published, records)
        decision = Decision(
            records_table(published.model.name), kind, {"records": records}, workspace.person, now(), reason
        )
        others = [each for each in in_force(decisions) if each.dataset == decision.dataset]
        named = literal(sorted({record for each in (*others, decision) for record in each.about["records"]}))
        features = published.part(published.model.side_table("features"))
        keys = dict(engine.rows(f"SELECT record, key::TEXT FROM ({features}) WHERE record IN {named}"))
    if same := next((each for each in others if (each.kind, each.about) == (kind, decision.about)), None):
        raise ForgeError(f"{same.decided_by} has {kind}ed this pair already, in decision {same.id}.")
    if chain := contradiction(decision, others, keys):
        hint = "Undo one of these decisions first." if "decision" in "".join(chain) else "Correct the key in a source."
        hint += "".join(
            f" {each.decided_by} made decision {each.id}." for each in others if each.about == decision.about
        )
        raise ForgeError(f"This contradicts what is known: {'; '.join(chain)}.", hint=hint)
    return ledger.decide(decision, decisions)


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
        each.about["delivery"]: each for each in in_force(decisions) if (each.dataset, each.kind) == (source, WITHDRAW)
    }
    if not (standing := [each for each in named if each.number not in gone]):
        earlier = gone[named[-1].number]
        raise ForgeError(f"{earlier.decided_by} has withdrawn {named[-1].path} already, in decision {earlier.id}.")
    about = {"delivery": standing[-1].number, "path": standing[-1].path}
    return ledger.decide(Decision(source, WITHDRAW, about, workspace.person, now(), reason), decisions)


def undo(workspace: Workspace, number: int, reason: str) -> None:
    """Whoever was told of an action is told of its undoing."""
    ledger = workspace.store.ledger
    decisions = ledger.decisions()
    if earlier := next((each for each in decisions if each.undoes == number), None):
        raise ForgeError(f"{earlier.decided_by} has undone decision {number} already.")
    if (undone := next((each for each in in_force(decisions) if each.id == number), None)) is None:
        raise ForgeError(f"There is no decision {number}.", hint="forge.decisions lists them.")
    decision = Decision(undone.dataset, undone.kind, undone.about, workspace.person, now(), reason, undoes=number)
    told = next((each for each in ledger.messages() if each.decision == number), None)
    message = told and Message(told.webhook, {**told.body, "event": "undone"})
    ledger.decide(decision, decisions, message)
    if message:
        outbox.send_now(workspace, message)


def _conflicts(workspace: Workspace, conflict: str) -> Iterator[tuple[str | None, int, dict[str, Any]]]:
    """The dataset that has this open conflict, the last decision that it was built with, and what is contested."""
    ledger, found = workspace.store.ledger, []
    with reader(workspace) as engine:
        for table, published in Tables(engine, ledger, Moment.of(ledger, None, None)).published.items():
            if rows := published.part(published.model.side_table("conflicts")):
                values = "list_sort(list_distinct([each.value FOR each IN candidates]))"
                about = f"{{conflict: id, type: type, object: object, property: property, candidates: {values}}}"
                if row := engine.value(f"SELECT {about} FROM ({rows}) WHERE id = {literal(conflict)}"):
                    slot = next(s for s in published.model.slots if row["property"] in (s.name, s.one_to_one))
                    more = {"reference": slot.name, "version": published.model.number}
                    found.append((table, published.state.notes[DECIDED], {**row, **more}))
    return iter(found)
