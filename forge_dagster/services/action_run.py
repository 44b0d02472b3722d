"""Works out what one action would do to one object or link, and whether its type allows that.

An action is written against one version of its type, and the published version may be a later one. So the object is
converted down to the action's version, the action's SQL runs on that, and the new values are migrated up again.

The session must be live, and so show all actions so far, including those that no build has applied yet. Otherwise two
actions between builds could both pass a condition that only one of them should.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from forge_dagster.core.errors import ErrorCode, ForgeError, InvalidError
from forge_dagster.core.quoting import ident, literal
from forge_dagster.ontology.actions import CompiledAction
from forge_dagster.ontology.live import LiveType
from forge_dagster.ontology.masking import mask_of_type
from forge_dagster.ontology.model import PropertyDef, composite_key, split_composite_key
from forge_dagster.ontology.objects.resolution import (
    OBJECT_COLUMN,
    ObjectResolver,
    claims_at_sql,
    winner_column,
    with_derived_sql,
)
from forge_dagster.ontology.parameters import convert_value, decoded_row_sql
from forge_dagster.ontology.published import PublishedType
from forge_dagster.ontology.type_decisions import CREATES, REMOVES, action_record
from forge_dagster.ontology.versions.record_migration import RecordMigrator, TextRow, downgrade_sql
from forge_dagster.pipeline.masking import MaskedColumns, mask_if
from forge_dagster.services.action_values import ActionFormulas, NewValue, refusal
from forge_dagster.services.results import TextValues
from forge_dagster.services.session import Session
from forge_dagster.store.records import Decision, now

#: An object's key, or a link's two keys, as a list or joined by a bar. An action that creates may do without.
GivenKey = str | Sequence[str] | None


@dataclass(frozen=True)
class ActionOutcome:
    """What an action does. All but `about` is in the terms of the action's own version, for reports and webhooks."""

    key: str
    values: TextValues
    #: What the decision stores, in the terms of the published version.
    about: dict[str, Any]


