"""An action, compiled against the version of its type."""

from collections.abc import Mapping
from dataclasses import dataclass

from forge_dagster.datatypes import TEXT
from forge_dagster.engine.session import Engine
from forge_dagster.errors import InvalidError, suggest
from forge_dagster.ontology.conversion import Conversion, limits, with_steps
from forge_dagster.ontology.model import Formula, Slot
from forge_dagster.quoting import literal
from forge_dagster.specs.consumers import Action
from forge_dagster.tables import INTERNAL


def parameter_column(name: str) -> str:
    """Formulas read a parameter as a column beside the object's."""
    return f"{INTERNAL}parameter_{name}"


def typed_parameter(engine: Engine, slot: Slot, text: str | None) -> str | None:
    """The value as DuckDB writes it. Raises unless it converts exactly and is within its limits."""
    conversion = Conversion.of_value(f"{INTERNAL}p", "given", TEXT)
    conversion.to_slot(engine, slot)
    conversion.faults += limits(slot, conversion.value)
    row = with_steps(f"SELECT {literal(text)}::TEXT AS given", [conversion])
    [(value, reason)] = engine.rows(f"SELECT {conversion.value}::TEXT, {conversion.reason} FROM ({row})")
    if reason:
        raise InvalidError(f'The parameter {slot.name} cannot be "{text}": {reason}.')
    return None if value is None else str(value)


@dataclass(frozen=True)
class CompiledAction:
    spec: Action
    type: str
    version: int
    parameters: Mapping[str, Slot]
    when: Formula | None
    values: Mapping[str, Formula]

    @property
    def table(self) -> str:
        return f"objects.{self.type}"

    @property
    def columns(self) -> dict[str, str]:
        return {parameter_column(name): slot.type for name, slot in self.parameters.items()}

    def arguments(self, engine: Engine, given: Mapping[str, str | None]) -> dict[str, str | None]:
        """Each parameter's value as text, with the defaults filled in."""
        for name in (name for name in given if name not in self.parameters):
            raise InvalidError(f'{self.spec.action} has no parameter "{name}".', hint=suggest(name, self.parameters))
        found = {}
        for name, slot in self.parameters.items():
            spec = self.spec.parameters[name]
            found[name] = typed_parameter(engine, slot, given.get(name, spec.default) or None)
            if found[name] is None and spec.required:
                raise InvalidError(f"{self.spec.action} needs the parameter {name}.", hint=f"Add --set {name}=VALUE.")
        return found
