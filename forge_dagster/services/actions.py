"""`forge act` and `forge outbox`: runs an action, records it as a decision, and notifies its webhook."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.build.workspace import Workspace
from forge_dagster.core.errors import ErrorCode, InvalidError
from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.table_names import find_name, version_table
from forge_dagster.core.wording import suggest
from forge_dagster.ontology.actions import CompiledAction, parameter_column
from forge_dagster.ontology.model import records_table
from forge_dagster.ontology.objects.resolution import claims_at_sql
from forge_dagster.ontology.parameters import argument_text
from forge_dagster.ontology.spec import LINK_ENDS
from forge_dagster.ontology.type_decisions import ACTION
from forge_dagster.ontology.versions.record_migration import RecordMigrator, downgrade_sql
from forge_dagster.pipeline.masking import MaskedColumns, mask_if
from forge_dagster.services import outbox
from forge_dagster.services.action_run import ActionOutcome, ActionRun, GivenKey
from forge_dagster.services.idempotency import find_repeated, request_stamp
from forge_dagster.services.point_in_time import TimeLike
from forge_dagster.services.results import ActionReport
from forge_dagster.services.session import Session, open_session, with_compile_cache
from forge_dagster.store.records import Decision, OutboxMessage, next_decision_id, now


def act(
    workspace: Workspace,
    name: str,
    key: object,
    parameters: Mapping[str, object],
    *,
    reason: str,
    valid_from: TimeLike | None,
    role: str | None,
    dry_run: bool = False,
    idempotency_key: str | None = None,
) -> ActionReport:
    """Check an action like any other write, and record it together with its webhook's message.

    A `dry_run` records nothing, and its report has the decision 0. If the caller has used the `idempotency_key` before,
    nothing is recorded either, and the report is that of the earlier decision.
    """
    workspace = with_compile_cache(workspace)
    compiled = workspace.compiled()
    ledger = workspace.store.ledger
    action = _find_action(compiled, name)
    texts = {parameter: argument_text(value) for parameter, value in parameters.items()}
    given_key: GivenKey = (
        [argument_text(end) or "" for end in key] if isinstance(key, list | tuple) else argument_text(key)
    )
    # Read before the session fixes "now". An edit that began after that instant would otherwise go unnoticed.
    decisions = ledger.decisions()
    with open_session(workspace, role, valid_at=valid_from, live=True) as session:
        session.policy.require_action_right(action.spec.action)
        masked_columns = session.policy.masked_in_reports(compiled.masked_columns)
        stamp = {}
        if idempotency_key is not None and not dry_run:
            request = [action.spec.action, given_key, sorted(texts.items()), reason, valid_from]
            stamp = request_stamp(workspace.user_name, idempotency_key, request)
            if earlier := find_repeated(decisions, stamp):
                return _report(compiled, action, _outcome_of(action, earlier), masked_columns, earlier.id)
        run = ActionRun(session, action, action.parameters.validate(session.engine, texts), masked_columns)
        decision_id = next_decision_id(decisions)
        outcome = run.evaluate(given_key, decision_id)
        about = outcome.about | {"markings": _copied_markings(compiled, action, outcome)} | stamp
        feeds = records_table(action.type) if action.spec.creates else None
        decision = Decision(
            action.table, ACTION, about, workspace.user_name, now(), reason, id=decision_id, feeds=feeds
        )
        run.validate_decision(decision)
    if dry_run:
        return _report(compiled, action, outcome, masked_columns, 0)

    message = _webhook_message(compiled, action, outcome) if workspace.is_production else None
    report = _report(compiled, action, outcome, masked_columns, ledger.record_decision(decision, decisions, message).id)
    if message:
        notification, error = outbox.send_now(workspace, message)
        return replace(report, notification=notification, error=error)
    return replace(report, notification="skipped") if action.spec.notify else report


def _report(
    compiled: CompiledProject, action: CompiledAction, outcome: ActionOutcome, masked: MaskedColumns, decision: int
) -> ActionReport:
    shown = _describe(compiled, action, outcome, masked)
    return ActionReport(
        decision, action.spec.action, action.type, shown["object"], shown["set"], None, None, action.effect
    )


def _outcome_of(action: CompiledAction, decision: Decision) -> ActionOutcome:
    """Return the outcome of a recorded action. It lacks the values if the decision has them in another version."""
    about = dict(decision.about)
    is_same_version = about["version"] == action.version
    values = {name: about["set"].get(name) for name in action.values if is_same_version and not action.spec.removes}
    return ActionOutcome(about["object"], values, about)


def _find_action(compiled: CompiledProject, name: str) -> CompiledAction:
    actions = compiled.consumers.actions
    if (found := find_name(name, actions)) is None:
        hint = suggest(name, actions) or "Declare it under ontology/."
        message = f'There is no action "{name}".'
        raise InvalidError(message, hint=hint, code=ErrorCode.UNKNOWN_NAME, fields={"action": name})
    return actions[found]


def _copied_markings(compiled: CompiledProject, action: CompiledAction, outcome: ActionOutcome) -> dict[str, list[str]]:
    """Return the markings that each edited property takes over from the properties that the action reads.

    They are stored with the decision, so that the edit stays masked when the action leaves the project.
    """
    markings = compiled.lineage.markings
    read_table = version_table(action.table, action.version)
    edited_table = version_table(action.table, outcome.about["version"])
    read_markings: set[str] = set()
    for formula in action.values.values():
        for name in formula.uses:
            read_markings |= markings.of_column(read_table, name)
    copied = {name: sorted(read_markings & markings.of_column(edited_table, name)) for name in outcome.about["set"]}
    return {name: names for name, names in copied.items() if names}


def _webhook_message(compiled: CompiledProject, action: CompiledAction, outcome: ActionOutcome) -> OutboxMessage | None:
    webhook = action.spec.notify
    if webhook is None:
        return None
    body = _describe(compiled, action, outcome, compiled.lineage.markings.without(webhook.markings))
    return OutboxMessage(webhook.model_dump(mode="json", exclude={"markings"}, exclude_none=True), body)


def _describe(
    compiled: CompiledProject, action: CompiledAction, outcome: ActionOutcome, masked_columns: MaskedColumns
) -> dict[str, Any]:
    """Return what an action did, as a webhook gets it. A parameter is masked if a property that it sets is."""
    table = version_table(action.table, action.version)
    masked_properties = {name for name in action.values if masked_columns.of_column(table, name)}
    masked_inputs = {column for name in masked_properties for column in action.values[name].uses}
    key_names = LINK_ENDS if action.spec.link else [action.key.name]
    is_key_masked = any(masked_columns.of_column(table, name) for name in key_names)
    return {
        "event": "done",
        **({"effect": action.effect} if action.effect else {}),
        "project": compiled.name,
        "action": action.spec.action,
        "type": f"{action.type}@{action.version}",
        "object": mask_if(outcome.key, is_key_masked),
        "set": {name: mask_if(value, name in masked_properties) for name, value in outcome.values.items()},
        "parameters": {
            name: mask_if(value, parameter_column(name) in masked_inputs)
            for name, value in outcome.about["parameters"].items()
        },
        "valid_from": outcome.about["valid_from"],
    }


def available_actions(
    session: Session, compiled: CompiledProject, table: str, key: str
) -> Iterator[tuple[CompiledAction, str]]:
    """Yield the actions that the caller can run on an object, each with the key to pass to it.

    That is the object's key in the action's version, which a migration may have changed since.
    """
    published = session.tables.published[table]
    model = published.model
    for name, action in compiled.consumers.actions.items():
        if action.table != table or action.spec.creates or action.version > model.number:
            continue
        if not session.policy.can_run_action(table, name):
            continue
        if not RecordMigrator(session.engine, model, action.version).changes_keys:
            yield action, key
            continue
        [old_key_property] = model.versions[action.version - 1].keys
        if old_key_property in session.policy.mask_of(table).properties:
            continue
        claims = claims_at_sql(published.object_claims_sql(key), literal(session.time.valid))
        old_object = downgrade_sql(model, published.resolver.resolve_sql(claims), action.version)
        if old_key := session.engine.value(f"SELECT {ident(old_key_property)}::TEXT FROM ({old_object})"):
            yield action, old_key


def unsent_messages(workspace: Workspace, role: str | None) -> list[dict[str, Any]]:
    """Return the messages to webhooks that are not sent, for the types that the caller may read."""
    with open_session(workspace, role) as session:
        unsent = [entry for entry in outbox.read_outbox(session.ledger) if entry.status != "sent"]
        return [entry.to_row() for entry in unsent if session.policy.can_see_decision(entry.decision)]


def send_messages(workspace: Workspace, role: str | None) -> list[dict[str, Any]]:
    """Try every unsent message of the actions that the caller may run, due or not, and return how that went."""
    with open_session(workspace, role) as session:

        def may_send(entry: outbox.OutboxEntry) -> bool:
            return session.policy.can_run_action(entry.decision.dataset, entry.decision.about["action"])

        return [entry.to_row() for entry in outbox.send(workspace, force=True, only=may_send)]
