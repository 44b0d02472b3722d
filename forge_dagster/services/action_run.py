"""Works out what one action would set on one object, and whether the object's type allows that.

An action is written against one version of its type, and the published version may be a later one. So the object is
converted down to the action's version, the action's SQL runs on that, and the new values are migrated up again.

The object is seen with all decisions so far, including those that no build has applied yet. Otherwise two actions
between builds could both pass a condition that only one of them should.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from forge_dagster.core.errors import ErrorCode, ForgeError, Location
from forge_dagster.core.quoting import ident, idents, literal
from forge_dagster.core.tables import INTERNAL_PREFIX
from forge_dagster.ontology.actions import CompiledAction, parameter_column
from forge_dagster.ontology.masking import mask_of_type
from forge_dagster.ontology.objects.resolution import OBJECT_COLUMN, claims_at_sql
from forge_dagster.ontology.published import load_decisions
from forge_dagster.ontology.type_decisions import Edit, TypeDecisions
from forge_dagster.ontology.values.conversion import Conversion, limit_faults, with_conversions_sql
from forge_dagster.ontology.versions.record_migration import RecordMigrator, downgrade_sql
from forge_dagster.pipeline.masking import MaskedColumns, mask_if
from forge_dagster.services.results import TextValues
from forge_dagster.services.session import Session
from forge_dagster.sql.engine import SqlError, empty_table_sql
from forge_dagster.store.records import Decision, now


@dataclass(frozen=True)
class ActionOutcome:
    """What an action does. All but `about` is in the terms of the action's own version, for reports and webhooks."""

    key_property: str
    key: str | None
    values: TextValues
    parameters: TextValues
    valid_from: datetime
    #: What the decision stores, in the terms of the published version.
    about: dict[str, Any]


class _NewValue(NamedTuple):
    """A value as text, in the form that is stored and in the form for people. They differ for geometries."""

    stored: str | None
    shown: str | None


