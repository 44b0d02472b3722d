"""Turns object types, links and mappings into steps and their checks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from forge_dagster.compiler.datasets import Datasets, Maker
from forge_dagster.compiler.entities import Entity, Ontology
from forge_dagster.compiler.identity import compile_identity, vet_owners
from forge_dagster.compiler.lock import Lock
from forge_dagster.compiler.mappings import MappingCompiler
from forge_dagster.compiler.models import ModelCompiler, vet_sources
from forge_dagster.compiler.names import BrokenError
from forge_dagster.compiler.object_checks import object_checks
from forge_dagster.compiler.versions import Built, compile_versions
from forge_dagster.errors import InvalidError, suggest
from forge_dagster.ontology.links import Via
from forge_dagster.ontology.mapper import Mapper
from forge_dagster.ontology.migration import older
from forge_dagster.ontology.model import Version, records_table
from forge_dagster.ontology.units import Units
from forge_dagster.quoting import table_ident
from forge_dagster.specs.dataset import DatasetSpec
from forge_dagster.specs.ontology import Link, Mapping, ObjectType
from forge_dagster.steps.base import Step
from forge_dagster.steps.objects import ObjectStep
from forge_dagster.steps.projections import LinkStep, VersionStep
from forge_dagster.steps.records import RecordStep
from forge_dagster.tables import version_table


def claim_ontology(datasets: Datasets, units: Units, lock: Lock, built: Built) -> tuple[Ontology, list[Maker]]:
    declared, names, findings = datasets.declared, datasets.names, datasets.findings
    entities: dict[str, Entity] = {}
    held: list[Link] = []
    specs: list[ObjectType | Link] = [*declared.types, *declared.links]
    for spec in specs:
        with findings.gathering():
            entity = Entity(spec)
            if "@" in entity.name:
                raise InvalidError(f'"{entity.name}" cannot be a name.', entity.place, "FORGE counts the versions.")
            names.claim(entity.name, entity.place, "links" if entity.is_link else "objects")
            if isinstance(spec, Link) and spec.via is not None:
                held.append(spec)
            elif entity.is_link and any(other.name.lower() == entity.name.lower() for other in entities.values()):
                raise InvalidError(f"An object type is named {entity.name} too.", entity.place, "Rename one of them.")
            else:
                entities[entity.table] = entity
    compiler = _Compiler(datasets, Ontology(names, entities), units)
    compile_versions(datasets, compiler.ontology, units, lock, built)
    makers: list[Maker] = []
    for link in held:
        with findings.gathering():
            makers.append(partial(compiler.link_step, link, compiler.ontology.via(link)))
    for mapping in declared.mappings:
        with findings.gathering():
            compiler.assign(mapping, held)
    vet_owners(
        declared.weights, [each.object for each in declared.types if each.identity and each.identity.match], datasets
    )
    steps = (compiler.record_step, compiler.object_step)
    for table, versions in compiler.ontology.versions.items():
        makers += [partial(compiler.version_step, entities[table], each.number) for each in versions if each.readable]
    return compiler.ontology, [*(partial(make, entity) for entity in entities.values() for make in steps), *makers]


@dataclass(frozen=True)
class _Compiler:
    datasets: Datasets
    ontology: Ontology
    units: Units
    _mappings: dict[str, dict[str, Mapping]] = field(default_factory=dict)
    _records: dict[str, RecordStep] = field(default_factory=dict)

    def assign(self, mapping: Mapping, held: Sequence[Link]) -> None:
        if mapping.object is not None:
            self.ontology.object_type(mapping.object.partition("@")[0], mapping.at("object"))
        elif link := next((link for link in held if link.link == mapping.link), None):
            what = f"{link.link} is {link.cardinality}, so it has no mappings."
            raise InvalidError(what, mapping.at("link"), f"Map the reference {link.via} instead.")
        elif mapping.table not in self.ontology.entities and not self.datasets.names.is_broken(mapping.table):
            links = (link.link for link in self.datasets.declared.links)
            raise InvalidError(
                f'There is no link "{mapping.link}".', mapping.at("link"), suggest(mapping.link or "", links)
            )
        first = self._mappings.setdefault(mapping.table, {}).setdefault(mapping.mapping, mapping)
        if first is not mapping:
            what = f"{first.at('mapping')} already declares the mapping {mapping.mapping} of {mapping.table}."
            raise InvalidError(what, mapping.at("mapping"), "Rename one of them.")

    def record_step(self, entity: Entity) -> Step:
        datasets, findings, name = self.datasets, self.datasets.findings, records_table(entity.name)
        errors, mappings = len(findings.errors), self._mappings.get(entity.table, {})
        datasets.reads[entity.table], datasets.reads[name] = {name: entity.place}, {}
        if entity.table not in self.ontology.versions:
            raise BrokenError
        mappers = list(self._mappers(entity, name, [mappings[each] for each in sorted(mappings)]))
        whole = len(mappers) == len(mappings) and not datasets.names.is_broken(entity.table)
        if whole and len(findings.errors) == errors:
            vet_sources(entity, mappers, datasets)
        model = ModelCompiler(datasets, self.ontology, self.units, entity).compile(mappers)
        identity = None
        if entity.identity and whole:
            identity = compile_identity(datasets, entity.identity, model, datasets.reads[name])
        if not whole or len(findings.errors) > errors:
            raise BrokenError
        migrations = [each for each in datasets.declared.migrations if each.migration == entity.name]
        step = self._records[entity.table] = RecordStep(
            name=name,
            place=entity.place,
            inputs=tuple(datasets.reads[name]),
            model=model,
            migration=max(migrations, key=lambda each: each.to).at() if migrations else None,
            mappers=tuple(mappers),
            identity=identity,
        )
        return step

    def _mappers(self, entity: Entity, step: str, mappings: Sequence[Mapping]) -> Iterator[Mapper]:
        for mapping in mappings:
            reads = None
            with self.datasets.findings.gathering():
                reads = self.datasets.names.resolve(mapping.reads, mapping.at("reads"))
                self.datasets.reads[step].setdefault(reads, mapping.at("reads"))
            with self.datasets.findings.gathering():
                compiler = MappingCompiler(self.datasets, self.units, entity, mapping, self._versions(entity, mapping))
                mapper = compiler.compile(reads or mapping.reads)
                yield from [mapper] if reads else []

    def _versions(self, entity: Entity, mapping: Mapping) -> list[Version]:
        """From the one that a mapping gives, on to the present one."""
        versions, namespace = self.ontology.versions[entity.table], entity.table.partition(".")[0]
        if "@" not in mapping.fed:
            return versions[-1:]
        place = mapping.at(namespace.removesuffix("s"))
        _, version = self.ontology.version(mapping.fed, place, f"the mapping {mapping.mapping}", namespace)
        return versions[version.number - 1 :]

    def object_step(self, entity: Entity) -> Step:
        if (records := self._records.get(entity.table)) is None:
            raise BrokenError
        model, reads = records.model, self.datasets.reads[entity.table]
        reads |= dict.fromkeys([*records.tables, *model.lookups], entity.place)
        return ObjectStep(
            name=entity.table,
            place=entity.place,
            inputs=tuple(reads),
            spec=DatasetSpec(description=entity.spec.description),
            expectations=object_checks(entity, model, records.mappers),
            model=model,
        )

    def version_step(self, entity: Entity, number: int) -> Step:
        if (records := self._records.get(entity.table)) is None:
            raise BrokenError
        name, spec = version_table(entity.table, number), DatasetSpec(description=f"Version {number} of {entity.name}.")
        inputs = self.datasets.inputs(name, {entity.table: entity.place})
        query = older(records.model, f"FROM {table_ident(entity.table)}", number)
        columns = records.model.versions[number - 1].columns
        return VersionStep(name=name, place=entity.place, inputs=inputs, spec=spec, query=query, columns=columns)

    def link_step(self, link: Link, via: Via) -> Step:
        name, place = f"links.{link.link}", link.at("link")
        inputs = self.datasets.inputs(name, {via.table: link.at("via")})
        return LinkStep(name=name, place=place, inputs=inputs, spec=DatasetSpec(description=link.description), via=via)
