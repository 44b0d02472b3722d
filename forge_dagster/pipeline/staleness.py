"""Decides which steps to build and which to check again. `forge build`, `forge status` and the sensor all ask here.

A ledger entry records the digests of a step's code and the content version of each input. The step is stale if any
of them differs now. Everything here works on the manifest and the ledger alone, without reading any table.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from forge_dagster.core.digest import digest
from forge_dagster.core.reasons import Reason, ReasonCode, describe
from forge_dagster.core.table_names import Namespace, TableName
from forge_dagster.core.tables import DOCUMENTATION_NOTE, LANDING_PATH_NOTE, LAST_DECISION_NOTE, VALID_RANGE_NOTE
from forge_dagster.expectations.fingerprint import CheckNode, check_basis, is_still_valid
from forge_dagster.pipeline.landing_file import LandingFile
from forge_dagster.pipeline.manifest import Manifest, Node
from forge_dagster.store.ledger.ledger import Head
from forge_dagster.store.records import CheckResult, Entry, epoch_microseconds, now

#: Stored before the attempt digest of a failure that the machine caused, such as a full disk.
_TRANSIENT = "passing "
#: After this time, a step with such a failure is stale again.
RETRY_AFTER = timedelta(minutes=5)


@dataclass(frozen=True)
class NodeStatus:
    """What a build would do with a node. `failed` and `blocked` mean that another try would end the same way."""

    node: Node
    status: Literal["current", "stale", "unchecked", "failed", "blocked"]
    reasons: tuple[Reason, ...] = ()

    @property
    def reason(self) -> str:
        return describe(self.reasons)


def compute_statuses(
    manifest: Manifest, head: Head, pending: Mapping[str, Sequence[LandingFile]]
) -> dict[str, NodeStatus]:
    """Return the status of every node. `pending` holds the new landing files of those that take deliveries."""
    statuses: dict[str, NodeStatus] = {}
    for node in manifest.nodes.values():
        stale_upstream = [manifest.nodes[name] for name in node.after if statuses[name].status == "stale"]
        statuses[node.name] = _status(node, head, pending.get(node.name, ()), stale_upstream)
    return statuses


def _status(node: Node, head: Head, pending: Sequence[LandingFile], stale_upstream: list[Node]) -> NodeStatus:
    reasons = tuple(reasons_to_build(node, head, pending))
    if stale_upstream and reasons:
        return NodeStatus(node, "stale", reasons)
    if stale_inputs := tuple(other.name for other in stale_upstream if set(other.tables) & set(node.inputs)):
        return NodeStatus(node, "stale", (Reason(ReasonCode.INPUTS_MAY_CHANGE, stale_inputs),))

    last = head.latest.get(node.name)
    if last and last.status in ("failed", "blocked") and _would_end_alike(last, attempt_digest(node, head, pending)):
        return NodeStatus(node, "failed" if last.status == "failed" else "blocked", _failure_reasons(last))
    if reasons:
        return NodeStatus(node, "stale", reasons)

    # What is still stale upstream is only referred to by its checks.
    may_change = [Reason(ReasonCode.INPUTS_MAY_CHANGE, (other.name,)) for other in stale_upstream]
    if to_check := reasons_to_check(node, head) or may_change:
        return NodeStatus(node, "unchecked", tuple(to_check))
    if (published := head.in_force[node.name]).status == "failed":
        return NodeStatus(node, "failed", _failure_reasons(published))
    return NodeStatus(node, "current")


def _failure_reasons(entry: Entry) -> tuple[Reason, ...]:
    return (Reason(ReasonCode.FAILED, detail=entry.error),) if entry.error else entry.reasons


def code_changes(node: Node, head: Head) -> list[Reason]:
    """Return how the node's code differs from the code that built its tables. Any difference needs a full build."""
    entry = head.in_force.get(node.name)
    if entry is None or node.name not in head.states:
        return [Reason(ReasonCode.NEVER_BUILT)]
    changed = tuple(part for part in {**entry.code, **node.code} if entry.code.get(part) != node.code.get(part))
    return [Reason(ReasonCode.CODE_CHANGED, changed)] if changed else []


def pending_correction(node: Node, head: Head) -> str | None:
    """Return why tables that an earlier release of FORGE built need a full build, if they do."""
    entry = head.in_force.get(node.name)
    return entry.outdated if entry and node.name in head.states else None


def reasons_to_build(node: Node, head: Head, pending: Sequence[LandingFile]) -> list[Reason]:
    """Return why a node has to be built, given that everything before it is up to date."""
    reasons = code_changes(node, head)
    if correction := pending_correction(node, head):
        reasons.append(Reason(ReasonCode.CORRECTION, detail=correction))
    if pending:
        reasons.append(Reason(ReasonCode.NEW_FILES, tuple(file.path for file in pending)))
    elif node.takes_deliveries and not reasons and head.latest[node.name].status == "failed":
        reasons.append(Reason(ReasonCode.REFUSED_FILE_GONE))
    if node.name not in head.states:
        return reasons

    notes = head.states[node.name].notes
    if _has_new_decision(node, head):
        reasons.append(Reason(ReasonCode.NEW_DECISION))
    if node.takes_deliveries and notes.get(LANDING_PATH_NOTE, node.landing_path) != node.landing_path:
        reasons.append(Reason(ReasonCode.PATH_CHANGED))
    changed_inputs = _changed_inputs(node, head)
    if node.private_helper:
        reasons += _reasons_from_records(node, node.private_helper, head, changed_inputs)
    elif changed_inputs:
        reasons.append(Reason(ReasonCode.INPUTS_CHANGED, changed_inputs))
    _, valid_until = notes.get(VALID_RANGE_NOTE, (None, None))
    if valid_until is not None and valid_until <= epoch_microseconds(now()):
        reasons.append(Reason(ReasonCode.VALID_TIME_PASSED))
    return list(dict.fromkeys(reasons))


