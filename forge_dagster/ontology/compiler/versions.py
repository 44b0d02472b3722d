"""Compiles the versions of each type: its definitions from the lock file, and the migrations between them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from textwrap import indent
from typing import Literal

from forge_dagster.config.yaml import as_yaml
from forge_dagster.core.errors import ErrorCode, InvalidError, Location
from forge_dagster.core.table_names import Namespace, version_table
from forge_dagster.core.wording import format_list, suggest
from forge_dagster.ontology.compiler.context import OntologyContext
from forge_dagster.ontology.compiler.declared_types import DeclaredType, Ontology
from forge_dagster.ontology.compiler.formulas import compile_formula, fit_formula
from forge_dagster.ontology.compiler.properties import compile_property, unknown_property_error
from forge_dagster.ontology.model import Formula, TypeVersion
from forge_dagster.ontology.values.units import UnitConverter
from forge_dagster.ontology.versions.breaking_changes import BreakingChange, draft_migration, find_breaking_changes
from forge_dagster.ontology.versions.lock import VersionLock, parse_definition
from forge_dagster.ontology.versions.spec import Migration, TypeDefinition
from forge_dagster.pipeline.table_registry import AlreadyReportedError

#: Given a type's table, returns the YAML of each definition that production has built, from version 1.
BuiltDefinitions = Callable[[str], list[str]]


def compile_versions(
    context: OntologyContext, ontology: Ontology, units: UnitConverter, lock: VersionLock, built: BuiltDefinitions
) -> None:
    """Record each type's definition in the lock, fill `ontology.versions`, and register a name for each version."""
    names = context.names
    _validate_migrated_types(context, ontology)
    for table, declared in ontology.types.items():
        migrations = context.declared.migrations_of(declared.name)
        with context.diagnostics.collect():
            definitions = lock.record_definition(
                declared.name,
                _current_definition(declared, ontology),
                built=[parse_definition(text) for text in built(table)],
                migrated_to=max((migration.to for migration in migrations), default=0),
            )
            ontology.versions[table] = _VersionCompiler(context, units, declared, definitions, migrations).compile()
        if table not in ontology.versions:
            names.broken.add(table)
        for version in ontology.versions.get(table, ()):
            names.register(f"{declared.name}@{version.number}", declared.location, declared.namespace)
            if not version.readable:
                names.retired[version_table(table, version.number).lower()] = []


def validate_retired_versions(context: OntologyContext, ontology: Ontology) -> None:
    """Report each version that cannot be read any more but is still in use. Call it once all names are resolved."""
    for table, versions in ontology.versions.items():
        declared = ontology.types[table]
        for version in versions:
            users = context.names.retired.get(version_table(table, version.number).lower())
            if not users:
                continue
            if version.number in declared.spec.retired:
                location = declared.spec.at("retired")
                hint = "Move these to a newer version first."
            else:
                location = _locate_one_way_migration(context, declared, versions)
                hint = "Move these to a newer version, or keep it readable with backward in this migration."
            context.diagnostics.error(
                f"{declared.name}@{version.number} cannot be retired. It is named by: {', '.join(users)}.",
                location,
                hint,
                code=ErrorCode.BREAKING_CHANGE,
                fields={"type": declared.name, "version": version.number},
            )


def _locate_one_way_migration(
    context: OntologyContext, declared: DeclaredType, versions: Sequence[TypeVersion]
) -> Location:
    """Return where the migration is whose lack of `backward` makes the versions before it unreadable."""
    cut_off = [
        version.number for version in versions if not version.readable and version.number not in declared.spec.retired
    ]
    migrations = context.declared.migrations_of(declared.name)
    return next(migration for migration in migrations if migration.to > max(cut_off)).at()


def _validate_migrated_types(context: OntologyContext, ontology: Ontology) -> None:
    """Report each migration of a type that does not exist."""
    known = [declared.name for declared in ontology.types.values()]
    for migration in context.declared.migrations:
        name = migration.migration
        tables = Namespace.OBJECTS.table(name), Namespace.LINKS.table(name)
        if name not in known and not any(map(context.names.is_broken, tables)):
            context.diagnostics.error(
                f'There is no type "{name}".',
                migration.at("migration"),
                suggest(name, known),
                code=ErrorCode.UNKNOWN_NAME,
                fields={"type": name},
            )


def _current_definition(declared: DeclaredType, ontology: Ontology) -> TypeDefinition:
    """Return the entry for the lock file: the type in the user's own words, and the keys of its references' targets."""
    declared.validate_key()
    document = {key: value for key, value in declared.spec.written.items() if key in TypeDefinition.model_fields}
    targets = {
        name: ontology.target_key(spec.to, declared.at(name, "to")).model_dump()
        for name, spec in declared.properties.items()
        if spec.to
    }
    if targets:
        document["targets"] = targets
    return parse_definition(as_yaml(document))


def _compile_definition(number: int, definition: TypeDefinition) -> TypeVersion:
    properties = tuple(
        compile_property(name, spec, definition.targets.get(name)) for name, spec in definition.all_properties.items()
    )
    return TypeVersion(number=number, form=as_yaml(definition.written), keys=definition.keys, slots=properties)


