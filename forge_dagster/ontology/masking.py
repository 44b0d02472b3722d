"""Which values of an object type are masked."""

from dataclasses import dataclass

from forge_dagster.core.table_names import version_table
from forge_dagster.ontology.model import TypeModel
from forge_dagster.pipeline.masking import MaskedColumns


@dataclass(frozen=True)
class TypeMask:
    """What is marked in the tables and reports that list a type's values by property, in any of its versions.

    `key` and `record` say that the names of objects and of records are. `rows` says that the mappings' datasets have
    a marked column.
    """

    properties: frozenset[str]
    times: frozenset[str]
    key: bool
    record: bool
    rows: bool

    def hides(self, name: str | None) -> bool:
        """A value of no one property shows several, or a whole row."""
        return name in self.properties | self.times if name else bool(self.properties) or self.rows

    def hides_reject_reason(self, model: TypeModel, name: str) -> bool:
        """Whether the reason for refusing a value may quote a marked one."""
        return name in self.properties and (name in model.keys or model.columns.get(name) == "BLOB")


NOTHING_MASKED = TypeMask(frozenset(), frozenset(), key=False, record=False, rows=False)


def mask_of_type(masked_columns: MaskedColumns, model: TypeModel) -> TypeMask:
    statements = f"statements.{model.name}"
    tables = [model.table, *(version_table(model.table, version.number) for version in model.versions)]
    times = {name for name in ("valid_from", "valid_to") if masked_columns.of_column(statements, name)}
    properties = {name for table in tables for name in masked_columns.in_table(table)}
    if not masked_columns.is_empty:
        # Nothing tells any more what these were made from.
        retired = (version for version in model.earlier if not version.readable)
        properties |= {name for version in retired for name in version.columns if name not in model.columns}
    key = any(masked_columns.of_column(model.table, name) for name in model.keys)
    rows = any(masked_columns.in_table(origin.dataset) for origin in model.mappings.values())
    return TypeMask(
        frozenset(properties), frozenset(times), key, bool(masked_columns.of_column(statements, "record")), rows
    )
