"""Turns the declared object types, links and mappings into steps."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from forge_dagster.core.errors import ErrorCode, InvalidError
from forge_dagster.core.quoting import table_ident
from forge_dagster.core.table_names import Namespace, version_table
from forge_dagster.core.wording import suggest
from forge_dagster.ontology.compiler.context import OntologyContext
from forge_dagster.ontology.compiler.coverage import validate_mapping_coverage
from forge_dagster.ontology.compiler.declared_types import DeclaredType, Ontology
from forge_dagster.ontology.compiler.mappings import MappingCompiler
from forge_dagster.ontology.compiler.models import ModelCompiler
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
    """Register the tables of all types, links and versions, and return a factory for each of their steps.

    The factories must be called in their order, since a type's other steps use the model that its record step compiles.
    """
    declared, diagnostics = context.declared, context.diagnostics
    types, reference_links = _register_types(context)
    ontology = Ontology(context.names, types)
    compile_versions(context, ontology, units, lock, built)
    compiler = _StepCompiler(context, ontology, units)

    factories: list[StepFactory] = []
    for declared_type in types.values():
        factories += [partial(compiler.record_step, declared_type), partial(compiler.object_step, declared_type)]
    for link in reference_links:
        with diagnostics.collect():
            factories.append(partial(compiler.link_step, link, ontology.compile_reference_link(link)))
    for table, versions in ontology.versions.items():
        readable = [version.number for version in versions if version.readable]
        factories += [partial(compiler.version_step, types[table], number) for number in readable]

    for mapping in declared.mappings:
        with diagnostics.collect():
            compiler.add_mapping(mapping, reference_links)
    matched = [spec.object for spec in declared.types if spec.identity and spec.identity.match]
    validate_weight_files(declared.weights, matched, context)
    return ontology, factories


def _register_types(context: OntologyContext) -> tuple[dict[str, DeclaredType], list[Link]]:
    """Register every name. Return the types that have records, by table, and the links that a reference stores."""
    types: dict[str, DeclaredType] = {}
    reference_links = []
    specs: list[ObjectType | Link] = [*context.declared.types, *context.declared.links]
    for spec in specs:
        declared = DeclaredType(spec)
        name, location = declared.name, declared.location
        with context.diagnostics.collect():
            if "@" in name:
                raise InvalidError(f'"{name}" cannot be a name.', location, "Remove the @. FORGE counts the versions.")
            context.names.register(name, location, declared.namespace)
            if isinstance(spec, Link) and spec.via is not None:
                reference_links.append(spec)
            elif declared.is_link and any(other.name.lower() == name.lower() for other in types.values()):
                # Both would have the table records.NAME.
                message = f"An object type is named {name} too."
                raise InvalidError(
                    message, location, "Rename one of them.", code=ErrorCode.DUPLICATE_NAME, fields={"type": name}
                )
            else:
                types[declared.table] = declared
    return types, reference_links


@dataclass(frozen=True)
class _StepCompiler:
    """Has a factory method for each kind of step."""

    context: OntologyContext
    ontology: Ontology
    units: UnitConverter
    #: By the table that they feed, and then by name.
    _mappings: dict[str, dict[str, MappingSpec]] = field(default_factory=dict)
    #: The valid record steps so far, by their type's table.
    _record_steps: dict[str, RecordStep] = field(default_factory=dict)

    def add_mapping(self, mapping: MappingSpec, reference_links: Sequence[Link]) -> None:
        """File a mapping under the type that it feeds. Raise if there is no such type, or the name is taken."""
        if mapping.object is not None:
            self.ontology.object_type(mapping.object.partition("@")[0], mapping.at("object"))
        elif link := next((link for link in reference_links if link.link == mapping.link), None):
            message = f"{link.link} is {link.cardinality}, so it has no mappings."
            raise InvalidError(message, mapping.at("link"), f"Map the reference {link.via} instead.")
        elif mapping.table not in self.ontology.types and not self.context.names.is_broken(mapping.table):
            raise InvalidError(
                f'There is no link "{mapping.link}".',
                mapping.at("link"),
                suggest(mapping.target_name, (link.link for link in self.context.declared.links)),
                code=ErrorCode.UNKNOWN_NAME,
                fields={"link": mapping.target_name},
            )
        first = self._mappings.setdefault(mapping.table, {}).setdefault(mapping.mapping, mapping)
        if first is not mapping:
            raise InvalidError(
                f"{first.at('mapping')} already declares the mapping {mapping.mapping} of {mapping.table}.",
                mapping.at("mapping"),
                "Rename one of them.",
                code=ErrorCode.DUPLICATE_NAME,
                fields={"mapping": mapping.mapping},
            )

    def record_step(self, declared: DeclaredType) -> Step:
        """Compile a type with its mappings. It goes on after a mistake where it can, to report the others too."""
        context, diagnostics = self.context, self.context.diagnostics
        name = records_table(declared.name)
        context.reads[declared.table] = {name: declared.location}
        context.reads[name] = {}
        if declared.table not in self.ontology.versions:
            raise AlreadyReportedError

        errors_before = len(diagnostics.errors)
        specs = self._mappings.get(declared.table, {})
        compiled = [self._compile_mapping(declared, specs[mapping_name]) for mapping_name in sorted(specs)]
        mappings = [mapping for mapping in compiled if mapping]
        has_all_mappings = len(mappings) == len(specs) and not context.names.is_broken(declared.table)
        if has_all_mappings and len(diagnostics.errors) == errors_before:
            validate_mapping_coverage(declared, mappings, context)
        model = ModelCompiler(context, self.ontology, self.units, declared).compile(mappings)
        identity = None
        if declared.identity and has_all_mappings:
            identity = compile_identity(context, declared.identity, model, context.reads[name])
        if not has_all_mappings or len(diagnostics.errors) > errors_before:
            raise AlreadyReportedError

        migrations = context.declared.migrations_of(declared.name)
        step = RecordStep(
            name=name,
            location=declared.location,
            inputs=tuple(context.reads[name]),
            model=model,
            migration=max(migrations, key=lambda migration: migration.to).at() if migrations else None,
            mappings=tuple(mappings),
            identity=identity,
        )
        self._record_steps[declared.table] = step
        return step

    def _compile_mapping(self, declared: DeclaredType, spec: MappingSpec) -> ParsedMapping | None:
        """Return the mapping, or None after reporting why not. Its fields are checked even if `reads` is wrong."""
        context = self.context
        dataset, mapping = None, None
        with context.diagnostics.collect():
            dataset = context.names.resolve(spec.reads, spec.at("reads"))
            context.reads[records_table(declared.name)].setdefault(dataset, spec.at("reads"))
        with context.diagnostics.collect():
            compiler = MappingCompiler(context, self.units, declared, spec, self._versions_for(declared, spec))
            mapping = compiler.compile(dataset or spec.reads)
        return mapping if dataset else None

    def _versions_for(self, declared: DeclaredType, spec: MappingSpec) -> list[TypeVersion]:
        """Return the versions from the one that a mapping gives to the current one."""
        versions = self.ontology.versions[declared.table]
        if "@" not in spec.target_name:
            return versions[-1:]
        _, version = self.ontology.resolve_version(
            spec.target_name, spec.at(declared.keyword), f"the mapping {spec.mapping}", declared.namespace
        )
        return versions[version.number - 1 :]

    def _record_step_of(self, declared: DeclaredType) -> RecordStep:
        if declared.table not in self._record_steps:
            raise AlreadyReportedError
        return self._record_steps[declared.table]

    def object_step(self, declared: DeclaredType) -> Step:
        records = self._record_step_of(declared)
        reads = self.context.reads[declared.table]
        reads.update(dict.fromkeys([*records.tables, *records.model.lookup_tables], declared.location))
        return ObjectStep(
            name=declared.table,
            location=declared.location,
            inputs=tuple(reads),
            spec=DatasetSpec(description=declared.spec.description),
            expectations=object_checks(declared, records.model, records.mappings),
            model=records.model,
            property_descriptions={name: spec.description for name, spec in declared.spec.properties.items()},
        )

    def version_step(self, declared: DeclaredType, number: int) -> Step:
        model = self._record_step_of(declared).model
        name = version_table(declared.table, number)
        return VersionStep(
            name=name,
            location=declared.location,
            inputs=self.context.resolve_inputs(name, {declared.table: declared.location}),
            spec=DatasetSpec(description=f"Version {number} of {declared.name}."),
            query=downgrade_sql(model, f"FROM {table_ident(declared.table)}", number),
            columns=model.versions[number - 1].columns,
        )

    def link_step(self, link: Link, via: ReferenceLink) -> Step:
        name = Namespace.LINKS.table(link.link)
        return LinkStep(
            name=name,
            location=link.at("link"),
            inputs=self.context.resolve_inputs(name, {via.table: link.at("via")}),
            spec=DatasetSpec(description=link.description),
            via=via,
        )
