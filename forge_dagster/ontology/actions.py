"""An action, compiled against the version of its type."""

from collections.abc import Mapping
from dataclasses import dataclass

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.errors import InvalidError
from forge_dagster.core.quoting import literal
from forge_dagster.core.tables import INTERNAL_PREFIX
from forge_dagster.core.wording import suggest
from forge_dagster.ontology.consumer_spec import Action
from forge_dagster.ontology.model import Formula, PropertyDef
from forge_dagster.ontology.values.conversion import Conversion, limit_faults, with_conversions_sql
from forge_dagster.sql.engine import Engine


def parameter_column(name: str) -> str:
    """Formulas read a parameter as a column beside the object's."""
    return f"{INTERNAL_PREFIX}parameter_{name}"


def convert_parameter(engine: Engine, prop: PropertyDef, text: str | None) -> str | None:
    """The value as DuckDB writes it. Raises unless it converts exactly and is within its limits."""
    conversion = Conversion.of_value(f"{INTERNAL_PREFIX}p", "given", TEXT)
    conversion.to_property(engine, prop)
    conversion.faults += limit_faults(prop, conversion.value)
    row = with_conversions_sql(f"SELECT {literal(text)}::TEXT AS given", [conversion])
    [(value, reason)] = engine.rows(f"SELECT {conversion.value}::TEXT, {conversion.reason_sql} FROM ({row})")
    if reason:
        raise InvalidError(f'The parameter {prop.name} cannot be "{text}": {reason}.')
    return None if value is None else str(value)


@dataclass(frozen=True)
class CompiledAction:
    spec: Action
    type: str
    version: int
    parameters: Mapping[str, PropertyDef]
    when: Formula | None
    values: Mapping[str, Formula]

    @property
    def table(self) -> str:
        return f"objects.{self.type}"

    @property
    def columns(self) -> dict[str, str]:
        return {parameter_column(name): prop.type for name, prop in self.parameters.items()}

    def validate_arguments(self, engine: Engine, given: Mapping[str, str | None]) -> dict[str, str | None]:
        """Each parameter's value as text, with the defaults filled in."""
        for name in (name for name in given if name not in self.parameters):
            raise InvalidError(f'{self.spec.action} has no parameter "{name}".', hint=suggest(name, self.parameters))
        found = {}
        for name, prop in self.parameters.items():
            spec = self.spec.parameters[name]
            found[name] = convert_parameter(engine, prop, given.get(name, spec.default) or None)
            if found[name] is None and spec.required:
                raise InvalidError(f"{self.spec.action} needs the parameter {name}.", hint=f"Add --set {name}=VALUE.")
        return found
