"""Decides what to build and what to check again. `forge build`, `forge status` and the sensor all ask here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal

from forge_dagster.digest import digest
from forge_dagster.errors import listed
from forge_dagster.plan.arrivals import LandingFile
from forge_dagster.plan.outline import CheckNode, Node, Outline
from forge_dagster.store.ledger import Head
from forge_dagster.store.records import CheckResult, Entry, microseconds, now
from forge_dagster.tables import DECIDED, LANDING, VALID, TableState

UNCHANGED = "the result is unchanged"
#: Marks the attempt of a failure that the machine caused, as with a full disk. It is stale again after a while.
PASSING, RETRY_AFTER = "passing ", timedelta(minutes=5)


def code_changes(node: Node, head: Head) -> list[str]:
    """How the node's code differs from the code that built its tables. Any of these calls for a full build."""
    entry = head.in_force.get(node.name)
    if entry is None or node.name not in head.states:
        return ["never built"]
    changed = [part for part in {**entry.code, **node.code} if entry.code.get(part) != node.code.get(part)]
    return [f"{listed(changed)} changed"] if changed else []


def outdated(node: Node, head: Head) -> str | None:
    """Why tables that an earlier release built need a full build, if they do."""
    entry = head.in_force.get(node.name)
    return entry.outdated if entry and node.name in head.states else None


def reasons_to_build(node: Node, head: Head, pending: Sequence[LandingFile]) -> list[str]:
    reasons = code_changes(node, head)
    if correction := outdated(node, head):
        reasons.append(correction)
    if pending:
        reasons.append(f"new file{'s' if pending[1:] else ''} {listed((file.path for file in pending), 2)}")
    elif node.kind == "raw" and not reasons and head.latest[node.name].status == "failed":
        reasons.append("the refused file is gone")
    if node.name in head.states:
        pins = head.in_force[node.name].inputs
        moved = [
            t for t in node.inputs if t in pins and (t not in head.states or head.states[t].version != pins[t].version)
        ]
        notes = head.states[node.name].notes
        if _has_new_decision(node, head):
            reasons.append("a new decision")
        if node.kind == "raw" and notes.get(LANDING, node.landing) != node.landing:
            reasons.append("path changed")
        if node.kind == "object" and node.helper:
            return _reasons_of_objects(node, head.in_force.get(node.helper), head, reasons, moved)
        if moved:
            reasons.append(f"{listed(moved)} changed")
    return reasons


def _has_new_decision(node: Node, head: Head) -> bool:
    """A withdrawal is a decision about a source, which its raw table has to follow too."""
    notes = head.states[node.name].notes
    if node.kind != "raw":
        return bool(head.decided.get(node.name, 0) > notes.get(DECIDED, 0))
    if DECIDED not in notes and node.dataset in head.states:
        # Format 1 noted it in the source alone.
        notes = head.states[node.dataset].notes
    return bool(head.decided.get(node.dataset, 0) > notes.get(DECIDED, 0))


def _reasons_of_objects(node: Node, records: Entry | None, head: Head, own: list[str], moved: list[str]) -> list[str]:
    """They are built whenever their records were, and for the same reason."""
    reasons, notes = list(own), head.states[node.name].notes
    owners = (table.partition("." if table.startswith("records.") else "_")[2] for table in moved)
    names = list(dict.fromkeys(owners))
    others = [name for name in names if f"records.{name}" != node.helper]
    if records and (records.id > head.in_force[node.name].id or others != names):
        reasons += [part for part in records.reason.split("; ") if part != UNCHANGED]
    if others:
        reasons.append(f"the records of {listed(others)} changed")
    if (until := notes.get(VALID, (None, None))[1]) is not None and until <= microseconds(now()):
        reasons.append("a valid time began or ended")
    return list(dict.fromkeys(reasons))


def basis(check: CheckNode, states: Mapping[str, TableState]) -> dict[str, str | None]:
    """What a verdict depends on, besides the checked rows and the clock."""
    referred = states.get(check.refers) if check.refers else None
    found = {"expectation": check.digest, "referred": referred.version if referred else None, "masks": check.masks}
    return found | {"method": check.method} if check.method else found


