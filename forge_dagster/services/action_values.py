"""Runs an action's own SQL, its condition and its new values, on one object in the action's version."""

from dataclasses import dataclass
from typing import NamedTuple

from forge_dagster.core.errors import ErrorCode, ForgeError
from forge_dagster.core.quoting import ident
from forge_dagster.core.tables import INTERNAL_PREFIX
from forge_dagster.ontology.actions import CompiledAction, parameter_column
from forge_dagster.ontology.model import TypeModel, TypeVersion
from forge_dagster.ontology.parameters import decoded_row_sql
from forge_dagster.ontology.values.conversion import Conversion, limit_faults, with_conversions_sql
from forge_dagster.ontology.versions.record_migration import TextRow, downgrade_sql, text_row_sql
from forge_dagster.services.results import TextValues
from forge_dagster.sql.engine import Engine, SqlError, empty_table_sql


class NewValue(NamedTuple):
    """A value as text, in the form that is stored and in the form for people. They differ for geometries.

    A set is a JSON array in both.
    """

    stored: str | None
    shown: str | None


class Evaluation(NamedTuple):
    #: The stored properties as they were.
    before: TextRow
    values: dict[str, NewValue]


def refusal(action: CompiledAction, cause: str, property_name: str = "") -> ForgeError:
    """Return the error for something that the type does not allow. It points to a new value's line in the action."""
    spec = action.spec
    return ForgeError(
        f"{spec.action} is refused: {cause}.",
        spec.at("set", property_name),
        "Nothing has changed.",
        code=ErrorCode.DECISION_REFUSED,
        fields={"action": spec.action},
    )


@dataclass(frozen=True)
class ActionFormulas:
    """An action with its arguments. With `hides_values`, no error quotes a value of the object."""

    engine: Engine
    action: CompiledAction
    #: The type as it is published, perhaps in a later version than the action's.
    model: TypeModel
    arguments: TextValues
    hides_values: bool

    def evaluate(self, present: TextRow | None, subject: str) -> Evaluation:
        """Compute the new values, given all of an object's properties in the published version. A new one has None.

        Raise unless the condition holds and each value fits its property. `subject` names the object in errors.
        """
        try:
            evaluation = self._compute(present, self.action.when.sql if self.action.when else "true")
        except SqlError as error:
            if error.systemic:
                raise
            # DuckDB quotes the value that it fails on.
            message = "Its SQL fails on this object's values." if self.hides_values else str(error)
            raise ForgeError(message, self.action.spec.at(), code=ErrorCode.SQL_FAILED) from None
        if evaluation is None:
            raise self._condition_error(subject)
        return evaluation

    def values_without_object(self) -> dict[str, NewValue]:
        """Compute the new values of an action whose formulas read only its parameters, whatever its condition says."""
        evaluation = self._compute(None, "true")
        assert evaluation is not None
        return evaluation.values

    @property
    def version(self) -> TypeVersion:
        return self.model.versions[self.action.version - 1]

    def _compute(self, present: TextRow | None, condition: str) -> Evaluation | None:
        action = self.action
        columns = {prop.name: prop for prop in (self.version if present is None else self.model).slots}

        def query() -> str:
            row = decoded_row_sql(columns | {parameter_column(name): prop for name, prop in action.parameters.items()})
            if present is not None:
                row = downgrade_sql(self.model, row, action.version, list(map(ident, action.columns)))
            return self._values_sql(row, condition)

        key = self.model.fingerprint, repr((action.version, action.values, action.columns, condition))
        texts = [*((present or {}).get(name) for name in columns), *map(self.arguments.get, action.parameters)]
        found = self.engine.prepared_rows((*key, present is None), query, texts)
        if not found:
            return None
        [(before, *results)] = found
        values = {}
        for name, (stored, shown, fault) in zip(action.values, results, strict=True):
            if fault:
                raise refusal(action, f"the new {name} does not fit, since {fault}", name)
            values[name] = NewValue(stored, shown)
        return Evaluation(before, values)

    def _values_sql(self, row: str, condition: str) -> str:
        """Convert and check each new value as a mapping would."""
        columns = empty_table_sql(self.version.columns | self.action.columns)
        conversions, selected = [], [text_row_sql(self.version)]
        for number, (name, formula) in enumerate(self.action.values.items()):
            prop = self.version.get_property(name)
            conversion = Conversion.of_sql(self.engine, f"{INTERNAL_PREFIX}set{number}", formula.sql, columns)
            conversion.to_property(self.engine, prop)
            conversion.faults += limit_faults(prop, conversion.value)
            conversions.append(conversion)
            stored = prop.encode_sql(conversion.value)
            shown = stored if prop.many else prop.as_text_sql(conversion.value)
            selected.append(f"[{stored}, {shown}, {conversion.reason_sql}]::TEXT[]")
        converted = with_conversions_sql(f"FROM ({row}) WHERE {condition}", conversions)
        return f"SELECT {', '.join(selected)} FROM ({converted})"

    def _condition_error(self, subject: str) -> ForgeError:
        spec = self.action.spec
        fields = {"action": spec.action}
        cause = spec.otherwise
        if not cause:
            # The field lets an interface for people who read no SQL word this itself.
            fields["condition"] = " ".join((spec.when or "").split())
            cause = f"{fields['condition']} does not hold."
        message = f"{spec.action} is refused for {subject}: {cause}"
        return ForgeError(message, spec.at("when"), code=ErrorCode.DECISION_REFUSED, fields=fields)
