"""Compiled actions. `services` runs them."""

from collections.abc import Mapping
from dataclasses import dataclass

from forge_dagster.core.table_names import Namespace
from forge_dagster.core.tables import INTERNAL_PREFIX
from forge_dagster.ontology.consumer_spec import Action
from forge_dagster.ontology.model import Formula, PropertyDef
from forge_dagster.ontology.parameters import Parameters
from forge_dagster.ontology.spec import LINK_ENDS
from forge_dagster.ontology.type_decisions import CREATES, REMOVES


def parameter_column(name: str) -> str:
    """Return the column, beside the object's properties, from which an action's formulas read a parameter."""
    return f"{INTERNAL_PREFIX}parameter_{name}"


@dataclass(frozen=True)
class CompiledAction:
    """An action whose SQL has been checked against the version of the type that it names."""

    spec: Action
    #: The name of the object type or link.
    type: str
    version: int
    #: The key property of that version, or a link's first end.
    key: PropertyDef
    parameters: Parameters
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
