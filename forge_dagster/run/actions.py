"""`forge act`: checks an action like any write, and records it as a decision."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from forge_dagster.compiler.plan import Plan
from forge_dagster.errors import InvalidError, RefusedError, suggest
from forge_dagster.lineage.markings import Markings, masked
from forge_dagster.ontology.actions import CompiledAction, parameter_column
from forge_dagster.ontology.decided import ACTION
from forge_dagster.run import outbox
from forge_dagster.run.attempt import Attempt, Texts, Told
from forge_dagster.run.moment import Moment, Time
from forge_dagster.run.reading import access_of, reader
from forge_dagster.run.tables import Tables
from forge_dagster.run.workspace import Workspace
from forge_dagster.store.records import Decision, Message, next_id, now
from forge_dagster.tables import find_name, version_table


@dataclass(frozen=True)
class ActionReport:
    """`set` holds the new values as text. `notification` is `sent`, `pending`, `skipped` on a branch, or None."""

    decision: int
    action: str
    type: str
    key: str
    set: Texts
    notification: str | None
    error: str | None = None


def act(
    workspace: Workspace,
    name: str,
    key: str,
    parameters: Mapping[str, object],
    reason: str,
    valid_from: Time | None,
    role: str | None,
) -> ActionReport:
    plan, ledger = workspace.plan(), workspace.store.ledger
    if (found := find_name(name, plan.consumers.actions)) is None:
        hint = suggest(name, plan.consumers.actions) or "Declare it under ontology/."
        raise InvalidError(f'There is no action "{name}".', hint=hint)
    action, decisions = plan.consumers.actions[found], ledger.decisions()
    with reader(workspace) as engine:
        tables = Tables(engine, ledger, Moment.of(ledger, valid_from, None))
        if access := access_of(workspace, role, engine):
            if found not in access.role.spec.actions:
                raise RefusedError(f"The role {role} may not run {found}.", access.role.spec.at("actions"))
            access.opening(tables.object_type(action.type, None).model, tables)
        arguments = action.arguments(engine, {name: _text(value) for name, value in parameters.items()})
        secrets = access.secrets(tables) if access else plan.secrets
        attempt = Attempt(engine, tables, action, key, secrets)
        told, about = attempt.perform(arguments)
        about |= {"markings": _copied(plan, action, about["set"], about["version"])}
        decision = Decision(action.table, ACTION, about, workspace.person, now(), reason)
        attempt.vet(replace(decision, id=next_id(decisions)))
    webhook = action.spec.notify
    message = None
    if webhook and workspace.is_production:
        body = _body(plan, action, told, plan.lineage.markings.without(webhook.markings))
        message = Message(webhook.model_dump(mode="json", exclude={"markings"}, exclude_none=True), body)
    decision = ledger.decide(decision, decisions, message)
    status, error = outbox.send_now(workspace, message) if message else ("skipped" if webhook else None, None)
    shown = _body(plan, action, told, secrets)
    return ActionReport(decision.id, found, action.type, shown["object"], shown["set"], status, error)


def _text(value: object) -> str | None:
    return None if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _body(plan: Plan, action: CompiledAction, told: Told, secrets: Markings) -> dict[str, Any]:
    """What is told of an action. A parameter is as secret as the properties that it sets."""
    table = version_table(action.table, action.version)
    hidden = {name for name in action.values if secrets.of(table, name)}
    used = {column for name in hidden for column in action.values[name].uses}
    return {
        "event": "done",
        "project": plan.name,
        "action": action.spec.action,
        "type": f"{action.type}@{action.version}",
        "object": masked(told.key, bool(secrets.of(table, told.key_property))),
        "set": {name: masked(value, name in hidden) for name, value in told.values.items()},
        "parameters": {name: masked(v, parameter_column(name) in used) for name, v in told.parameters.items()},
        "valid_from": told.valid_from.isoformat(),
    }


def _copied(plan: Plan, action: CompiledAction, edited: Iterable[str], number: int) -> dict[str, list[str]]:
    """The markings that each edited property, of the version `number`, takes from those that the action reads."""
    markings, read = plan.lineage.markings, version_table(action.table, action.version)
    taken = {each for formula in action.values.values() for name in formula.uses for each in markings.of(read, name)}
    found = {name: sorted(taken & markings.of(version_table(action.table, number), name)) for name in edited}
    return {name: names for name, names in found.items() if names}
