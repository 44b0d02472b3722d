"""Checks one mapping against its type, and parses its fields. `RecordStep` checks it against its dataset."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from glob import has_magic

from forge_dagster.core.digest import digest
from forge_dagster.core.errors import ErrorCode, InvalidError, Location
from forge_dagster.core.table_names import Namespace
from forge_dagster.core.wording import format_list, suggest
from forge_dagster.ontology.compiler.context import OntologyContext
from forge_dagster.ontology.compiler.declared_types import DeclaredType
from forge_dagster.ontology.compiler.properties import unknown_property_error
from forge_dagster.ontology.digest_forms import formulas_form, property_form
from forge_dagster.ontology.model import PropertyDef, TypeVersion
from forge_dagster.ontology.property_types import PROPERTY_TYPES
from forge_dagster.ontology.records.parsed_mapping import ParsedField, ParsedMapping
from forge_dagster.ontology.spec import FieldSpec, MappingSpec
from forge_dagster.ontology.values.units import UnitConverter
from forge_dagster.ontology.versions.record_migration import source_properties
from forge_dagster.sql.expression import Expression

#: The keys of a field that only some types of property take.
_TYPE_SETTINGS = ("unit", "timezone", "lon", "keyed_by")
#: The fields that describe a whole row. Each is checked as if it were a property of this type.
_METADATA_FIELDS = {"valid_from": "timestamp", "valid_to": "timestamp", "quality": "number"}


@dataclass(frozen=True)
class MappingCompiler:
    """Compiles one mapping. Mistakes go to the diagnostics, and a field that has one is left out of the result."""

    context: OntologyContext
    units: UnitConverter
    declared: DeclaredType
    spec: MappingSpec
    #: The versions of the type, from the one that the mapping gives to the current one.
    versions: Sequence[TypeVersion]

    def compile(self, reads: str) -> ParsedMapping:
        """Return the mapping, which reads the given table."""
        spec, diagnostics = self.spec, self.context.diagnostics
        if not spec.mapping.strip() or re.search(r"[:\x00-\x1f]", spec.mapping):
            message = f'"{spec.mapping}" cannot be a mapping\'s name.'
            diagnostics.error(message, spec.at("mapping"), "Use one without a colon.")
        fields = {}
        for name, field in spec.properties.items():
            location = spec.at("properties", name)
            with diagnostics.collect():
                fields[name] = self._parse_field(self._find_property(name, location), field, location)
        metadata = {}
        for name, kind in _METADATA_FIELDS.items():
            if field := getattr(spec, name):
                with diagnostics.collect():
                    metadata[name] = self._parse_field(PropertyDef(name=name, kind=kind, type=""), field, spec.at(name))
        # An unknown property may be the key, misspelt.
        if spec.properties.keys() <= self.versions[0].columns.keys():
            self._validate_keys()
        self._warn_of_unsuitable_source(reads)

        if not any(version.migrates for version in self.versions):
            return ParsedMapping(spec, reads, fields, metadata, {name: (parsed,) for name, parsed in fields.items()})
        return ParsedMapping(
            spec,
            reads,
            fields,
            metadata,
            self._follow_migrations(fields),
            pinned=self.versions[0].number,
            migrations_digest=self._migrations_digest(),
        )

    def _follow_migrations(self, fields: Mapping[str, ParsedField]) -> dict[str, tuple[ParsedField, ...]]:
        """Return the fields behind each current property. Warn where a formula needs one that the mapping lacks."""
        by_property = {}
        for name, sources in source_properties(self.versions).items():
            if sources and sources.isdisjoint(fields):
                continue
            by_property[name] = tuple(fields[source] for source in sorted(sources) if source in fields)
            if lacking := sorted(sources - fields.keys()):
                self.context.diagnostics.warn(
                    f"A migration makes {name} from {format_list(lacking)} too, which this mapping does not give.",
                    self.spec.at("properties"),
                    "It is NULL there, since each record migrates alone.",
                )
        return by_property

    def _migrations_digest(self) -> str:
        steps = [
            [formulas_form(version.forward), [property_form(prop) for prop in version.slots]]
            for version in self.versions[:-1]
        ]
        return digest(steps)

    def _find_property(self, name: str, location: Location) -> PropertyDef:
        """Return the property that a field is for. Raise unless a mapping can give it."""
        version = self.versions[0]
        if name not in version.columns:
            raise unknown_property_error(self.spec.target_name, name, location, version.columns)
        prop = version.get_property(name)
        if prop.derived:
            raise InvalidError(f"{name} is derived, so no mapping can give it.", location, "Remove it here.")
        return prop

    def _parse_field(self, prop: PropertyDef, field: FieldSpec, location: Location) -> ParsedField:
        """Return the field with its SQL parsed and its unit looked up. Raise unless it suits the property."""
        _validate_settings(prop, field, location)
        scaling = None
        if field.unit is not None:
            if prop.unit is None:
                raise InvalidError(f"{prop.name} has no unit to convert to.", location, "Give the property a unit.")
            scaling = self.units.scaling(field.unit, prop.unit, location)
        _validate_values(prop, field, location)
        if field.keyed_by is not None and prop.target:
            self._validate_keyed_by(field, field.keyed_by, prop.target.name, location)
        expression = None
        if field.sql is not None:
            expression = Expression.parse(self.context.engine, field.sql, location, self.context.parameters)
        return ParsedField(field, location, expression, scaling if scaling and scaling.changes_value else None)

    def _validate_keyed_by(self, field: FieldSpec, mapping_name: str, target: str, location: Location) -> None:
        """Raise unless the target has this mapping, and the field has one column for each part of its record key."""
        table = Namespace.OBJECTS.table(target)
        mappings = {mapping.mapping: mapping for mapping in self.context.declared.mappings if mapping.table == table}
        if mapping_name not in mappings:
            if self.context.names.is_broken(table):
                return
            raise InvalidError(
                f'{target} has no mapping "{mapping_name}".',
                location,
                suggest(mapping_name, mappings),
                code=ErrorCode.UNKNOWN_NAME,
                fields={"type": target, "mapping": mapping_name},
            )
        key = mappings[mapping_name].key
        if len(key) != (len(field.column) or 1):
            message = f"The records of {mapping_name} have the key {', '.join(key)}."
            raise InvalidError(message, location, "List one column for each part, as in column: [plant, number].")

    def _validate_keys(self) -> None:
        """Report a key that the mapping does not give. Only a text key can fall back to the record's id."""
        version = self.versions[0]
        for key in version.keys:
            if key not in self.spec.properties and not version.get_property(key).property_type.is_free_text:
                message = f'Every {self.declared.name} needs "{key}", but this mapping does not give it.'
                self.context.diagnostics.error(message, self.spec.at("properties"), "Map it.")

    def _warn_of_unsuitable_source(self, reads: str) -> None:
        """Warn if a source keeps old rows that the mapping cannot date, or drops old rows that it dates."""
        spec, source = self.spec, self.context.sources.get(reads)
        if source is None:
            return
        has_several_files = source.is_fetched or has_magic(source.path) or source.on_rewrite == "append"
        keeps_old_rows = source.mode == "append" and has_several_files
        if keeps_old_rows and not source.key and not spec.valid_from:
            message = f"{reads} keeps every row, and without valid_from all rows of a record hold at once."
            hint = "Give the source a key, or the mapping valid_from."
            self.context.diagnostics.warn(message, spec.at("reads"), hint)
        record_key = {name.lower() for name in spec.key}
        if spec.valid_from and source.key and {name.lower() for name in source.key} <= record_key:
            message = f"{reads} keeps one row for each record, so each change erases the valid time before it."
            hint = f"Read {Namespace.HISTORY.table(reads)} instead."
            self.context.diagnostics.warn(message, spec.at("valid_from"), hint)


