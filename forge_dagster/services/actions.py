"""`forge act`: checks an action like any write, and records it as a decision."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.build.workspace import Workspace
from forge_dagster.core.errors import AccessDeniedError, InvalidError
from forge_dagster.core.table_names import find_name, version_table
from forge_dagster.core.wording import suggest
from forge_dagster.lineage.markings import Markings
from forge_dagster.ontology.actions import CompiledAction, parameter_column
from forge_dagster.ontology.type_decisions import ACTION
from forge_dagster.pipeline.masking import mask_if
from forge_dagster.services import outbox
from forge_dagster.services.action_run import ActionOutcome, ActionRun
from forge_dagster.services.point_in_time import PointInTime, TimeLike
from forge_dagster.services.query import access_of, open_read_engine
from forge_dagster.services.readable_tables import ReadableTables
from forge_dagster.services.results import ActionReport
from forge_dagster.store.records import Decision, OutboxMessage, next_decision_id, now


def act(
    workspace: Workspace,
    name: str,
    key: str,
    parameters: Mapping[str, object],
    reason: str,
    valid_from: TimeLike | None,
    role: str | None,
) -> ActionReport:
    compiled, ledger = workspace.compiled(), workspace.store.ledger
    if (found := find_name(name, compiled.consumers.actions)) is None:
        hint = suggest(name, compiled.consumers.actions) or "Declare it under ontology/."
        raise InvalidError(f'There is no action "{name}".', hint=hint)
    action, decisions = compiled.consumers.actions[found], ledger.decisions()
    with open_read_engine(workspace) as engine:
        tables = ReadableTables(engine, ledger, PointInTime.of(ledger, valid_from, None))
        if access := access_of(workspace, role, engine):
            if found not in access.role.spec.actions:
                raise AccessDeniedError(f"The role {role} may not run {found}.", access.role.spec.at("actions"))
            access.opening(tables.object_type(action.type, None).model, tables)
        arguments = action.validate_arguments(engine, {name: _text(value) for name, value in parameters.items()})
        masked_columns = access.masked_columns(tables) if access else compiled.masked_columns
        attempt = ActionRun(engine, tables, action, key, masked_columns)
        told, about = attempt.perform(arguments)
        about |= {"markings": _copied(compiled, action, about["set"], about["version"])}
        decision = Decision(action.table, ACTION, about, workspace.user_name, now(), reason)
        attempt.validate_decision(replace(decision, id=next_decision_id(decisions)))
    webhook = action.spec.notify
    message = None
    if webhook and workspace.is_production:
        body = _body(compiled, action, told, compiled.lineage.markings.without(webhook.markings))
        message = OutboxMessage(webhook.model_dump(mode="json", exclude={"markings"}, exclude_none=True), body)
    decision = ledger.record_decision(decision, decisions, message)
    status, error = outbox.send_now(workspace, message) if message else ("skipped" if webhook else None, None)
    shown = _body(compiled, action, told, masked_columns)
    return ActionReport(decision.id, found, action.type, shown["object"], shown["set"], status, error)


def _text(value: object) -> str | None:
    return None if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _body(
    compiled: CompiledProject, action: CompiledAction, told: ActionOutcome, masked_columns: Markings
) -> dict[str, Any]:
    """What is told of an action. A parameter is as secret as the properties that it sets."""
    table = version_table(action.table, action.version)
    hidden = {name for name in action.values if masked_columns.of_column(table, name)}
    used = {column for name in hidden for column in action.values[name].uses}
    return {
        "event": "done",
        "project": compiled.name,
        "action": action.spec.action,
        "type": f"{action.type}@{action.version}",
        "object": mask_if(told.key, bool(masked_columns.of_column(table, told.key_property))),
        "set": {name: mask_if(value, name in hidden) for name, value in told.values.items()},
        "parameters": {name: mask_if(v, parameter_column(name) in used) for name, v in told.parameters.items()},
        "valid_from": told.valid_from.isoformat(),
    }


def _copied(
    compiled: CompiledProject, action: CompiledAction, edited: Iterable[str], number: int
) -> dict[str, list[str]]:
    """The markings that each edited property, of the version `number`, takes from those that the action reads."""
    markings, read = compiled.lineage.markings, version_table(action.table, action.version)
    taken = {
        each for formula in action.values.values() for name in formula.uses for each in markings.of_column(read, name)
    }
    found = {name: sorted(taken & markings.of_column(version_table(action.table, number), name)) for name in edited}
    return {name: names for name, names in found.items() if names}