@dataclass(frozen=True)
class _VersionCompiler:
    """Compiles the versions of one type."""

    context: OntologyContext
    units: UnitConverter
    declared: DeclaredType
    #: From version 1 to the current one.
    definitions: Sequence[TypeDefinition]
    migrations: Sequence[Migration]

    def compile(self) -> list[TypeVersion]:
        diagnostics = self.context.diagnostics
        errors_before = len(diagnostics.errors)
        migrations = self._migrations_by_target()
        self._validate_retired_numbers()
        versions = [_compile_definition(number, definition) for number, definition in enumerate(self.definitions, 1)]
        # Go back from the current version. One can be read as long as every step back to it is possible.
        is_reachable = True
        for number in reversed(range(1, len(versions))):
            with diagnostics.collect():
                old = self._connect(versions[number - 1], versions[number], migrations.get(number + 1))
                is_reachable = is_reachable and old.readable
                is_readable = is_reachable and number not in self.declared.spec.retired
                versions[number - 1] = old.model_copy(update={"readable": is_readable})
        if len(diagnostics.errors) > errors_before:
            raise AlreadyReportedError
        return versions

    def _migrations_by_target(self) -> dict[int, Migration]:
        """Return the migrations by the version that they lead to. Report a second one, and one to no version."""
        name, current = self.declared.name, len(self.definitions)
        by_target: dict[int, Migration] = {}
        for migration in self.migrations:
            first = by_target.setdefault(migration.to, migration)
            if first is not migration:
                message = f"{first.at()} also migrates {name} to {migration.to}."
                self.context.diagnostics.error(message, migration.at("to"), "Keep one of them.")
            elif migration.to > current:
                message = f"{name} is at version {current}, so there is none to migrate to."
                hint = f"Write to: {current}." if current > 1 and current not in by_target else "Change the type first."
                self.context.diagnostics.error(message, migration.at("to"), hint)
        return by_target

    def _validate_retired_numbers(self) -> None:
        spec, current = self.declared.spec, len(self.definitions)
        for number in spec.retired:
            if not 0 < number < current:
                message = f"{self.declared.name} is at version {current}, so it has no old version {number} to retire."
                self.context.diagnostics.error(message, spec.at("retired"), "Remove it here.")

    def _connect(self, old: TypeVersion, new: TypeVersion, migration: Migration | None) -> TypeVersion:
        """Return the old version with its migration's formulas. It is `readable` if the new one can be turned back."""
        name = self.declared.name
        changes = find_breaking_changes(self.definitions[old.number - 1], self.definitions[new.number - 1], self.units)
        if migration is None:
            # If a document about this type could not be read, that may have been the migration.
            if changes and not self.context.names.is_broken(self.declared.table):
                raise self._missing_migration_error(new.number, changes)
            return old

        forward = self._compile_formulas(migration, "forward", source=old, result=new)
        backward = self._compile_formulas(migration, "backward", source=new, result=old)
        for change in changes:
            if change.forward and change.property not in migration.forward:
                raise InvalidError(
                    f"forward does not give {change.property}, but {change.description}.",
                    migration.at("forward"),
                    f"Add it, as in {change.property}: {change.forward}.",
                    code=ErrorCode.BREAKING_CHANGE,
                    fields={"type": name, "version": new.number, "property": change.property},
                )
        need_backward = dict.fromkeys(change.property for change in changes if change.backward)
        lost = [property_name for property_name in need_backward if property_name not in (migration.backward or ())]
        if lost and migration.backward:
            raise InvalidError(
                f"backward does not give {format_list(lost)}.",
                migration.at("backward"),
                f"Add it, or remove backward to retire {name}@{old.number}.",
                code=ErrorCode.BREAKING_CHANGE,
                fields={"type": name, "version": new.number, "property": lost[0]},
            )
        return old.model_copy(update={"migrates": True, "forward": forward, "backward": backward, "readable": not lost})

    def _missing_migration_error(self, number: int, changes: list[BreakingChange]) -> InvalidError:
        """Return the error that lists the breaking changes of a version, with a draft of its migration."""
        declared = self.declared
        descriptions = "; ".join(dict.fromkeys(change.description for change in changes))
        first = changes[0].property
        old, new = self.definitions[number - 2], self.definitions[number - 1]
        draft = indent(draft_migration(declared.name, number, old, new, changes).rstrip(), "    ")
        return InvalidError(
            f"Version {number} of {declared.name} needs a migration: {descriptions}.",
            declared.at(first) if first in declared.properties else declared.location,
            f"Add one under ontology/. This is a start:\n\n{draft}\n",
            code=ErrorCode.BREAKING_CHANGE,
            fields={"type": declared.name, "version": number, "property": first},
        )

    def _compile_formulas(
        self, migration: Migration, direction: Literal["forward", "backward"], source: TypeVersion, result: TypeVersion
    ) -> dict[str, Formula]:
        """Compile one direction of a migration, and report each invalid formula.

        `forward` runs on records, which have no derived properties. `backward` runs on objects, which have them.
        """
        texts: Mapping[str, str | None]
        if direction == "forward":
            texts, readable, writable = migration.forward, source.stored_columns, result.stored_columns
        else:
            texts, readable, writable = migration.backward or {}, source.columns, result.columns
        source_name = f"{self.declared.name}@{source.number}"
        result_name = f"{self.declared.name}@{result.number}"
        formulas = {}
        for name, text in texts.items():
            location = migration.at(direction, name)
            with self.context.diagnostics.collect():
                if name not in result.columns:
                    raise unknown_property_error(result_name, name, location, writable)
                if name not in writable:
                    raise InvalidError(f"{name} is derived in {result_name}.", location, "Remove it here.")
                formula = compile_formula(self.context, text, location, source_name, source.columns)
                prop = result.get_property(name)
                formulas[name] = fit_formula(self.context.engine, formula, source.columns, prop, location)
                for used in formulas[name].uses:
                    if used not in readable:
                        message = f"{used} is derived, so no record has it."
                        raise InvalidError(message, location, "Use what it is made from.")
        return formulas
