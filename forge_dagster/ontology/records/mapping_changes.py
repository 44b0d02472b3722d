"""Tells which stored values of records were computed by code that has changed since.

That matters twice. A value from old code must not stand in for a refused row. And a value that differs only because
the code does is no new data, so it keeps the time at which it first arrived.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from forge_dagster.core.digest import digest
from forge_dagster.core.quoting import ident, literal
from forge_dagster.ontology.model import PropertyDef, TypeModel
from forge_dagster.ontology.records.parsed_mapping import ParsedMapping
from forge_dagster.sql.casts.values import exact_cast

#: For each mapping and property, a digest of how the value is computed. The state of the records stores these.
MappingDigests = Mapping[str, Mapping[str, str]]
#: In place of a property: how the mapping computes a row's key and valid time.
_WHOLE_ROW = ""


def mapping_digests(model: TypeModel, mappings: Sequence[ParsedMapping]) -> MappingDigests:
    return {mapping.name: _digests_of(model, mapping) for mapping in mappings}


def _digests_of(model: TypeModel, mapping: ParsedMapping) -> dict[str, str]:
    digests = {}
    for prop in model.stored_properties:
        if prop.name in mapping.fields_by_property:
            code = [parsed.code for parsed in mapping.fields_by_property[prop.name]]
            target = prop.target.name if prop.target else None
            kind = f"{prop.kind}[]" if prop.many else prop.kind
            digests[prop.name] = digest(code, mapping.migrations_digest, kind, prop.unit, target)
    times = [parsed.code for name, parsed in mapping.metadata_fields.items() if name != "quality"]
    digests[_WHOLE_ROW] = digest(times, [(key, digests.get(key)) for key in model.keys])
    return digests


@dataclass(frozen=True)
class MappingChanges:
    """Compares the code that made the stored records with today's. Without arguments, nothing has changed.

    Each method takes a property, or None to ask about a row's key and valid time.
    """

    stored: MappingDigests = field(default_factory=dict)
    current: MappingDigests = field(default_factory=dict)
    #: Whether a migration has just brought the stored rows into the current version.
    migrated: bool = False

    def is_changed_sql(self, prop: PropertyDef | None, prefix: str = "") -> str:
        """Return the condition that a stored row's value would be computed in another way now."""
        name = prop.name if prop else _WHOLE_ROW
        changed = [
            mapping
            for mapping, digests in self.current.items()
            if self.stored.get(mapping, {}).get(name) != digests.get(name)
        ]
        return f"{prefix}mapping IN {literal(changed)}" if changed else "false"

    def is_obsolete_sql(self, prop: PropertyDef | None) -> str:
        """Return the condition that a stored row's value can no longer stand in for a refused row."""
        return "false" if self.migrated else self.is_changed_sql(prop)


def cast_to_columns_sql(rows: str, old_columns: Mapping[str, str], new_columns: Mapping[str, str]) -> str:
    """Return `rows` with other columns. A new column is NULL, and so is a value that does not fit its new type."""
    selected = []
    for name, type_ in new_columns.items():
        value = exact_cast(ident(name), old_columns[name], type_) if name in old_columns else "NULL"
        selected.append(f"CAST({value} AS {type_}) AS {ident(name)}")
    return f"SELECT {', '.join(selected)} FROM ({rows})"
