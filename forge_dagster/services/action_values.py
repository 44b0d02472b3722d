"""Runs an action's own SQL, its condition and its new values, on one object in the action's version."""

from dataclasses import dataclass
from typing import NamedTuple

from forge_dagster.core.errors import ErrorCode, ForgeError
from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.tables import INTERNAL_PREFIX
from forge_dagster.ontology.actions import CompiledAction, parameter_column
from forge_dagster.ontology.model import TypeVersion
from forge_dagster.ontology.values.conversion import Conversion, limit_faults, with_conversions_sql
from forge_dagster.ontology.versions.record_migration import TextRow, text_row_sql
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
    version: TypeVersion
    arguments: TextValues
    hides_values: bool

    @property
    def no_object_sql(self) -> str:
        """The query for the row that stands for an object which does not exist yet. All its values are NULL."""
        return "SELECT " + ", ".join(f"NULL::{type_} AS {ident(name)}" for name, type_ in self.version.columns.items())

    def evaluate(self, object_sql: str, subject: str) -> Evaluation | None:
        """Compute the new values for the one row of a query, or return None if it has none.

        Raise unless the condition holds and each value fits its property. `subject` names the object in errors.
        """
        row = self._with_parameters_sql(object_sql)
        try:
            evaluation = self._compute(row, self.action.when.sql if self.action.when else "true")
            if evaluation is None and self.engine.exists(row):
                raise self._condition_error(subject)
        except SqlError as error:
            if error.systemic:
                raise
            # DuckDB quotes the value that it fails on.
            message = "Its SQL fails on this object's values." if self.hides_values else str(error)
            raise ForgeError(message, self.action.spec.at(), code=ErrorCode.SQL_FAILED) from None
        return evaluation

    def values_without_object(self) -> dict[str, NewValue]:
        """Compute the new values of an action whose formulas read only its parameters, whatever its condition says."""
        evaluation = self._compute(self._with_parameters_sql(self.no_object_sql), "true")
        assert evaluation is not None
        return evaluation.values

    def _with_parameters_sql(self, rows: str) -> str:
        columns = (
            f", {parameter.decode_sql(literal(self.arguments[name]))} AS {ident(parameter_column(name))}"
            for name, parameter in self.action.parameters.items()
        )
        return f"SELECT *{''.join(columns)} FROM ({rows})"

    def _compute(self, row: str, condition: str) -> Evaluation | None:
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
        found = self.engine.rows(f"SELECT {', '.join(selected)} FROM ({converted})")
        if not found:
            return None
        [(before, *results)] = found
        values = {}
        for name, (stored, shown, fault) in zip(self.action.values, results, strict=True):
            if fault:
                raise refusal(self.action, f"the new {name} does not fit, since {fault}", name)
            values[name] = NewValue(stored, shown)
        return Evaluation(before, values)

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