def _changed_inputs(node: Node, head: Head) -> tuple[str, ...]:
    pins = head.in_force[node.name].inputs
    return tuple(
        table
        for table in node.inputs
        if table in pins and (table not in head.states or head.states[table].version != pins[table].version)
    )


def _has_new_decision(node: Node, head: Head) -> bool:
    notes, subject = head.states[node.name].notes, node.name
    if node.takes_deliveries:
        # A withdrawal is a decision about the source, which its raw table has to follow too.
        subject = node.dataset
        if LAST_DECISION_NOTE not in notes and node.dataset in head.states:
            # The first release noted it in the source alone.
            notes = head.states[node.dataset].notes
    return bool(head.last_decision_ids.get(subject, 0) > notes.get(LAST_DECISION_NOTE, 0))


def _reasons_from_records(node: Node, helper: str, head: Head, changed_inputs: Sequence[str]) -> list[Reason]:
    """Explain the changed inputs of an object type, which are all private tables, in terms that users know.

    Objects are built whenever their own records were, and report the reasons for which those were built.
    """
    changed_types = list(dict.fromkeys(map(_owning_type, changed_inputs)))
    other_types = tuple(name for name in changed_types if name != _owning_type(helper))
    own_records_changed = len(other_types) < len(changed_types)
    reasons = []
    records = head.in_force.get(helper)
    if records and (own_records_changed or records.id > head.in_force[node.name].id):
        reasons += [reason for reason in records.reasons if reason.code is not ReasonCode.RESULT_UNCHANGED]
    if other_types:
        reasons.append(Reason(ReasonCode.RECORDS_CHANGED, other_types))
    return reasons


def _owning_type(table: str) -> str:
    """Return `Customer` for `records.Customer` and for a side table such as `forge.aliases_Customer`."""
    parsed = TableName.parse(table)
    return parsed.name if parsed.namespace is Namespace.RECORDS else parsed.name.partition("_")[2]


def reasons_to_check(node: Node, head: Head) -> list[Reason]:
    """Return why the expectations of a dataset that needs no build have to be checked again.

    That also publishes its new descriptions and tags.
    """
    published = head.in_force[node.name]
    reasons = []
    if head.latest[node.name].id != published.id:
        reasons.append(Reason(ReasonCode.LAST_ATTEMPT_REJECTED))
    if node.name in head.states and head.states[node.name].notes.get(DOCUMENTATION_NOTE) != node.documentation:
        reasons.append(Reason(ReasonCode.DOCUMENTATION_CHANGED))
    if [result.name for result in published.checks] != [check.name for check in node.checks]:
        return [*reasons, Reason(ReasonCode.EXPECTATIONS_CHANGED)]
    for check, result in zip(node.checks, published.checks, strict=True):
        if reason := _reason_to_check(check, result, head):
            reasons.append(reason)
    return list(dict.fromkeys(reasons))


def _reason_to_check(check: CheckNode, result: CheckResult, head: Head) -> Reason | None:
    if result.basis["expectation"] != check.digest:
        return Reason(ReasonCode.EXPECTATIONS_CHANGED)
    if result.basis.get("method") != check.method:
        return Reason(ReasonCode.CHECK_CORRECTED, (check.name,))
    if result.basis["masks"] != check.masks:
        return Reason(ReasonCode.MARKINGS_CHANGED)
    if result.basis != check_basis(check, head.states):
        return Reason(ReasonCode.INPUTS_CHANGED, (str(check.referenced_table),))
    if not is_still_valid(result, check, head.states):
        return Reason(ReasonCode.CHECK_EXPIRED, (check.name,))
    return None


def failed_helper(node: Node, head: Head) -> Entry | None:
    """Return the last entry of the node's helper if that failed, as for a refused file. The dataset fails with it."""
    entry = head.latest.get(node.helper) if node.helper else None
    return entry if entry and entry.status == "failed" and entry.error else None


def attempt_digest(node: Node, head: Head, pending: Sequence[LandingFile], is_transient: bool = False) -> str:
    """Return a digest of all that decides the outcome of building this node now.

    A failed entry stores it. While it stays the same, trying again would fail again, so the sensor does not. With
    `is_transient`, the failure was the machine's, and is retried after `RETRY_AFTER`.
    """
    helper, correction = failed_helper(node, head), pending_correction(node, head)
    attempt = digest(
        node.code,
        [table in head.states and head.states[table].version for table in node.inputs],
        [check_basis(check, head.states) for check in node.checks],
        [(file.path, file.signature) for file in pending],
        helper.error if helper else None,
        head.last_decision_ids.get(node.name),
        head.last_decision_ids.get(node.dataset) if node.takes_deliveries else None,
        *([correction] if correction else []),
    )
    return _TRANSIENT + attempt if is_transient else attempt


def _would_end_alike(failure: Entry, attempt: str) -> bool:
    if failure.attempt == _TRANSIENT + attempt:
        return now() < failure.finished_at + RETRY_AFTER
    return failure.attempt == attempt