def _validate_settings(prop: PropertyDef, field: FieldSpec, location: Location) -> None:
    """Raise for a key of the field that is meant for another type of property."""
    if len(field.column) > 1 and not prop.many and (field.keyed_by is None or field.values is not None):
        raise InvalidError(
            "Several columns need a property with many: true, or keyed_by without values.",
            location,
            "Combine them with sql.",
            code=ErrorCode.INVALID_SETTING,
            fields={"property": prop.name, "setting": "column"},
        )
    for setting in _TYPE_SETTINGS:
        if getattr(field, setting) is not None and setting not in prop.property_type.mapping_settings:
            fitting = next(name for name, other in PROPERTY_TYPES.items() if setting in other.mapping_settings)
            raise InvalidError(
                f"{setting} is for a {fitting}, but {prop.name} is {prop.kind}.",
                location,
                "Remove it.",
                code=ErrorCode.INVALID_SETTING,
                fields={"property": prop.name, "setting": setting},
            )


def _validate_values(prop: PropertyDef, field: FieldSpec, location: Location) -> None:
    """Raise if the field's `values` cannot apply, or translate to something that the enum does not have."""
    if field.values is None:
        return
    if field.lon is not None:
        raise InvalidError("values does not apply to lon and lat.", location, "Remove it.")
    for given, value in field.values.items():
        if value is not None and prop.values is not None and value not in prop.values:
            message = f'{prop.name} has no value "{value}".'
            raise InvalidError(message, field.at("values", given), suggest(value, prop.values))
