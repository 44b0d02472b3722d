"""A type's versions: its forms from the lock file, joined by its migrations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from textwrap import indent

from forge_dagster.config.yaml import as_yaml
from forge_dagster.core.errors import Diagnostics, InvalidError, Location
from forge_dagster.core.table_names import TableName, version_table
from forge_dagster.core.tables import InferredSchema
from forge_dagster.core.wording import format_list, suggest
from forge_dagster.ontology.compiler.context import OntologyContext
from forge_dagster.ontology.compiler.declared_types import DeclaredType, Ontology, validate_key
from forge_dagster.ontology.compiler.properties import compile_property
from forge_dagster.ontology.model import Formula, TypeVersion
from forge_dagster.ontology.values.units import UnitConverter
from forge_dagster.ontology.versions.breaking_changes import draft_migration, find_breaking_changes
from forge_dagster.ontology.versions.lock import VersionLock, parse_definition
from forge_dagster.ontology.versions.spec import Migration, TypeDefinition
from forge_dagster.pipeline.table_registry import AlreadyReportedError
from forge_dagster.sql.column_lineage.queries import columns_used
from forge_dagster.sql.expression import Expression
from forge_dagster.sql.statement import PARAMETERS_FILE

#: Tells the forms that production has built of a table, from version 1.
BuiltDefinitions = Callable[[str], list[str]]


def compile_formula(
    context: OntologyContext,
    text: str | None,
    location: Location,
    owner: str,
    columns: Mapping[str, str],
    parameters: Mapping[str, object] | None = None,
    condition: bool = False,
) -> Formula:
    """SQL in a YAML file over the properties of `owner`. Nothing at all stands for NULL."""
    engine, given = context.engine, {**context.parameters, **(parameters or {})}
    expression = Expression.parse(
        engine, "NULL" if text is None else text, location, given, "The action" if parameters else PARAMETERS_FILE
    )
    expression.validate_against(engine, owner, InferredSchema(columns), condition)
    return Formula(sql=expression.sql, uses=columns_used(engine, expression.sql, columns))


def compile_versions(
    context: OntologyContext, ontology: Ontology, units: UnitConverter, lock: VersionLock, built: BuiltDefinitions
) -> None:
    """Settle each entity's forms in the lock, note its versions in the ontology, and claim their names."""
    names, diagnostics, migrations = context.names, context.diagnostics, context.declared.migrations
    known = [entity.name for entity in ontology.types.values()]
    for each in (each for each in migrations if each.migration not in known):
        if not any(names.is_broken(f"{namespace}.{each.migration}") for namespace in ("objects", "links")):
            diagnostics.error(
                f'There is no type "{each.migration}".', each.at("migration"), suggest(each.migration, known)
            )
    for table, entity in ontology.types.items():
        own = [each for each in migrations if each.migration == entity.name]
        with diagnostics.collect():
            newest = max((each.to for each in own), default=0)
            forms = lock.record_definition(
                entity.name, _form(entity, ontology), list(map(parse_definition, built(table))), newest
            )
            ontology.versions[table] = VersionCompiler(context, units, entity, forms, own).compile()
        if table not in ontology.versions:
            names.broken.add(table)
        for version in ontology.versions.get(table, ()):
            names.register(f"{entity.name}@{version.number}", entity.location, TableName.parse(table).namespace)
            if not version.readable:
                names.retired[version_table(table, version.number).lower()] = []


def validate_retired_versions(context: OntologyContext, ontology: Ontology) -> None:
    """Once all names are resolved."""
    for table, versions in ontology.versions.items():
        entity = ontology.types[table]
        for version in versions:
            if users := context.names.retired.get(version_table(table, version.number).lower()):
                location, hint = entity.spec.at("retired"), "Move these to a newer version first."
                if version.number not in entity.spec.retired:
                    last = max(
                        each.number for each in versions if not each.readable and each.number not in entity.spec.retired
                    )
                    location = next(
                        m for m in context.declared.migrations if m.migration == entity.name and m.to > last
                    ).at()
                    hint = "Move these to a newer version, or keep it readable with backward in this migration."
                message = f"{entity.name}@{version.number} cannot be retired. It is named by: {', '.join(users)}."
                context.diagnostics.error(message, location, hint)


def _form(entity: DeclaredType, ontology: Ontology) -> TypeDefinition:
    vetted = Diagnostics()
    validate_key(entity, vetted)
    vetted.raise_if_errors()
    references = {name: spec.to for name, spec in entity.properties.items() if spec.to}
    targets = {name: ontology.target_key(to, entity.at(name, "to")).model_dump() for name, to in references.items()}
    written = {key: value for key, value in entity.spec.written.items() if key in TypeDefinition.model_fields}
    return parse_definition(as_yaml({**written, **({"targets": targets} if targets else {})}))