class ActionRun:
    """One action at the session's valid time. It records nothing itself."""

    def __init__(
        self, session: Session, action: CompiledAction, arguments: TextValues, masked_columns: MaskedColumns
    ) -> None:
        self._session = session
        self._engine = session.engine
        self._action = action
        self._arguments = arguments
        self._valid_from = session.time.valid
        published = session.tables.published.get(action.table)
        if published is None or action.version > published.model.number:
            message = f"{action.spec.subject} has not been built."
            raise ForgeError(message, hint="Run forge build.", code=ErrorCode.NOT_BUILT)
        assert isinstance(published, LiveType)
        session.policy.require_lookup(action.table)
        self._published = published
        self._model = published.model
        self._version = self._model.versions[action.version - 1]
        self._mask = mask_of_type(masked_columns, self._model)
        self._migrator = RecordMigrator(self._engine, self._model, action.version)
        self._formulas = ActionFormulas(self._engine, action, self._model, arguments, bool(self._mask.properties))
        #: The object's properties, once they have been read from the published ones and did not have to be resolved.
        self._stored: TextRow | None = None

    def evaluate(self, key: GivenKey, decision_id: int) -> ActionOutcome:
        """Work out the effect. Raise unless the action's condition holds and each value fits its property."""
        if self._action.effect == CREATES:
            return self._create(key, decision_id)
        if self._model.is_link:
            return self._remove_link(key)
        if not isinstance(key, str):
            raise self._key_error()
        return self._edit_or_remove(key)

    def _outcome(self, key: str, values: Mapping[str, NewValue], published_key: str, stored: TextRow) -> ActionOutcome:
        action = self._action
        about = {
            "action": action.spec.action,
            "version": self._model.number,
            "object": published_key,
            "valid_from": self._valid_from.isoformat(),
            "parameters": self._arguments,
            "set": dict(stored),
            **({"effect": action.effect} if action.effect else {}),
        }
        return ActionOutcome(key, {name: value.shown for name, value in values.items()}, about)

    # An object that exists

    def _edit_or_remove(self, given_key: str) -> ActionOutcome:
        key = self._published_key(given_key)
        before, values = self._evaluate_on(key, f"{self._action.type} {given_key}")
        edited = self._migrator.editable_successors(values)
        after = self._migrate({**before, **{name: value.stored for name, value in values.items()}}, edited)
        stored = {name: after[name] for name in edited}
        outcome = self._outcome(before[self._version.keys[0]] or "", values, key, stored)
        if sets := self._migrator.sets_among(edited):
            unedited = self._migrate(before, ())
            outcome.about["before"] = {name: unedited[name] for name in sets}
        return outcome

    def _remove_link(self, given_key: GivenKey) -> ActionOutcome:
        ends = self._key_values(given_key, self._formulas.values_without_object())
        shown_key = self._joined(ends)
        key = self._key_of(self._migrate(ends, self._model.keys))
        self._evaluate_on(key, f"{self._action.type} {shown_key}")
        return self._outcome(shown_key, {}, key, {})

    def _evaluate_on(self, key: str, subject: str) -> tuple[TextRow, dict[str, NewValue]]:
        """Run the action's SQL on an object. That may be a withheld one, since an action may be what mends it."""
        self._stored = self._read(self._published.stored_object_sql(key, self._valid_from))
        if self._stored:
            return self._formulas.evaluate(self._stored, subject)
        own = self._published.about_objects([key])
        if present := self._read(_resolve_sql(own, own.object_claims_sql(key), self._valid_from)):
            return self._formulas.evaluate(present, subject)
        if not self._engine.exists(own.object_claims_sql(key)):
            raise self._published.unknown_key_error(key)
        hint = "" if self._model.is_link else "forge show has its timeline."
        raise ForgeError(f"{subject} does not exist at that time.", hint=hint, code=ErrorCode.NOT_FOUND)

    def _read(self, row: str | None) -> TextRow | None:
        texts = ", ".join(f"{prop.encode_sql(ident(prop.name))} AS {ident(prop.name)}" for prop in self._model.slots)
        rows = self._engine.records(f"SELECT {texts} FROM ({row})") if row else []
        return rows[0] if rows else None

    def _published_key(self, key: str) -> str:
        """Return the object's key in the published version, given its key in the action's version."""
        if not self._migrator.changes_keys:
            return self._published.canonical_key(key)
        [key_property] = self._version.keys
        objects = _resolve_sql(self._published, self._published.claims_sql, self._valid_from)
        old_objects = downgrade_sql(self._model, objects, self._version.number, [OBJECT_COLUMN])
        found = self._engine.value(
            f"SELECT {OBJECT_COLUMN}::TEXT FROM ({old_objects}) WHERE {ident(key_property)}::TEXT = {literal(key)}"
        )
        if not found:
            message = f'There is no {self._action.spec.subject} "{key}".'
            raise ForgeError(message, hint=f"Its key is {key_property}.", code=ErrorCode.NOT_FOUND)
        return str(found)

    # A new one

    def _create(self, given_key: GivenKey, decision_id: int) -> ActionOutcome:
        evaluation = self._formulas.evaluate(None, f"a new {self._action.type}")
        keys = self._key_values(given_key, evaluation.values)
        given = {name: value.stored for name, value in evaluation.values.items()} | keys
        record = {name: value for name, value in self._migrate(given, self._model.columns).items() if value is not None}
        if record.keys() >= set(self._model.keys):
            key = self._key_of(record)
        elif not self._model.is_link and self._model.defaults_to_record_id(self._model.key_properties[0]):
            key = action_record(self._action.spec.action, decision_id)
        else:
            raise self._key_error()
        self._require_new(key)
        return self._outcome(self._joined(keys) or key, evaluation.values, key, record)

    def _require_new(self, key: str) -> None:
        """Raise if the key is taken. A link may come and go, whereas an object's old values would come back with it."""
        own = self._published.about_objects([key])
        claims = own.object_claims_sql(key)
        if not self._engine.exists(_resolve_sql(own, claims, self._valid_from) if self._model.is_link else claims):
            return
        cause = f'{self._model.name} "{key}" exists already'
        if not self._model.is_link and own.resolver.removals:
            cause = f'{self._model.name} "{key}" was removed, and only an undo brings it back'
        raise refusal(self._action, cause)

    # Keys

    def _key_values(self, given: GivenKey, values: Mapping[str, NewValue]) -> dict[str, str | None]:
        """Return the keys of a new object or of a link. The caller gives those that the action does not set."""
        keys = {name: values[name].stored for name in self._version.keys if name in values}
        missing = [self._version.get_property(name) for name in self._version.keys if name not in keys]
        parts = [given] if isinstance(given, str) else list(given or ())
        if isinstance(given, str) and len(missing) > 1:
            parts = split_composite_key(given)
        if not parts and not self._model.is_link:
            return keys
        if len(parts) != len(missing):
            raise self._key_error()
        for prop, part in zip(missing, parts, strict=True):
            keys[prop.name] = convert_value(self._engine, prop, part if part.strip() else None, f"The key {prop.name}")
        if None in keys.values():
            raise self._key_error()
        return keys

    def _key_error(self) -> InvalidError:
        action = self._action
        missing = [name for name in self._version.keys if name not in action.values]
        if not missing:
            message = f"{action.spec.action} takes no key, and needs a value for {' and '.join(self._version.keys)}."
        elif len(missing) == 1:
            message = f"{action.spec.action} needs one key: the {missing[0]} of the {action.type}."
        else:
            message = f"{action.spec.action} needs the keys of both ends of the link, as in C1|P7."
        return InvalidError(message, fields={"action": action.spec.action})

    def _joined(self, keys: TextRow) -> str:
        parts = [keys.get(name) or "" for name in self._version.keys]
        return composite_key(parts) if self._model.is_link else parts[0]

    def _key_of(self, row: TextRow) -> str:
        """Return the key under which the published type knows a row's object or link."""
        parts = [row[name] or "" for name in self._model.keys]
        return self._published.canonical_link(parts) if self._model.is_link else self._published.canonical_key(*parts)

    def _migrate(self, row: TextRow, checked: Collection[str]) -> TextRow:
        """Return a row in the published version. Raise if one of the `checked` properties does not fit there."""
        if self._version.number == self._model.number:
            return row
        [(migrated, misfits)] = self._migrator.migrate_values([row])
        for name in misfits.keys() & set(checked):
            raise refusal(self._action, f"the new {name} does not fit, since {misfits[name]}")
        return migrated

    # The type's rules

    def validate_decision(self, decision: Decision) -> None:
        """Raise if the object would break a rule of its type once this decision is applied."""
        key, values = decision.about["object"], decision.about["set"]
        if self._action.effect == REMOVES or not (values or self._action.effect):
            return
        with_decision = replace(self._published, trial=decision, overlays=None)
        if self._model.constraints and (broken_check := self._find_broken_check(with_decision, key, values)):
            constraint = next(constraint for constraint in self._model.constraints if constraint.check == broken_check)
            raise refusal(self._action, f"{self._model.name} needs {constraint.says}")
        for prop in self._model.stored_properties:
            if prop.target and values.get(prop.name) is not None:
                self._validate_reference(with_decision, key, prop, values[prop.name])

    def _find_broken_check(self, with_decision: PublishedType, key: str, values: TextRow) -> str | None:
        """Return the check of the first constraint that the object would break."""
        model, known = self._model, self._session.time.known
        if self._stored and self._valid_from == known:
            # The latest edit wins, so its values simply take the place of the others.
            columns = {prop.name: prop for prop in model.stored_properties}
            resolver, row = ObjectResolver(model, None), {**self._stored, **values}
            has_key = f"SELECT *, '' AS {winner_column(model.keys[0])} FROM ({decoded_row_sql(columns)})"
            found = self._engine.prepared_rows(
                (model.fingerprint, "constraints"),
                lambda: _broken_checks_sql(resolver, with_derived_sql(resolver.model, has_key)),
                map(row.get, columns),
            )
            return found[0][0] if found else None
        own = with_decision.about_objects([key])
        # An edit that begins in the past also holds now, when the other values may be different.
        instants = (self._valid_from, now()) if self._valid_from < known else (self._valid_from,)
        resolved = (_resolve_sql(own, own.object_claims_sql(key), instant) for instant in instants)
        return next(filter(None, (self._engine.value(_broken_checks_sql(own.resolver, row)) for row in resolved)), None)

    def _validate_reference(self, with_decision: PublishedType, key: str, prop: PropertyDef, value: str) -> None:
        """Raise if a new reference has no target, or takes the target of another object's one-to-one link."""
        assert prop.target is not None
        target_type = self._session.tables.object_type(prop.target.name)
        target = f"TRY_CAST({literal(target_type.canonical_key(value))} AS {prop.type})"
        targets = target_type.objects_sql(self._valid_from)
        if not self._engine.exists(f"FROM ({targets}) WHERE {ident(prop.target.key)} = {target}"):
            shown = mask_if(value, self._mask.hides(prop.name))
            raise refusal(self._action, f'there is no {prop.target.name} "{shown}"')
        if not prop.one_to_one:
            return
        objects = _resolve_sql(with_decision, with_decision.claims_sql, self._valid_from)
        rival = self._engine.value(
            f"SELECT min({OBJECT_COLUMN}::TEXT) FROM ({objects}) "
            f"WHERE {OBJECT_COLUMN}::TEXT <> {literal(key)} AND {ident(prop.name)} = {target}"
        )
        if rival:
            holder = f"{self._model.name} {mask_if(rival, self._mask.key)}"
            raise refusal(self._action, f"{prop.one_to_one} is one to one, and {holder} has this {prop.name}")


def _broken_checks_sql(resolver: ObjectResolver, resolved: str) -> str:
    return f"SELECT unnest({resolver.violations_sql}).broken FROM ({resolved})"


def _resolve_sql(published: PublishedType, claims: str, instant: datetime) -> str:
    """Return the query for the objects of some claims at an instant, including the withheld ones."""
    return published.resolver.resolve_sql(claims_at_sql(claims, literal(instant)))