def stands(result: CheckResult, check: CheckNode, states: Mapping[str, TableState]) -> bool:
    """Whether a verdict still applies to the rows that it was made on."""
    expired = result.expires_at is not None and datetime.fromisoformat(result.expires_at) < now()
    return result.basis == basis(check, states) and not expired


def reasons_to_check(node: Node, head: Head) -> list[str]:
    """Why the verdicts on a current dataset no longer stand."""
    entry = head.in_force[node.name]
    results = {result.name: result for result in entry.checks}
    reasons = [] if head.latest[node.name].id == entry.id else ["the last attempt was rejected"]
    if list(results) != [check.name for check in node.checks]:
        return [*reasons, "expectations changed"]
    for check in node.checks:
        result = results[check.name]
        if result.basis["expectation"] != check.digest:
            reasons.append("expectations changed")
        elif result.basis.get("method") != check.method:
            reasons.append(f"an earlier release of FORGE may have misjudged {check.name}")
        elif result.basis["masks"] != check.masks:
            reasons.append("markings changed")
        elif result.basis != basis(check, head.states):
            reasons.append(f"{check.refers} changed")
        elif not stands(result, check, head.states):
            reasons.append(f"{check.name} ran out")
    return list(dict.fromkeys(reasons))


def refusal(node: Node, head: Head) -> str | None:
    """A dataset stays as it is while its helper fails, as for a refused file. This is why."""
    intake = head.latest.get(node.helper) if node.helper else None
    return intake.error if intake and intake.status == "failed" else None


def attempt(node: Node, head: Head, pending: Sequence[LandingFile]) -> str:
    """Everything that a build of this node would go by."""
    inputs = [table in head.states and head.states[table].version for table in node.inputs]
    checks = [basis(check, head.states) for check in node.checks]
    files = [(file.path, file.signature) for file in pending]
    return digest(
        node.code,
        inputs,
        checks,
        files,
        refusal(node, head),
        head.decided.get(node.name),
        head.decided.get(node.dataset) if node.kind == "raw" else None,
        *filter(None, [outdated(node, head)]),
    )


@dataclass(frozen=True)
class Standing:
    """Where a node stands. `failed` and `blocked` mean that nothing has changed since a build ended so."""

    node: Node
    status: Literal["current", "stale", "unchecked", "failed", "blocked"]
    reason: str = ""


def survey(outline: Outline, head: Head, pending: Mapping[str, Sequence[LandingFile]]) -> dict[str, Standing]:
    standings: dict[str, Standing] = {}
    for node in outline.nodes.values():
        files = pending.get(node.name, ())
        upstream = [name for name in node.after if standings[name].status == "stale"]
        inputs = [name for name in upstream if set(outline.nodes[name].tables) & set(node.inputs)]
        standings[node.name] = _standing(node, head, files, inputs, upstream)
    return standings


def _still_holds(failure: Entry, present: str) -> bool:
    return failure.attempt == present or (
        failure.attempt == PASSING + present and now() < failure.finished_at + RETRY_AFTER
    )


def _standing(node: Node, head: Head, files: Sequence[LandingFile], inputs: list[str], upstream: list[str]) -> Standing:
    reasons = reasons_to_build(node, head, files)
    if inputs or (upstream and reasons):
        return Standing(node, "stale", "; ".join(reasons) or f"{listed(inputs)} may change")
    last = head.latest.get(node.name)
    if last and last.status in ("failed", "blocked") and _still_holds(last, attempt(node, head, files)):
        return Standing(node, "failed" if last.status == "failed" else "blocked", last.error or last.reason)
    if reasons:
        return Standing(node, "stale", "; ".join(reasons))
    if reasons := reasons_to_check(node, head) or [f"{name} may change" for name in upstream]:
        return Standing(node, "unchecked", "; ".join(reasons))
    if (entry := head.in_force[node.name]).status == "failed":
        return Standing(node, "failed", entry.error or "")
    return Standing(node, "current")
