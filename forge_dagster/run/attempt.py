"""One action on one object: what it would set, and whether the type allows that."""

from datetime import datetime
from typing import Any, NamedTuple

from forge_dagster.engine.session import Engine, SqlError, empty
from forge_dagster.errors import ForgeError
from forge_dagster.lineage.markings import Markings, masked
from forge_dagster.ontology.actions import CompiledAction, parameter_column
from forge_dagster.ontology.conversion import Conversion, limits, with_steps
from forge_dagster.ontology.decided import Decided, Edit
from forge_dagster.ontology.migration import Carrier, older
from forge_dagster.ontology.published import present_decisions
from forge_dagster.ontology.resolution import OBJECT, holding
from forge_dagster.quoting import ident, idents, literal
from forge_dagster.run.tables import Tables
from forge_dagster.store.records import Decision, now
from forge_dagster.tables import INTERNAL

Texts = dict[str, str | None]


class Told(NamedTuple):
    """What an action did, in the terms of its own version."""

    key_property: str
    key: str | None
    values: Texts
    parameters: Texts
    valid_from: datetime


class Attempt:
    """It sees the published object with all decisions so far, also those that no build has applied yet."""

    def __init__(self, engine: Engine, tables: Tables, action: CompiledAction, key: str, secrets: Markings) -> None:
        self._engine, self._tables, self._action, self._given = engine, tables, action, key
        self._published = published = tables.object_type(action.type, None)
        self._model, self._instant = published.model, tables.moment.valid
        if action.version > self._model.number:
            raise ForgeError(f"{action.spec.object} has not been built.", hint="Run forge build.")
        self._version, self._secrets = self._model.versions[action.version - 1], secrets.in_type(self._model)
        self._carrier = Carrier(engine, self._model, action.version)
        self._decided = published.deciding(present_decisions(engine, published.ledger, self._model))
        self._key = self._object_named(key)
        self._claims = f"FROM {engine.table(published.claims_of(self._key))}"
        if not engine.exists(self._claims):
            raise published.unknown(self._key)

    def _resolved(self, claims: str, decided: Decided, instant: datetime) -> str:
        """Withheld objects too, since an action may be what mends one."""
        return self._published.resolution_with(decided).resolved(holding(claims, literal(instant)))

    def _object_named(self, key: str) -> str:
        """The key is that of the action's version."""
        if not self._carrier.rekeys:
            return self._published.key_named(key)
        objects, [name] = self._resolved(self._published.claims, self._decided, self._instant), self._version.keys
        rows = f"FROM ({older(self._model, objects, self._version.number, [OBJECT])})"
        if found := self._engine.value(f"SELECT {OBJECT}::TEXT {rows} WHERE {ident(name)}::TEXT = {literal(key)}"):
            return str(found)
        raise ForgeError(f'There is no {self._action.spec.object} "{key}".', hint=f"Its key is {name}.")

    def perform(self, arguments: Texts) -> tuple[Told, dict[str, Any]]:
        """What to tell, and what to record in the published version. Raises unless the condition holds and each
        value fits its property.
        """
        engine, action, version = self._engine, self._action, self._version
        try:
            row = self._row(arguments)
            values = {name: self._value(name, row) for name in action.values}
        except SqlError as error:
            what = "Its SQL fails on this object's values." if self._secrets.properties else str(error)
            raise ForgeError(what, action.spec.at()) from None
        [before] = engine.sample(f"SELECT {idents(slot.name for slot in version.stored)} FROM ({row})", 1)
        [(after, misfits)] = self._carrier.texts([before | {name: stored for name, (stored, _) in values.items()}])
        edited = self._carrier.editable(values)
        for name in (name for name in edited if name in misfits):
            raise self._refusal(f"the new {name} does not fit, since {misfits[name]}")
        shown = {name: text for name, (_, text) in values.items()}
        return Told(version.keys[0], before[version.keys[0]], shown, arguments, self._instant), {
            "action": action.spec.action,
            "version": self._model.number,
            "object": self._key,
            "valid_from": self._instant.isoformat(),
            "parameters": arguments,
            "set": {name: after[name] for name in edited},
        }

    def _row(self, arguments: Texts) -> str:
        """The object in the action's version, with the parameters."""
        engine, action, subject = self._engine, self._action, f"{self._action.type} {self._given}"
        given = [
            f"{literal(arguments[n])}::{s.type} AS {ident(parameter_column(n))}" for n, s in action.parameters.items()
        ]
        objects = older(self._model, self._resolved(self._claims, self._decided, self._instant), action.version)
        row = "FROM " + engine.table(f"SELECT {', '.join(['*', *given])} FROM ({objects})")
        if not engine.exists(row):
            raise ForgeError(f"{subject} does not exist at that time.", hint="forge show has its timeline.")
        if action.when and not engine.exists(f"{row} WHERE {action.when.sql}"):
            condition = " ".join((action.spec.when or "").split())
            what = f"{action.spec.action} is refused for {subject}: {condition} does not hold."
            raise ForgeError(what, action.spec.at("when"))
        return row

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
        """Refuse a decision that would leave the object against its type."""
        model, decided = self._model, self._published.deciding([*self._decided.decisions, decision])
        edits = [edit for edit in decided.edits if edit.decision.id == decision.id]
        breaches = self._published.resolution_with(decided).breaches
        for instant in {self._instant, max(self._instant, now())} if model.constraints and edits else ():
            resolved = self._resolved(self._claims, decided, instant)
            if broken := self._engine.value(f"SELECT unnest({breaches}).broken FROM ({resolved})"):
                raise self._refusal(
                    f"{model.name} needs {next(c.says for c in model.constraints if c.check == broken)}"
                )
        for edit in (each for each in edits if each.value is not None):
            self._vet_reference(edit, decided)

    def _vet_reference(self, edit: Edit, decided: Decided) -> None:
        slot, value = self._model.slot(edit.property), literal(edit.value)
        if slot.target is None:
            return
        targets = self._tables.object_type(slot.target.name, None).objects(self._instant)
        if not self._engine.exists(f"FROM ({targets}) WHERE {ident(slot.target.key)}::TEXT = {value}"):
            raise self._refusal(
                f'there is no {slot.target.name} "{masked(edit.value, self._secrets.hides(slot.name))}"'
            )
        everyone = self._resolved(self._published.claims, decided, self._instant)
        rivals = (
            f"FROM ({everyone}) WHERE {OBJECT}::TEXT <> {literal(self._key)} AND {ident(slot.name)}::TEXT = {value}"
        )
        if slot.one_to_one and (rival := self._engine.value(f"SELECT min({OBJECT}::TEXT) {rivals}")):
            holder = f"{self._model.name} {masked(rival, self._secrets.key)}"
            raise self._refusal(f"{slot.one_to_one} is one to one, and {holder} has this {slot.name}")

    def _refusal(self, cause: str, name: str = "") -> ForgeError:
        spec = self._action.spec
        return ForgeError(f"{spec.action} is refused: {cause}.", spec.at("set", name), "Nothing has changed.")
