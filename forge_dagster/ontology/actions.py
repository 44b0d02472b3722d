"""Compiled actions, and the conversion of their arguments. `services` runs them."""

from collections.abc import Mapping
from dataclasses import dataclass

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.errors import ErrorCode, InvalidError
from forge_dagster.core.quoting import literal
from forge_dagster.core.table_names import Namespace
from forge_dagster.core.tables import INTERNAL_PREFIX
from forge_dagster.core.wording import suggest
from forge_dagster.ontology.consumer_spec import Action
from forge_dagster.ontology.model import Formula, PropertyDef
from forge_dagster.ontology.spec import LINK_ENDS
from forge_dagster.ontology.type_decisions import CREATES, REMOVES
from forge_dagster.ontology.values.conversion import Conversion, limit_faults, with_conversions_sql
from forge_dagster.sql.engine import Engine


def parameter_column(name: str) -> str:
    """Return the column, beside the object's properties, from which an action's formulas read a parameter."""
    return f"{INTERNAL_PREFIX}parameter_{name}"


def convert_parameter(engine: Engine, parameter: PropertyDef, text: str | None) -> str | None:
    return convert_value(engine, parameter, text, f"The parameter {parameter.name}")


def convert_value(engine: Engine, parameter: PropertyDef, text: str | None, label: str) -> str | None:
    """Return a given value as DuckDB writes it. Raise unless it converts exactly and is within the limits."""
    conversion = Conversion.of_value(f"{INTERNAL_PREFIX}p", "given", TEXT)
    conversion.to_property(engine, parameter)
    conversion.faults += limit_faults(parameter, conversion.value)
    row = with_conversions_sql(f"SELECT {literal(text)}::TEXT AS given", [conversion])
    [(value, reason)] = engine.rows(f"SELECT {conversion.value}::TEXT, {conversion.reason_sql} FROM ({row})")
    if reason:
        message = f'{label} cannot be "{text}": {reason}.'
        raise InvalidError(message, code=ErrorCode.INVALID_VALUE, fields={"parameter": parameter.name})
    return None if value is None else str(value)


@dataclass(frozen=True)
class CompiledAction:
    """An action whose SQL has been checked against the version of the type that it names."""

    spec: Action
    #: The name of the object type or link.
    type: str
    version: int
    #: The key property of that version, or a link's first end.
    key: PropertyDef
    parameters: Mapping[str, PropertyDef]
    #: The condition under which it may run.
    when: Formula | None
    #: The new value of each property that it sets.
    values: Mapping[str, Formula]

    @property
    def table(self) -> str:
        return (Namespace.LINKS if self.spec.link else Namespace.OBJECTS).table(self.type)

    @property
    def effect(self) -> str | None:
        """CREATES or REMOVES, or None if it edits."""
        if self.spec.creates:
            return CREATES
        return REMOVES if self.spec.removes else None

    @property
    def needs_key(self) -> bool:
        """Whether its caller has to give a key. A new object may get one from `set`, or a made-up one."""
        if self.spec.link:
            return not self.values.keys() >= set(LINK_ENDS)
        return not self.spec.creates or not (self.key.name in self.values or self.key.property_type.is_free_text)

    @property
    def columns(self) -> dict[str, str]:
        """The columns for its parameters, with their DuckDB types."""
        return {parameter_column(name): parameter.type for name, parameter in self.parameters.items()}

    def validate_arguments(self, engine: Engine, given: Mapping[str, str | None]) -> dict[str, str | None]:
        """Return each parameter's value as text, with defaults filled in. Raise for a wrong or missing argument."""
        action = self.spec.action
        for name in given:
            if name not in self.parameters:
                raise InvalidError(
                    f'{action} has no parameter "{name}".',
                    hint=suggest(name, self.parameters),
                    code=ErrorCode.UNKNOWN_NAME,
                    fields={"action": action, "parameter": name},
                )
        arguments = {}
        for name, parameter in self.parameters.items():
            declared = self.spec.parameters[name]
            arguments[name] = convert_parameter(engine, parameter, given.get(name, declared.default) or None)
            if arguments[name] is None and declared.required:
                raise InvalidError(
                    f"{action} needs the parameter {name}.",
                    hint=f"Add --set {name}=VALUE.",
                    fields={"action": action, "parameter": name},
                )
        return arguments
