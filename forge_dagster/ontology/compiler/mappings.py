"""Checks a mapping against its type, and parses what it computes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from glob import has_magic

from forge_dagster.core.digest import digest
from forge_dagster.core.errors import InvalidError, Location
from forge_dagster.core.wording import format_list, suggest
from forge_dagster.ontology.compiler.context import OntologyContext
from forge_dagster.ontology.compiler.declared_types import DeclaredType
from forge_dagster.ontology.digest_forms import formulas_form, property_form
from forge_dagster.ontology.model import PropertyDef, TypeVersion
from forge_dagster.ontology.records.parsed_mapping import ParsedField, ParsedMapping
from forge_dagster.ontology.spec import FieldSpec, MappingSpec
from forge_dagster.ontology.values.units import UnitConverter
from forge_dagster.ontology.versions.record_migration import source_properties
from forge_dagster.sql.expression import Expression

#: The types of property that each setting of a feed is for.
_APPLIES_TO = {"unit": "number", "timezone": "timestamp", "lon": "geometry", "keyed_by": "reference"}
_ABOUT = {"valid_from": "timestamp", "valid_to": "timestamp", "quality": "number"}


@dataclass(frozen=True)
class MappingCompiler:
    """`versions` are the type's, from the one that the mapping gives to the present one."""

    context: OntologyContext
    units: UnitConverter
    entity: DeclaredType
    spec: MappingSpec
    versions: Sequence[TypeVersion]

    def compile(self, reads: str) -> ParsedMapping:
        spec, diagnostics = self.spec, self.context.diagnostics
        if not spec.mapping.strip() or re.search(r"[:\x00-\x1f]", spec.mapping):
            diagnostics.error(
                f'"{spec.mapping}" cannot be a mapping\'s name.', spec.at("mapping"), "Use one without a colon."
            )
        supplies, about = {}, {}
        for name, feed in spec.properties.items():
            with diagnostics.collect():
                location = spec.at("properties", name)
                supplies[name] = self._supply(name, self._property(name, location), feed, location)
        for name, type_ in _ABOUT.items():
            if feed := getattr(spec, name):
                with diagnostics.collect():
                    about[name] = self._supply(name, PropertyDef(name=name, kind=type_, type=""), feed, spec.at(name))
        if spec.properties.keys() <= self.versions[0].columns.keys():
            self._validate_keys()
        self._validate_history(reads)
        if not any(version.migrates for version in self.versions):
            return ParsedMapping(spec, reads, supplies, about, {name: (supply,) for name, supply in supplies.items()})
        gives = {}
        for name, origins in source_properties(self.versions).items():
            if not origins or not origins.isdisjoint(supplies):
                gives[name] = tuple(supplies[each] for each in sorted(origins) if each in supplies)
            if name in gives and (lacking := sorted(origins - supplies.keys())):
                message = f"A migration makes {name} from {format_list(lacking)} too, which this mapping does not give."
                diagnostics.warn(message, spec.at("properties"), "It is NULL there, since each record migrates alone.")
        ways = digest(
            [
                [formulas_form(version.forward), [property_form(prop) for prop in version.slots]]
                for version in self.versions[:-1]
            ]
        )
        return ParsedMapping(spec, reads, supplies, about, gives, self.versions[0].number, ways)

    def _property(self, name: str, location: Location) -> PropertyDef:
        version = self.versions[0]
        if name not in version.columns:
            raise InvalidError(
                f'{self.spec.target_name} has no property "{name}".', location, suggest(name, version.columns)
            )
        if (found := version.get_property(name)).derived:
            raise InvalidError(f"{name} is derived, so no mapping can give it.", location, "Remove it here.")
        return found

    def _supply(self, name: str, target: PropertyDef, feed: FieldSpec, location: Location) -> ParsedField:
        for setting, type_ in _APPLIES_TO.items():
            if getattr(feed, setting) is not None and target.kind != type_:
                raise InvalidError(f"{setting} is for a {type_}, but {name} is {target.kind}.", location, "Remove it.")
        scaling = None
        if feed.unit is not None:
            if target.unit is None:
                raise InvalidError(f"{name} has no unit to convert to.", location, "Give the property a unit.")
            scaling = self.units.scaling(feed.unit, target.unit, location)
        if feed.values is not None and feed.lon is not None:
            raise InvalidError("values does not apply to lon and lat.", location, "Remove it.")
        for given, value in (feed.values or {}).items():
            if value is not None and target.values is not None and value not in target.values:
                raise InvalidError(
                    f'{name} has no value "{value}".', feed.at("values", given), suggest(value, target.values)
                )
        if feed.keyed_by is not None:
            self._validate_keyed_by(feed, target.target.name if target.target else "", location)
        expression = None
        if feed.sql is not None:
            expression = Expression.parse(self.context.engine, feed.sql, location, self.context.parameters)
        return ParsedField(feed, location, expression, scaling if scaling and scaling.changes_value else None)

    def _validate_keyed_by(self, feed: FieldSpec, target: str, location: Location) -> None:
        known = {each.mapping: each for each in self.context.declared.mappings if each.table == f"objects.{target}"}
        if (mapping := known.get(feed.keyed_by or "")) is None:
            if not self.context.names.is_broken(f"objects.{target}"):
                message = f'{target} has no mapping "{feed.keyed_by}".'
                raise InvalidError(message, location, suggest(feed.keyed_by or "", known))
        elif len(mapping.key) != (len(feed.column) or 1):
            message = f"The records of {feed.keyed_by} have the key {', '.join(mapping.key)}."
            raise InvalidError(message, location, "List one column for each part, as in column: [plant, number].")

    def _validate_keys(self) -> None:
        for key in self.versions[0].keys:
            if self.versions[0].get_property(key).kind != "text" and key not in self.spec.properties:
                message = f'Every {self.entity.name} needs "{key}", but this mapping does not give it.'
                self.context.diagnostics.error(message, self.spec.at("properties"), "Map it.")

    def _validate_history(self, reads: str) -> None:
        source = self.context.sources.get(reads)
        if source is None:
            return
        piles_up = source.mode == "append" and (has_magic(source.path) or source.on_rewrite == "append")
        if piles_up and not source.key and not self.spec.valid_from:
            message = f"{reads} keeps every row, and without valid_from all rows of a record hold at once."
            hint = "Give the source a key, or the mapping valid_from."
            self.context.diagnostics.warn(message, self.spec.at("reads"), hint)
        record_key = {name.lower() for name in self.spec.key}
        if self.spec.valid_from and source.key and {name.lower() for name in source.key} <= record_key:
            message = f"{reads} keeps one row for each record, so each change erases the valid time before it."
            hint = f"Read history.{reads} instead."
            self.context.diagnostics.warn(message, self.spec.at("valid_from"), hint)
