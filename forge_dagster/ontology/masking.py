"""Tells which values of a type are masked in the tables and reports that list them by property.

Markings are declared on columns. But `forge.rejects`, `statements.Type` and others have one column for the values of
all properties, from all versions of a type. So they are masked row by row.
"""

from dataclasses import dataclass

from forge_dagster.core.table_names import Namespace, version_table
from forge_dagster.ontology.model import TypeModel
from forge_dagster.pipeline.masking import MaskedColumns


@dataclass(frozen=True)
class TypeMask:
    """What is masked of one type."""

    #: The properties that are masked in any version.
    properties: frozenset[str]
    #: Those of `valid_from` and `valid_to` that are masked.
    times: frozenset[str]
    #: Whether the keys of objects are masked.
    key: bool
    #: Whether the ids of records are masked.
    record: bool
    #: Whether a dataset that a mapping reads has a masked column.
    rows: bool

    def hides(self, name: str | None) -> bool:
        """Return whether a property's values are masked. None stands for a value that shows several, or a whole row."""
        if not name:
            return bool(self.properties) or self.rows
        return name in self.properties or name in self.times

    def hides_reject_reason(self, model: TypeModel, name: str) -> bool:
        """Return whether the reason for refusing a value may quote a masked one.

        It can quote the other key of a record. So can a parser's flaw, as with the place where a geometry is invalid.
        """
        if name not in self.properties:
            return False
        return name in model.keys or any(prop.name == name and prop.property_type.parser for prop in model.slots)


NOTHING_MASKED = TypeMask(frozenset(), frozenset(), key=False, record=False, rows=False)


def mask_of_type(masked_columns: MaskedColumns, model: TypeModel) -> TypeMask:
    """Return what is masked of a type, given the masked columns of the whole project."""
    statements = Namespace.STATEMENTS.table(model.name)
    tables = [model.table, *(version_table(model.table, version.number) for version in model.versions)]
    properties = {name for table in tables for name in masked_columns.in_table(table)}
    if not masked_columns.is_empty:
        # Lineage no longer tells what the dropped properties of a retired version were made from, so mask them all.
        retired = [version for version in model.earlier if not version.readable]
        properties |= {name for version in retired for name in version.columns if name not in model.columns}
    return TypeMask(
        properties=frozenset(properties),
        times=frozenset(name for name in ("valid_from", "valid_to") if masked_columns.of_column(statements, name)),
        key=any(masked_columns.of_column(model.table, name) for name in model.keys),
        record=bool(masked_columns.of_column(statements, "record")),
        rows=any(masked_columns.in_table(mapping.dataset) for mapping in model.mappings.values()),
    )
