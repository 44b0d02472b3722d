"""What a change of a type or its mappings means for the rows that are stored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from forge_dagster.core.digest import digest
from forge_dagster.core.quoting import ident, literal
from forge_dagster.ontology.model import PropertyDef, TypeModel
from forge_dagster.ontology.records.parsed_mapping import ParsedMapping
from forge_dagster.sql.casts.values import exact_cast

#: By mapping: a digest of how each property is made, and under "" of how its rows are keyed and dated.
MappingDigests = Mapping[str, Mapping[str, str]]


def mapping_digests(model: TypeModel, mappers: Sequence[ParsedMapping]) -> MappingDigests:
    found = {}
    for mapper in mappers:
        own = {
            prop.name: digest(
                [supply.code for supply in mapper.fields_by_property[prop.name]],
                mapper.migrations_digest,
                prop.kind,
                prop.unit,
                prop.target and prop.target.name,
            )
            for prop in model.stored_properties
            if prop.name in mapper.fields_by_property
        }
        times = [supply.code for name, supply in mapper.metadata_fields.items() if name != "quality"]
        found[mapper.name] = {**own, "": digest(times, [(key, own.get(key)) for key in model.keys])}
    return found


@dataclass(frozen=True)
class MappingChanges:
    """`migrated` says that a migration has brought the stored rows into the present form."""

    then: MappingDigests = field(default_factory=dict)
    now: MappingDigests = field(default_factory=dict)
    migrated: bool = False

    def is_obsolete_sql(self, prop: PropertyDef | None) -> str:
        """The condition that what is stored can no longer stand in for a refused row."""
        return "false" if self.migrated else self.is_changed_sql(prop)

    def is_changed_sql(self, prop: PropertyDef | None, of: str = "") -> str:
        """The condition that a stored row's value, or with None its key or time, would be made in another way now."""
        name = prop.name if prop else ""
        mappings = [each for each, own in self.now.items() if self.then.get(each, {}).get(name) != own.get(name)]
        return f"{of}mapping IN {literal(mappings)}" if mappings else "false"


def cast_to_columns_sql(rows: str, held: Mapping[str, str], columns: Mapping[str, str]) -> str:
    """A value that does not fit its column any more is NULL."""
    values = {name: exact_cast(ident(name), held[name], type_) for name, type_ in columns.items() if name in held}
    picks = (f"CAST({values.get(name, 'NULL')} AS {type_}) AS {ident(name)}" for name, type_ in columns.items())
    return f"SELECT {', '.join(picks)} FROM ({rows})"