class ActionRun:
    """One action on one object, at the session's valid time. It records nothing itself."""

    def __init__(self, session: Session, action: CompiledAction, key: str, masked_columns: MaskedColumns) -> None:
        self._session = session
        self._engine = session.engine
        self._action = action
        self._given_key = key
        self._valid_from = session.time.valid
        self._published = session.type_for_lookup(action.type)
        self._model = self._published.model
        if action.version > self._model.number:
            message = f"{action.spec.object} has not been built."
            raise ForgeError(message, hint="Run forge build.", code=ErrorCode.NOT_BUILT)
        self._version = self._model.versions[action.version - 1]
        self._mask = mask_of_type(masked_columns, self._model)
        self._migrator = RecordMigrator(self._engine, self._model, action.version)
        self._decisions = self._published.bind_decisions(load_decisions(self._engine, session.ledger, self._model))
        self._key = self._published_key(key)
        self._claims = f"FROM {self._engine.materialize(self._published.object_claims_sql(self._key))}"
        if not self._engine.exists(self._claims):
            raise self._published.unknown_key_error(self._key)

    def _published_key(self, key: str) -> str:
        """Return the object's key in the published version, given its key in the action's version."""
        if not self._migrator.changes_keys:
            return self._published.canonical_key(key)
        [key_property] = self._version.keys
        objects = self._resolve_sql(self._published.claims_sql, self._decisions, self._valid_from)
        old_objects = downgrade_sql(self._model, objects, self._version.number, [OBJECT_COLUMN])
        found = self._engine.value(
            f"SELECT {OBJECT_COLUMN}::TEXT FROM ({old_objects}) WHERE {ident(key_property)}::TEXT = {literal(key)}"
        )
        if not found:
            message = f'There is no {self._action.spec.object} "{key}".'
            raise ForgeError(message, hint=f"Its key is {key_property}.", code=ErrorCode.NOT_FOUND)
        return str(found)

    def _resolve_sql(self, claims: str, decisions: TypeDecisions, instant: datetime) -> str:
        """Return the query for objects at an instant. It keeps withheld ones, since an action may be what mends one."""
        return self._published.resolver_with(decisions).resolve_sql(claims_at_sql(claims, literal(instant)))

    def evaluate(self, arguments: TextValues) -> ActionOutcome:
        """Compute the new values. Raise unless the action's condition holds and each value fits its property."""
        action = self._action
        try:
            row = self._object_with_parameters(arguments)
            self._validate_condition(row)
            new_values = {name: self._new_value(name, row) for name in action.values}
        except SqlError as error:
            # DuckDB quotes the value that it fails on.
            message = "Its SQL fails on this object's values." if self._mask.properties else str(error)
            raise ForgeError(message, action.spec.at(), code=ErrorCode.SQL_FAILED) from None

        stored_columns = idents(prop.name for prop in self._version.stored_properties)
        [before] = self._engine.sample(f"SELECT {stored_columns} FROM ({row})", 1)
        after = before | {name: value.stored for name, value in new_values.items()}
        [(migrated, misfits)] = self._migrator.migrate_values([after])
        edited = self._migrator.editable_successors(new_values)
        for name in edited:
            if name in misfits:
                raise self._refusal(f"the new {name} does not fit, since {misfits[name]}")

        key_property = self._version.keys[0]
        return ActionOutcome(
            key_property=key_property,
            key=before[key_property],
            values={name: value.shown for name, value in new_values.items()},
            parameters=arguments,
            valid_from=self._valid_from,
            about={
                "action": action.spec.action,
                "version": self._model.number,
                "object": self._key,
                "valid_from": self._valid_from.isoformat(),
                "parameters": arguments,
                "set": {name: migrated[name] for name in edited},
            },
        )

    def _object_with_parameters(self, arguments: TextValues) -> str:
        """Return the query for the one row that the action's SQL sees: the object in its version, with parameters."""
        columns = ["*"]
        for name, parameter in self._action.parameters.items():
            columns.append(f"{literal(arguments[name])}::{parameter.type} AS {ident(parameter_column(name))}")
        resolved = self._resolve_sql(self._claims, self._decisions, self._valid_from)
        old_object = downgrade_sql(self._model, resolved, self._action.version)
        row = "FROM " + self._engine.materialize(f"SELECT {', '.join(columns)} FROM ({old_object})")
        if not self._engine.exists(row):
            message = f"{self._action.type} {self._given_key} does not exist at that time."
            raise ForgeError(message, hint="forge show has its timeline.", code=ErrorCode.NOT_FOUND)
        return row

    def _validate_condition(self, row: str) -> None:
        action = self._action
        if action.when is None or self._engine.exists(f"{row} WHERE {action.when.sql}"):
            return
        condition = " ".join((action.spec.when or "").split())
        refused = f"{action.spec.action} is refused for {action.type} {self._given_key}"
        if action.spec.otherwise:
            raise self._refused(f"{refused}: {action.spec.otherwise}", action.spec.at("when"))
        # The field lets an interface for people who read no SQL word this itself.
        fields = {"action": action.spec.action, "condition": condition}
        message = f"{refused}: {condition} does not hold."
        raise ForgeError(message, action.spec.at("when"), code=ErrorCode.DECISION_REFUSED, fields=fields)

    def _new_value(self, name: str, row: str) -> _NewValue:
        """Evaluate the action's SQL for one property, and convert and check the result as a mapping would."""
        prop = self._version.get_property(name)
        columns = empty_table_sql(self._version.columns | self._action.columns)
        conversion = Conversion.of_sql(self._engine, f"{INTERNAL_PREFIX}set", self._action.values[name].sql, columns)
        conversion.to_property(self._engine, prop)
        conversion.faults += limit_faults(prop, conversion.value)
        [(stored, shown, fault)] = self._engine.rows(
            f"SELECT {conversion.value}::TEXT, {prop.as_text_sql(conversion.value)}, {conversion.reason_sql} "
            f"FROM ({with_conversions_sql(row, [conversion])})"
        )
        if fault:
            raise self._refusal(f"the new {name} does not fit, since {fault}", name)
        return _NewValue(stored, shown)

    def validate_decision(self, decision: Decision) -> None:
        """Raise if the object would break a rule of its type once this decision is applied."""
        decisions = self._published.bind_decisions([*self._decisions.decisions, decision])
        edits = [edit for edit in decisions.edits if edit.decision.id == decision.id]
        if edits and self._model.constraints:
            # An edit that begins in the past also holds now, when the other values may be different.
            for instant in {self._valid_from, max(self._valid_from, now())}:
                self._validate_constraints(decisions, instant)
        for edit in edits:
            self._validate_reference(edit, decisions)

    def _validate_constraints(self, decisions: TypeDecisions, instant: datetime) -> None:
        violations = self._published.resolver_with(decisions).violations_sql
        resolved = self._resolve_sql(self._claims, decisions, instant)
        if broken_check := self._engine.value(f"SELECT unnest({violations}).broken FROM ({resolved})"):
            constraint = next(constraint for constraint in self._model.constraints if constraint.check == broken_check)
            raise self._refusal(f"{self._model.name} needs {constraint.says}")

    def _validate_reference(self, edit: Edit, decisions: TypeDecisions) -> None:
        """Raise if an edited reference has no target, or takes the target of another object's one-to-one link."""
        prop = self._model.get_property(edit.property)
        if prop.target is None or edit.value is None:
            return
        value = literal(edit.value)
        targets = self._session.tables.object_type(prop.target.name).objects_sql(self._valid_from)
        if not self._engine.exists(f"FROM ({targets}) WHERE {ident(prop.target.key)}::TEXT = {value}"):
            raise self._refusal(f'there is no {prop.target.name} "{mask_if(edit.value, self._mask.hides(prop.name))}"')
        if not prop.one_to_one:
            return
        objects = self._resolve_sql(self._published.claims_sql, decisions, self._valid_from)
        rival = self._engine.value(
            f"SELECT min({OBJECT_COLUMN}::TEXT) FROM ({objects}) "
            f"WHERE {OBJECT_COLUMN}::TEXT <> {literal(self._key)} AND {ident(prop.name)}::TEXT = {value}"
        )
        if rival:
            holder = f"{self._model.name} {mask_if(rival, self._mask.key)}"
            raise self._refusal(f"{prop.one_to_one} is one to one, and {holder} has this {prop.name}")

    def _refusal(self, cause: str, property_name: str = "") -> ForgeError:
        """Return the error for a new value that is not allowed. It points to that value's line in the action."""
        spec = self._action.spec
        message = f"{spec.action} is refused: {cause}."
        return self._refused(message, spec.at("set", property_name), "Nothing has changed.")

    def _refused(self, message: str, location: Location, hint: str = "") -> ForgeError:
        fields = {"action": self._action.spec.action}
        return ForgeError(message, location, hint, code=ErrorCode.DECISION_REFUSED, fields=fields)
