"""Turns object types, links and mappings into steps and their checks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from forge_dagster.core.errors import InvalidError
from forge_dagster.core.quoting import table_ident
from forge_dagster.core.table_names import Namespace, version_table
from forge_dagster.core.wording import suggest
from forge_dagster.ontology.compiler.context import OntologyContext
from forge_dagster.ontology.compiler.declared_types import DeclaredType, Ontology
from forge_dagster.ontology.compiler.mappings import MappingCompiler
from forge_dagster.ontology.compiler.models import ModelCompiler, validate_mapping_coverage
from forge_dagster.ontology.compiler.object_checks import object_checks
from forge_dagster.ontology.compiler.versions import BuiltDefinitions, compile_versions
from forge_dagster.ontology.links import ReferenceLink
from forge_dagster.ontology.matching.compiler import compile_identity, validate_weight_files
from forge_dagster.ontology.model import TypeVersion, records_table
from forge_dagster.ontology.objects.step import ObjectStep
from forge_dagster.ontology.projection_steps import LinkStep, VersionStep
from forge_dagster.ontology.records.parsed_mapping import ParsedMapping
from forge_dagster.ontology.records.step import RecordStep
from forge_dagster.ontology.spec import Link, MappingSpec, ObjectType
from forge_dagster.ontology.values.units import UnitConverter
from forge_dagster.ontology.versions.lock import VersionLock
from forge_dagster.ontology.versions.record_migration import downgrade_sql
from forge_dagster.pipeline.compile_context import StepFactory
from forge_dagster.pipeline.dataset_spec import DatasetSpec
from forge_dagster.pipeline.step import Step
from forge_dagster.pipeline.table_registry import AlreadyReportedError


def compile_ontology(
    context: OntologyContext, units: UnitConverter, lock: VersionLock, built: BuiltDefinitions
) -> tuple[Ontology, list[StepFactory]]:
    declared, names, diagnostics = context.declared, context.names, context.diagnostics
    entities: dict[str, DeclaredType] = {}
    held: list[Link] = []
    specs: list[ObjectType | Link] = [*declared.types, *declared.links]
    for spec in specs:
        with diagnostics.collect():
            entity = DeclaredType(spec)
            if "@" in entity.name:
                raise InvalidError(f'"{entity.name}" cannot be a name.', entity.location, "FORGE counts the versions.")
            names.register(entity.name, entity.location, Namespace.LINKS if entity.is_link else Namespace.OBJECTS)
            if isinstance(spec, Link) and spec.via is not None:
                held.append(spec)
            elif entity.is_link and any(other.name.lower() == entity.name.lower() for other in entities.values()):
                raise InvalidError(
                    f"An object type is named {entity.name} too.", entity.location, "Rename one of them."
                )
            else:
                entities[entity.table] = entity
    compiler = _Compiler(context, Ontology(names, entities), units)
    compile_versions(context, compiler.ontology, units, lock, built)
    makers: list[StepFactory] = []
    for link in held:
        with diagnostics.collect():
            makers.append(partial(compiler.link_step, link, compiler.ontology.compile_reference_link(link)))
    for mapping in declared.mappings:
        with diagnostics.collect():
            compiler.assign(mapping, held)
    validate_weight_files(
        declared.weights, [each.object for each in declared.types if each.identity and each.identity.match], context
    )
    steps = (compiler.record_step, compiler.object_step)
    for table, versions in compiler.ontology.versions.items():
        makers += [partial(compiler.version_step, entities[table], each.number) for each in versions if each.readable]
    return compiler.ontology, [*(partial(make, entity) for entity in entities.values() for make in steps), *makers]


@dataclass(frozen=True)
class _Compiler:
    context: OntologyContext
    ontology: Ontology
    units: UnitConverter
    _mappings: dict[str, dict[str, MappingSpec]] = field(default_factory=dict)
    _records: dict[str, RecordStep] = field(default_factory=dict)

    def assign(self, mapping: MappingSpec, held: Sequence[Link]) -> None:
        if mapping.object is not None:
            self.ontology.object_type(mapping.object.partition("@")[0], mapping.at("object"))
        elif link := next((link for link in held if link.link == mapping.link), None):
            message = f"{link.link} is {link.cardinality}, so it has no mappings."
            raise InvalidError(message, mapping.at("link"), f"Map the reference {link.via} instead.")
        elif mapping.table not in self.ontology.types and not self.context.names.is_broken(mapping.table):
            links = (link.link for link in self.context.declared.links)
            raise InvalidError(
                f'There is no link "{mapping.link}".', mapping.at("link"), suggest(mapping.link or "", links)
            )
        first = self._mappings.setdefault(mapping.table, {}).setdefault(mapping.mapping, mapping)
        if first is not mapping:
            message = f"{first.at('mapping')} already declares the mapping {mapping.mapping} of {mapping.table}."
            raise InvalidError(message, mapping.at("mapping"), "Rename one of them.")

    def record_step(self, entity: DeclaredType) -> Step:
        context, diagnostics, name = self.context, self.context.diagnostics, records_table(entity.name)
        errors, mappings = len(diagnostics.errors), self._mappings.get(entity.table, {})
        context.reads[entity.table], context.reads[name] = {name: entity.location}, {}
        if entity.table not in self.ontology.versions:
            raise AlreadyReportedError
        mappers = list(self._mappers(entity, name, [mappings[each] for each in sorted(mappings)]))
        whole = len(mappers) == len(mappings) and not context.names.is_broken(entity.table)
        if whole and len(diagnostics.errors) == errors:
            validate_mapping_coverage(entity, mappers, context)
        model = ModelCompiler(context, self.ontology, self.units, entity).compile(mappers)
        identity = None
        if entity.identity and whole:
            identity = compile_identity(context, entity.identity, model, context.reads[name])
        if not whole or len(diagnostics.errors) > errors:
            raise AlreadyReportedError
        migrations = [each for each in context.declared.migrations if each.migration == entity.name]
        step = self._records[entity.table] = RecordStep(
            name=name,
            location=entity.location,
            inputs=tuple(context.reads[name]),
            model=model,
            migration=max(migrations, key=lambda each: each.to).at() if migrations else None,
            mappings=tuple(mappers),
            identity=identity,
        )
        return step

    def _mappers(self, entity: DeclaredType, step: str, mappings: Sequence[MappingSpec]) -> Iterator[ParsedMapping]:
        for mapping in mappings:
            reads = None
            with self.context.diagnostics.collect():
                reads = self.context.names.resolve(mapping.reads, mapping.at("reads"))
                self.context.reads[step].setdefault(reads, mapping.at("reads"))
            with self.context.diagnostics.collect():
                compiler = MappingCompiler(self.context, self.units, entity, mapping, self._versions(entity, mapping))
                mapper = compiler.compile(reads or mapping.reads)
                yield from [mapper] if reads else []

    def _versions(self, entity: DeclaredType, mapping: MappingSpec) -> list[TypeVersion]:
        """From the one that a mapping gives, on to the present one."""
        versions, namespace = self.ontology.versions[entity.table], entity.table.partition(".")[0]
        if "@" not in mapping.target_name:
            return versions[-1:]
        location = mapping.at(namespace.removesuffix("s"))
        _, version = self.ontology.resolve_version(
            mapping.target_name, location, f"the mapping {mapping.mapping}", namespace
        )
        return versions[version.number - 1 :]

    def object_step(self, entity: DeclaredType) -> Step:
        if (records := self._records.get(entity.table)) is None:
            raise AlreadyReportedError
        model, reads = records.model, self.context.reads[entity.table]
        reads |= dict.fromkeys([*records.tables, *model.lookup_tables], entity.location)
        return ObjectStep(
            name=entity.table,
            location=entity.location,
            inputs=tuple(reads),
            spec=DatasetSpec(description=entity.spec.description),
            expectations=object_checks(entity, model, records.mappings),
            model=model,
        )

    def version_step(self, entity: DeclaredType, number: int) -> Step:
        if (records := self._records.get(entity.table)) is None:
            raise AlreadyReportedError
        name, spec = version_table(entity.table, number), DatasetSpec(description=f"Version {number} of {entity.name}.")
        inputs = self.context.resolve_inputs(name, {entity.table: entity.location})
        query = downgrade_sql(records.model, f"FROM {table_ident(entity.table)}", number)
        columns = records.model.versions[number - 1].columns
        return VersionStep(name=name, location=entity.location, inputs=inputs, spec=spec, query=query, columns=columns)

    def link_step(self, link: Link, via: ReferenceLink) -> Step:
        name, location = f"links.{link.link}", link.at("link")
        inputs = self.context.resolve_inputs(name, {via.table: link.at("via")})
        return LinkStep(
            name=name, location=location, inputs=inputs, spec=DatasetSpec(description=link.description), via=via
        )
