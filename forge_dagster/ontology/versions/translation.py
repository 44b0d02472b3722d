"""Turns rows of any version that a type was ever published in into the version that a reader asks for.

Earlier versions go through `forward`, and later ones through `backward`. A version that was rolled back or rewritten
may have no way to the wanted one. Then only the properties that mean the same in both are kept.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from forge_dagster.core.caching import cached_property
from forge_dagster.ontology.model import PropertyDef, TypeModel
from forge_dagster.ontology.objects.resolution import with_derived_sql
from forge_dagster.ontology.versions.record_migration import (
    RecordMigrator,
    backward_sources,
    try_downgrade_sql,
    with_empty_sets_sql,
)
from forge_dagster.sql.engine import Engine


@dataclass(frozen=True)
class Translation:
    """The way from one published model to one version of the current model."""

    engine: Engine
    source: TypeModel
    #: The current model, at the wanted version.
    target: TypeModel
    #: Nothing is made from these properties.
    hidden: Collection[str] = ()

    @property
    def _goes_forward(self) -> bool:
        return self.source.number < self.target.number and self.target.descends_from(self.source)

    @property
    def goes_backward(self) -> bool:
        return self.source.descends_from(self.target) and self.source.versions[self.target.number - 1].readable

    @cached_property
    def inputs(self) -> dict[str, list[PropertyDef]]:
        """For the target's stored properties that can be computed, the source's stored properties behind them."""
        if self._goes_forward:
            sources = RecordMigrator(self.engine, self.target, self.source.number).sources
        elif self.goes_backward:
            sources = backward_sources(self.source, self.target.number)
        else:
            own, wanted = self.source.storage_signatures, self.target.storage_signatures
            sources = {name: frozenset([name]) for name in wanted if own.get(name) == wanted[name]}
        inputs = {name: self.source.stored_behind(sources.get(name, ())) for name in self.target.stored_columns}
        return {
            name: used for name, used in inputs.items() if used and not any(prop.name in self.hidden for prop in used)
        }

    @property
    def properties(self) -> list[PropertyDef]:
        """The properties that `inputs` has."""
        return [self.target.get_property(name) for name in self.inputs]

    @property
    def keeps_keys(self) -> bool:
        """Whether an object has the same key in both versions."""
        if self._goes_forward:
            return not RecordMigrator(self.engine, self.target, self.source.number).changes_keys
        if self.source.descends_from(self.target):
            return not RecordMigrator(self.engine, self.source, self.target.number).changes_keys
        return self.source.keys == self.target.keys and all(key in self.inputs for key in self.target.keys)

    def rows_sql(self, rows: str, along: Sequence[str]) -> str:
        """Translate rows that have a column for each stored property. A value that does not convert becomes NULL."""
        if self._goes_forward:
            return RecordMigrator(self.engine, self.target, self.source.number).objects_sql(rows, along)
        if not self.goes_backward or self.source.number == self.target.number:
            return rows
        as_objects = with_derived_sql(self.source, with_empty_sets_sql(self.source, rows))
        return try_downgrade_sql(self.source, self.target.number, self.engine, as_objects, along)
