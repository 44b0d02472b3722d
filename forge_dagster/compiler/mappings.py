"""Checks a mapping against its type, and parses what it computes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from glob import has_magic

from forge_dagster.compiler.datasets import Datasets
from forge_dagster.compiler.entities import Entity
from forge_dagster.digest import digest
from forge_dagster.errors import InvalidError, Place, listed, suggest
from forge_dagster.ontology.digest_forms import formulas_form, property_form
from forge_dagster.ontology.mapper import Mapper, Supply
from forge_dagster.ontology.migration import made_from
from forge_dagster.ontology.model import Slot, Version
from forge_dagster.ontology.units import Units
from forge_dagster.specs.ontology import Feed, Mapping
from forge_dagster.sql.expression import Expression

#: The types of property that each setting of a feed is for.
_APPLIES_TO = {"unit": "number", "timezone": "timestamp", "lon": "geometry", "keyed_by": "reference"}
_ABOUT = {"valid_from": "timestamp", "valid_to": "timestamp", "quality": "number"}


@dataclass(frozen=True)
class MappingCompiler:
    """`versions` are the type's, from the one that the mapping gives to the present one."""

    datasets: Datasets
    units: Units
    entity: Entity
    spec: Mapping
    versions: Sequence[Version]

    def compile(self, reads: str) -> Mapper:
        spec, findings = self.spec, self.datasets.findings
        if not spec.mapping.strip() or re.search(r"[:\x00-\x1f]", spec.mapping):
            findings.error(
                f'"{spec.mapping}" cannot be a mapping\'s name.', spec.at("mapping"), "Use one without a colon."
            )
        supplies, about = {}, {}
        for name, feed in spec.properties.items():
            with findings.gathering():
                place = spec.at("properties", name)
                supplies[name] = self._supply(name, self._property(name, place), feed, place)
        for name, type_ in _ABOUT.items():
            if feed := getattr(spec, name):
                with findings.gathering():
                    about[name] = self._supply(name, Slot(name=name, kind=type_, type=""), feed, spec.at(name))
        if spec.properties.keys() <= self.versions[0].columns.keys():
            self._vet_keys()
        self._vet_history(reads)
        if not any(version.migrates for version in self.versions):
            return Mapper(spec, reads, supplies, about, {name: (supply,) for name, supply in supplies.items()})
        gives = {}
        for name, origins in made_from(self.versions).items():
            if not origins or not origins.isdisjoint(supplies):
                gives[name] = tuple(supplies[each] for each in sorted(origins) if each in supplies)
            if name in gives and (lacking := sorted(origins - supplies.keys())):
                what = f"A migration makes {name} from {listed(lacking)} too, which this mapping does not give."
                findings.warn(what, spec.at("properties"), "It is NULL there, since each record migrates alone.")
        ways = digest(
            [
                [formulas_form(version.forward), [property_form(slot) for slot in version.slots]]
                for version in self.versions[:-1]
            ]
        )
        return Mapper(spec, reads, supplies, about, gives, self.versions[0].number, ways)

    def _property(self, name: str, place: Place) -> Slot:
        version = self.versions[0]
        if name not in version.columns:
            raise InvalidError(f'{self.spec.fed} has no property "{name}".', place, suggest(name, version.columns))
        if (found := version.slot(name)).derived:
            raise InvalidError(f"{name} is derived, so no mapping can give it.", place, "Remove it here.")
        return found

    def _supply(self, name: str, target: Slot, feed: Feed, place: Place) -> Supply:
        for setting, type_ in _APPLIES_TO.items():
            if getattr(feed, setting) is not None and target.kind != type_:
                raise InvalidError(f"{setting} is for a {type_}, but {name} is {target.kind}.", place, "Remove it.")
        scaling = None
        if feed.unit is not None:
            if target.unit is None:
                raise InvalidError(f"{name} has no unit to convert to.", place, "Give the property a unit.")
            scaling = self.units.scaling(feed.unit, target.unit, place)
        if feed.values is not None and feed.lon is not None:
            raise InvalidError("values does not apply to lon and lat.", place, "Remove it.")
        for given, value in (feed.values or {}).items():
            if value is not None and target.values is not None and value not in target.values:
                raise InvalidError(
                    f'{name} has no value "{value}".', feed.at("values", given), suggest(value, target.values)
                )
        if feed.keyed_by is not None:
            self._vet_keyed_by(feed, target.target.name if target.target else "", place)
        expression = None
        if feed.sql is not None:
            expression = Expression.parse(self.datasets.engine, feed.sql, place, self.datasets.declared.parameters)
        return Supply(feed, place, expression, scaling if scaling and scaling.changes else None)

    def _vet_keyed_by(self, feed: Feed, target: str, place: Place) -> None:
        known = {each.mapping: each for each in self.datasets.declared.mappings if each.table == f"objects.{target}"}
        if (mapping := known.get(feed.keyed_by or "")) is None:
            if not self.datasets.names.is_broken(f"objects.{target}"):
                what = f'{target} has no mapping "{feed.keyed_by}".'
                raise InvalidError(what, place, suggest(feed.keyed_by or "", known))
        elif len(mapping.key) != (len(feed.column) or 1):
            what = f"The records of {feed.keyed_by} have the key {', '.join(mapping.key)}."
            raise InvalidError(what, place, "List one column for each part, as in column: [plant, number].")

    def _vet_keys(self) -> None:
        for key in self.versions[0].keys:
            if self.versions[0].slot(key).kind != "text" and key not in self.spec.properties:
                what = f'Every {self.entity.name} needs "{key}", but this mapping does not give it.'
                self.datasets.findings.error(what, self.spec.at("properties"), "Map it.")

    def _vet_history(self, reads: str) -> None:
        config = self.datasets.declared.config
        source = config.sources.get(reads) if config else None
        if source is None:
            return
        piles_up = source.mode == "append" and (has_magic(source.path) or source.on_rewrite == "append")
        if piles_up and not source.key and not self.spec.valid_from:
            what = f"{reads} keeps every row, and without valid_from all rows of a record hold at once."
            hint = "Give the source a key, or the mapping valid_from."
            self.datasets.findings.warn(what, self.spec.at("reads"), hint)
        record_key = {name.lower() for name in self.spec.key}
        if self.spec.valid_from and source.key and {name.lower() for name in source.key} <= record_key:
            what = f"{reads} keeps one row for each record, so each change erases the valid time before it."
            hint = f"Read history.{reads} instead."
            self.datasets.findings.warn(what, self.spec.at("valid_from"), hint)
