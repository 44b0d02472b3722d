"""One action on one object: what it would set, and whether the type allows that."""

from datetime import datetime
from typing import Any, NamedTuple

from forge_dagster.core.errors import ForgeError
from forge_dagster.core.quoting import ident, idents, literal
from forge_dagster.core.tables import INTERNAL_PREFIX
from forge_dagster.lineage.markings import Markings
from forge_dagster.ontology.actions import CompiledAction, parameter_column
from forge_dagster.ontology.masking import mask_of_type
from forge_dagster.ontology.objects.resolution import OBJECT_COLUMN, claims_at_sql
from forge_dagster.ontology.published import load_decisions
from forge_dagster.ontology.type_decisions import Edit, TypeDecisions
from forge_dagster.ontology.values.conversion import Conversion, limit_faults, with_conversions_sql
from forge_dagster.ontology.versions.record_migration import RecordMigrator, downgrade_sql
from forge_dagster.pipeline.masking import mask_if
from forge_dagster.services.readable_tables import ReadableTables
from forge_dagster.services.results import TextValues
from forge_dagster.sql.engine import Engine, SqlError, empty_table_sql
from forge_dagster.store.records import Decision, now


class ActionOutcome(NamedTuple):
    """What an action did, in the terms of its own version."""

    key_property: str
    key: str | None
    values: TextValues
    parameters: TextValues
    valid_from: datetime


