"""`forge act`: checks an action like any write, and records it as a decision."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from forge_dagster.compiler.plan import Plan
from forge_dagster.engine.session import Engine, SqlError, empty
from forge_dagster.errors import ForgeError, InvalidError, suggest
from forge_dagster.lineage.markings import Markings, masked
from forge_dagster.ontology.actions import CompiledAction, parameter_column
from forge_dagster.ontology.conversion import Conversion, limits, with_steps
from forge_dagster.ontology.decided import ACTION, Decided
from forge_dagster.ontology.migration import Carrier, older
from forge_dagster.ontology.resolution import OBJECT, holding
from forge_dagster.quoting import ident, literal
from forge_dagster.run import outbox
from forge_dagster.run.decisions import decider
from forge_dagster.run.git import is_mainline
from forge_dagster.run.moment import Moment, Time
from forge_dagster.run.reading import reader
from forge_dagster.run.tables import Tables
from forge_dagster.run.workspace import Workspace
from forge_dagster.store.records import Decision, Message, now
from forge_dagster.tables import INTERNAL, find_name, version_table

Texts = dict[str, str | None]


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
    workspace: Workspace, name: str, key: str, parameters: Mapping[str, object], reason: str, valid_from: Time | None
) -> ActionReport:
    """It goes by the published objects and all decisions so far, also those that no build has applied yet."""
    plan, ledger = workspace.compile(), workspace.store.ledger
    if (found := find_name(name, plan.consumers.actions)) is None:
        hint = suggest(name, plan.consumers.actions) or "Declare it under ontology/."
        raise InvalidError(f'There is no action "{name}".', hint=hint)
    action, decisions = plan.consumers.actions[found], ledger.decisions()
    with reader(workspace) as engine:
        arguments = action.arguments(engine, {name: _text(value) for name, value in parameters.items()})
        tables = Tables(engine, ledger, Moment.of(ledger, valid_from, None))
        attempt = _Attempt(engine, tables, action, [each for each in decisions if each.dataset == action.table])
        about = attempt.about(key, arguments)
        decision = Decision(action.table, ACTION, about, decider(workspace), now(), reason)
        attempt.vet(replace(decision, id=decisions[-1].id + 1 if decisions else 1))
    webhook = action.spec.notify
    message = None
    if webhook and is_mainline(workspace.root):
        body = _body(plan, action, decision, plan.lineage.markings.without(webhook.markings))
        message = Message(webhook.model_dump(mode="json", exclude={"markings"}, exclude_none=True), body)
    decision = ledger.decide(decision, decisions, message)
    status, error = outbox.send_now(workspace, message) if message else ("skipped" if webhook else None, None)
    shown = _body(plan, action, decision, plan.secrets)
    return ActionReport(decision.id, found, action.type, shown["object"], shown["set"], status, error)


def _text(value: object) -> str | None:
    return None if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _body(plan: Plan, action: CompiledAction, decision: Decision, secrets: Markings) -> dict[str, Any]:
    """What is told of an action. A parameter is as secret as the properties that it sets."""
    about, table = decision.about, version_table(action.table, action.version)
    hidden = {name for name in action.values if secrets.of(table, name)}
    used = {column for name in hidden for column in action.values[name].uses}
    return {
        "event": "done",
        "project": plan.name,
        "action": action.spec.action,
        "type": f"{action.type}@{action.version}",
        "object": masked(about["object"], bool(secrets.of(table, about["key"]))),
        "set": {name: masked(value, name in hidden) for name, value in about["shown"].items()},
        "parameters": {name: masked(v, parameter_column(name) in used) for name, v in about["parameters"].items()},
        "valid_from": about["valid_from"],
    }


class _Attempt:
    def __init__(self, engine: Engine, tables: Tables, action: CompiledAction, decisions: Sequence[Decision]) -> None:
        self._engine, self._tables, self._action, self._decisions = engine, tables, action, decisions
        self._published = tables.object_type(action.type, None)
        self._model, self._instant = self._published.model, tables.moment.valid
        if action.version > self._model.number:
            raise ForgeError(f"{action.spec.object} has not been built.", hint="Run forge build.")
        self._version = self._model.versions[action.version - 1]

    def _resolved(self, claims: str, decided: Decided, instant: datetime) -> str:
        """Withheld objects too, since an action may be what mends one."""
        return self._published.resolution_with(decided).resolved(holding(claims, literal(instant)))

    def _object_named(self, key: str, decided: Decided) -> str:
        """The key is that of the action's version."""
        if not Carrier(self._engine, self._model, self._version.number).rekeys:
            return self._published.key_named(key)
        rows = older(
            self._model, self._resolved(self._published.claims, decided, self._instant), self._version.number, [OBJECT]
        )
        found = self._engine.value(
            f"SELECT {OBJECT}::TEXT FROM ({rows}) WHERE {ident(self._version.keys[0])}::TEXT = {literal(key)}"
        )
        if found is None:
            raise ForgeError(
                f'There is no {self._action.spec.object} "{key}".', hint=f"Its key is {self._version.keys[0]}."
            )
        return str(found)

    def about(self, key: str, arguments: Texts) -> dict[str, Any]:
        """What the decision records. Raises unless the condition holds and each value fits its property."""
        engine, action, version = self._engine, self._action, self._version
        decided = self._published.deciding(self._decisions)
        self._key = self._object_named(key, decided)
        self._claims = f"FROM {engine.table(self._published.claims_of(self._key))}"
        if (record := engine.value(f"SELECT min(record) FROM ({self._claims})")) is None:
            raise self._published.unknown(self._key)
        given = [
            f"{literal(arguments[n])}::{slot.type} AS {ident(parameter_column(n))}"
            for n, slot in action.parameters.items()
        ]
        objects = older(self._model, self._resolved(self._claims, decided, self._instant), version.number)
        row = "FROM " + engine.table(f"SELECT {', '.join(['*', *given])} FROM ({objects})")
        if not engine.exists(row):
            raise ForgeError(f"{action.type} {key} does not exist at that time.", hint="forge show has its timeline.")
        try:
            if action.when and not engine.exists(f"{row} WHERE {action.when.sql}"):
                condition = " ".join((action.spec.when or "").split())
                what = f"{action.spec.action} is refused for {action.type} {key}: {condition} does not hold."
                raise ForgeError(what, action.spec.at("when"))
            values = {name: self._value(name, row) for name in action.values}
        except SqlError as error:
            raise error.at(action.spec.at()) from None
        [before] = engine.sample(f"SELECT {', '.join(ident(slot.name) for slot in version.stored)} FROM ({row})", 1)
        return {
            "action": action.spec.action,
            "version": version.number,
            "key": version.keys[0],
            "object": before[version.keys[0]],
            "record": record,
            "valid_from": self._instant.isoformat(),
            "parameters": arguments,
            "set": {name: stored for name, (stored, _) in values.items()},
            "shown": {name: shown for name, (_, shown) in values.items()},
            # A later migration may make one property from several.
            "before": before,
        }

    def _value(self, name: str, row: str) -> tuple[str | None, str | None]:
        """As it is stored, and as it is shown."""
        slot, columns = self._version.slot(name), self._version.columns | self._action.columns
        conversion = Conversion.of_sql(self._engine, f"{INTERNAL}set", self._action.values[name].sql, empty(columns))
        conversion.to_slot(self._engine, slot)
        conversion.faults += limits(slot, conversion.value)
        picks = f"{conversion.value}::TEXT, {slot.text(conversion.value)}, {conversion.reason}"
        [(stored, shown, reason)] = self._engine.rows(f"SELECT {picks} FROM ({with_steps(row, [conversion])})")
        if reason:
            raise self._refusal(f"the new {name} does not fit, since {reason}", name)
        return stored, shown

    def vet(self, decision: Decision) -> None:
        """Refuse a decision that would leave the object against its present type."""
        decided = self._published.deciding([*self._decisions, decision])
        for number, name, reason in decided.misfits():
            if number == decision.id:
                raise self._refusal(f"the new {name} does not fit, since {reason}")
        resolution = self._published.resolution_with(decided)
        for instant in (
            {self._instant, max(self._instant, now())} if self._model.constraints and decision.about["set"] else ()
        ):
            breaches = (
                f"SELECT unnest({resolution.breaches}).broken FROM ({self._resolved(self._claims, decided, instant)})"
            )
            for (broken,) in self._engine.rows(breaches):
                says = next(each.says for each in self._model.constraints if each.check == broken)
                raise self._refusal(f"{self._model.name} needs {says}")
        for edit in (each for each in decided.standing if each.decision.id == decision.id and each.value is not None):
            if (slot := self._model.slot(edit.property)).target:
                target, value = self._tables.object_type(slot.target.name, None), literal(edit.value)
                if not self._engine.exists(
                    f"FROM ({target.objects(self._instant)}) WHERE {ident(slot.target.key)}::TEXT = {value}"
                ):
                    raise self._refusal(f'there is no {slot.target.name} "{edit.value}"')
                everyone = self._resolved(self._published.claims, decided, self._instant)
                others = f"FROM ({everyone}) WHERE {OBJECT}::TEXT <> {literal(self._key)}"
                rivals = f"{others} AND {ident(slot.name)}::TEXT = {value}"
                if slot.one_to_one and (rival := self._engine.value(f"SELECT min({OBJECT}::TEXT) {rivals}")):
                    raise self._refusal(
                        f"{slot.one_to_one} is one to one, and {self._model.name} {rival} has this {slot.name}"
                    )

    def _refusal(self, cause: str, name: str | None = None) -> ForgeError:
        spec = self._action.spec
        return ForgeError(f"{spec.action} is refused: {cause}.", spec.at("set", name or ""), "Nothing has changed.")