@dataclass(frozen=True)
class VersionCompiler:
    """`forms` are the type's, from version 1 to the present one."""

    context: OntologyContext
    units: UnitConverter
    entity: DeclaredType
    forms: Sequence[TypeDefinition]
    migrations: Sequence[Migration]

    def compile(self) -> list[TypeVersion]:
        diagnostics, name, present = self.context.diagnostics, self.entity.name, len(self.forms)
        errors = len(diagnostics.errors)
        by_number: dict[int, Migration] = {}
        for each in self.migrations:
            if (first := by_number.setdefault(each.to, each)) is not each:
                diagnostics.error(
                    f"{first.at()} also migrates {name} to {each.to}.", each.at("to"), "Keep one of them."
                )
            elif each.to > present:
                hint = f"Write to: {present}." if present > 1 and present not in by_number else "Change the type first."
                diagnostics.error(
                    f"{name} is at version {present}, so there is none to migrate to.", each.at("to"), hint
                )
        for number in (each for each in self.entity.spec.retired if not 0 < each < present):
            message = f"{name} is at version {present}, so it has no old version {number} to retire."
            diagnostics.error(message, self.entity.spec.at("retired"), "Remove it here.")
        versions = [self._version(number, form) for number, form in enumerate(self.forms, 1)]
        reachable = True
        for number in reversed(range(1, present)):
            with diagnostics.collect():
                old = self._joined(versions[number - 1], versions[number], by_number.get(number + 1), reachable)
                reachable = old.readable
                versions[number - 1] = old.model_copy(update={"readable": reachable and not self._is_retired(number)})
        if len(diagnostics.errors) > errors:
            raise AlreadyReportedError
        return versions

    def _is_retired(self, number: int) -> bool:
        return number in self.entity.spec.retired

    @staticmethod
    def _version(number: int, form: TypeDefinition) -> TypeVersion:
        slots = (compile_property(name, spec, form.targets.get(name)) for name, spec in form.all_properties.items())
        return TypeVersion(number=number, form=as_yaml(form.written), keys=form.keys, slots=tuple(slots))

    def _joined(self, old: TypeVersion, new: TypeVersion, migration: Migration | None, reachable: bool) -> TypeVersion:
        """The old version with the ways to and from the new one, and whether the way back is whole."""
        name, forms = self.entity.name, self.forms[old.number - 1 : new.number]
        found = find_breaking_changes(forms[0], forms[1], self.units)
        if migration is None:
            if found and not self.context.names.is_broken(self.entity.table):
                reasons = "; ".join(dict.fromkeys(each.description for each in found))
                first = found[0].property
                location = self.entity.at(first) if first in self.entity.properties else self.entity.location
                start = indent(draft_migration(name, new.number, forms[0], forms[1], found).rstrip(), "    ")
                hint = f"Add one under ontology/. This is a start:\n\n{start}\n"
                raise InvalidError(f"Version {new.number} of {name} needs a migration: {reasons}.", location, hint)
            return old.model_copy(update={"readable": reachable})
        stored = [{prop.name: prop.type for prop in each.stored_properties} for each in (old, new)]
        forward = self._formulas(migration, "forward", old, stored[0], new, stored[1])
        backward = self._formulas(migration, "backward", new, new.columns, old, old.columns)
        if missing := [each for each in found if each.forward and each.property not in migration.forward]:
            message = f"forward does not give {missing[0].property}, but {missing[0].description}."
            raise InvalidError(
                message, migration.at("forward"), f"Add it, as in {missing[0].property}: {missing[0].forward}."
            )
        lost = list(
            dict.fromkeys(e.property for e in found if e.backward and e.property not in (migration.backward or ()))
        )
        if lost and migration.backward:
            hint = f"Add it, or remove backward to retire {name}@{old.number}."
            raise InvalidError(f"backward does not give {format_list(lost)}.", migration.at("backward"), hint)
        ways = {"migrates": True, "forward": forward, "backward": backward, "readable": reachable and not lost}
        return old.model_copy(update=ways)

    def _formulas(
        self,
        migration: Migration,
        way: str,
        source: TypeVersion,
        columns: Mapping[str, str],
        result: TypeVersion,
        allowed: Mapping[str, str],
    ) -> dict[str, Formula]:
        formulas = {}
        for name, text in (getattr(migration, way) or {}).items():
            location, own, other = (
                migration.at(way, name),
                *(f"{self.entity.name}@{v.number}" for v in (result, source)),
            )
            with self.context.diagnostics.collect():
                if name in result.columns and name not in allowed:
                    raise InvalidError(f"{name} is derived in {own}.", location, "Remove it here.")
                if name not in allowed:
                    raise InvalidError(f'{own} has no property "{name}".', location, suggest(name, allowed))
                formulas[name] = compile_formula(self.context, text, location, other, source.columns)
                for used in (each for each in formulas[name].uses if each not in columns):
                    raise InvalidError(
                        f"{used} is derived, so no record has it.", location, "Use what it is made from."
                    )
        return formulas