class ActionRun:
    """It sees the published object with all decisions so far, also those that no build has applied yet."""

    def __init__(
        self, engine: Engine, tables: ReadableTables, action: CompiledAction, key: str, masked_columns: Markings
    ) -> None:
        self._engine, self._tables, self._action, self._given = engine, tables, action, key
        self._published = published = tables.object_type(action.type, None)
        self._model, self._instant = published.model, tables.moment.valid
        if action.version > self._model.number:
            raise ForgeError(f"{action.spec.object} has not been built.", hint="Run forge build.")
        self._version, self._secrets = (
            self._model.versions[action.version - 1],
            mask_of_type(masked_columns, self._model),
        )
        self._carrier = RecordMigrator(engine, self._model, action.version)
        self._decided = published.bind_decisions(load_decisions(engine, published.ledger, self._model))
        self._key = self._object_named(key)
        self._claims = f"FROM {engine.materialize(published.object_claims_sql(self._key))}"
        if not engine.exists(self._claims):
            raise published.unknown_key_error(self._key)

    def _resolved(self, claims: str, decided: TypeDecisions, instant: datetime) -> str:
        """Withheld objects too, since an action may be what mends one."""
        return self._published.resolver_with(decided).resolve_sql(claims_at_sql(claims, literal(instant)))

    def _object_named(self, key: str) -> str:
        """The key is that of the action's version."""
        if not self._carrier.changes_keys:
            return self._published.canonical_key(key)
        objects, [name] = self._resolved(self._published.claims_sql, self._decided, self._instant), self._version.keys
        rows = f"FROM ({downgrade_sql(self._model, objects, self._version.number, [OBJECT_COLUMN])})"
        if found := self._engine.value(
            f"SELECT {OBJECT_COLUMN}::TEXT {rows} WHERE {ident(name)}::TEXT = {literal(key)}"
        ):
            return str(found)
        raise ForgeError(f'There is no {self._action.spec.object} "{key}".', hint=f"Its key is {name}.")

    def perform(self, arguments: TextValues) -> tuple[ActionOutcome, dict[str, Any]]:
        """What to tell, and what to record in the published version. Raises unless the condition holds and each
        value fits its property.
        """
        engine, action, version = self._engine, self._action, self._version
        try:
            row = self._row(arguments)
            values = {name: self._value(name, row) for name in action.values}
        except SqlError as error:
            message = "Its SQL fails on this object's values." if self._secrets.properties else str(error)
            raise ForgeError(message, action.spec.at()) from None
        [before] = engine.sample(f"SELECT {idents(prop.name for prop in version.stored_properties)} FROM ({row})", 1)
        [(after, misfits)] = self._carrier.migrate_values(
            [before | {name: stored for name, (stored, _) in values.items()}]
        )
        edited = self._carrier.editable_successors(values)
        for name in (name for name in edited if name in misfits):
            raise self._refusal(f"the new {name} does not fit, since {misfits[name]}")
        shown = {name: text for name, (_, text) in values.items()}
        return ActionOutcome(version.keys[0], before[version.keys[0]], shown, arguments, self._instant), {
            "action": action.spec.action,
            "version": self._model.number,
            "object": self._key,
            "valid_from": self._instant.isoformat(),
            "parameters": arguments,
            "set": {name: after[name] for name in edited},
        }

    def _row(self, arguments: TextValues) -> str:
        """The object in the action's version, with the parameters."""
        engine, action, subject = self._engine, self._action, f"{self._action.type} {self._given}"
        given = [
            f"{literal(arguments[n])}::{s.type} AS {ident(parameter_column(n))}" for n, s in action.parameters.items()
        ]
        objects = downgrade_sql(self._model, self._resolved(self._claims, self._decided, self._instant), action.version)
        row = "FROM " + engine.materialize(f"SELECT {', '.join(['*', *given])} FROM ({objects})")
        if not engine.exists(row):
            raise ForgeError(f"{subject} does not exist at that time.", hint="forge show has its timeline.")
        if action.when and not engine.exists(f"{row} WHERE {action.when.sql}"):
            condition = " ".join((action.spec.when or "").split())
            message = f"{action.spec.action} is refused for {subject}: {condition} does not hold."
            raise ForgeError(message, action.spec.at("when"))
        return row

    def _value(self, name: str, row: str) -> tuple[str | None, str | None]:
        """As it is stored, and as it is shown."""
        prop, columns = self._version.get_property(name), self._version.columns | self._action.columns
        conversion = Conversion.of_sql(
            self._engine, f"{INTERNAL_PREFIX}set", self._action.values[name].sql, empty_table_sql(columns)
        )
        conversion.to_property(self._engine, prop)
        conversion.faults += limit_faults(prop, conversion.value)
        picks = f"{conversion.value}::TEXT, {prop.as_text_sql(conversion.value)}, {conversion.reason_sql}"
        [(stored, shown, reason)] = self._engine.rows(
            f"SELECT {picks} FROM ({with_conversions_sql(row, [conversion])})"
        )
        if reason:
            raise self._refusal(f"the new {name} does not fit, since {reason}", name)
        return stored, shown

    def validate_decision(self, decision: Decision) -> None:
        """Refuse a decision that would leave the object against its type."""
        model, decided = self._model, self._published.bind_decisions([*self._decided.decisions, decision])
        edits = [edit for edit in decided.edits if edit.decision.id == decision.id]
        breaches = self._published.resolver_with(decided).violations_sql
        for instant in {self._instant, max(self._instant, now())} if model.constraints and edits else ():
            resolved = self._resolved(self._claims, decided, instant)
            if broken := self._engine.value(f"SELECT unnest({breaches}).broken FROM ({resolved})"):
                raise self._refusal(
                    f"{model.name} needs {next(c.says for c in model.constraints if c.check == broken)}"
                )
        for edit in (each for each in edits if each.value is not None):
            self._validate_reference(edit, decided)

    def _validate_reference(self, edit: Edit, decided: TypeDecisions) -> None:
        prop, value = self._model.get_property(edit.property), literal(edit.value)
        if prop.target is None:
            return
        targets = self._tables.object_type(prop.target.name, None).objects_sql(self._instant)
        if not self._engine.exists(f"FROM ({targets}) WHERE {ident(prop.target.key)}::TEXT = {value}"):
            raise self._refusal(
                f'there is no {prop.target.name} "{mask_if(edit.value, self._secrets.hides(prop.name))}"'
            )
        everyone = self._resolved(self._published.claims_sql, decided, self._instant)
        rivals = f"FROM ({everyone}) WHERE {OBJECT_COLUMN}::TEXT <> {literal(self._key)} AND {ident(prop.name)}::TEXT = {value}"
        if prop.one_to_one and (rival := self._engine.value(f"SELECT min({OBJECT_COLUMN}::TEXT) {rivals}")):
            holder = f"{self._model.name} {mask_if(rival, self._secrets.key)}"
            raise self._refusal(f"{prop.one_to_one} is one to one, and {holder} has this {prop.name}")

    def _refusal(self, cause: str, name: str = "") -> ForgeError:
        spec = self._action.spec
        return ForgeError(f"{spec.action} is refused: {cause}.", spec.at("set", name), "Nothing has changed.")
