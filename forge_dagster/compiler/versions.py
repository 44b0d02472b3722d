"""A type's versions: its forms from the lock file, joined by its migrations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from textwrap import indent

from forge_dagster.compiler.changes import breaks, draft
from forge_dagster.compiler.datasets import Datasets
from forge_dagster.compiler.entities import Entity, Ontology, vet_key
from forge_dagster.compiler.lock import Lock, form_of
from forge_dagster.compiler.names import BrokenError
from forge_dagster.compiler.slots import slot_of
from forge_dagster.errors import Findings, InvalidError, Place, listed, suggest
from forge_dagster.lineage.queries import columns_used
from forge_dagster.loader.yaml import as_yaml
from forge_dagster.ontology.model import Formula, Version
from forge_dagster.ontology.units import Units
from forge_dagster.specs.versions import Form, Migration
from forge_dagster.sql.expression import Expression
from forge_dagster.sql.statement import PARAMETERS
from forge_dagster.tables import Shape, version_table

#: Tells the forms that production has built of a table, from version 1.
Built = Callable[[str], list[str]]


def formula(
    datasets: Datasets,
    text: str | None,
    place: Place,
    owner: str,
    columns: Mapping[str, str],
    parameters: Mapping[str, object] | None = None,
    condition: bool = False,
) -> Formula:
    """SQL in a YAML file over the properties of `owner`. Nothing at all stands for NULL."""
    engine, given = datasets.engine, {**datasets.declared.parameters, **(parameters or {})}
    expression = Expression.parse(
        engine, "NULL" if text is None else text, place, given, "The action" if parameters else PARAMETERS
    )
    expression.check(engine, owner, Shape(columns), condition)
    return Formula(sql=expression.sql, uses=columns_used(engine, expression.sql, columns))


def compile_versions(datasets: Datasets, ontology: Ontology, units: Units, lock: Lock, built: Built) -> None:
    """Settle each entity's forms in the lock, note its versions in the ontology, and claim their names."""
    names, findings, migrations = datasets.names, datasets.findings, datasets.declared.migrations
    known = [entity.name for entity in ontology.entities.values()]
    for each in (each for each in migrations if each.migration not in known):
        if not any(names.is_broken(f"{namespace}.{each.migration}") for namespace in ("objects", "links")):
            findings.error(
                f'There is no type "{each.migration}".', each.at("migration"), suggest(each.migration, known)
            )
    for table, entity in ontology.entities.items():
        own = [each for each in migrations if each.migration == entity.name]
        with findings.gathering():
            newest = max((each.to for each in own), default=0)
            forms = lock.settle(entity.name, _form(entity, ontology), list(map(form_of, built(table))), newest)
            ontology.versions[table] = VersionCompiler(datasets, units, entity, forms, own).compile()
        if table not in ontology.versions:
            names.broken.add(table)
        for version in ontology.versions.get(table, ()):
            names.claim(f"{entity.name}@{version.number}", entity.place, table.partition(".")[0])
            if not version.readable:
                names.retired[version_table(table, version.number).lower()] = []


def refuse_retired(datasets: Datasets, ontology: Ontology) -> None:
    """Once all names are resolved."""
    for table, versions in ontology.versions.items():
        entity = ontology.entities[table]
        for version in versions:
            if users := datasets.names.retired.get(version_table(table, version.number).lower()):
                place, hint = entity.spec.at("retired"), "Move these to a newer version first."
                if version.number not in entity.spec.retired:
                    last = max(
                        each.number for each in versions if not each.readable and each.number not in entity.spec.retired
                    )
                    place = next(
                        m for m in datasets.declared.migrations if m.migration == entity.name and m.to > last
                    ).at()
                    hint = "Move these to a newer version, or keep it readable with backward in this migration."
                what = f"{entity.name}@{version.number} cannot be retired. It is named by: {', '.join(users)}."
                datasets.findings.error(what, place, hint)


def _form(entity: Entity, ontology: Ontology) -> Form:
    vetted = Findings()
    vet_key(entity, vetted)
    vetted.raise_errors()
    references = {name: spec.to for name, spec in entity.properties.items() if spec.to}
    targets = {name: ontology.target_key(to, entity.at(name, "to")).model_dump() for name, to in references.items()}
    written = {key: value for key, value in entity.spec.written.items() if key in Form.model_fields}
    return form_of(as_yaml({**written, **({"targets": targets} if targets else {})}))


@dataclass(frozen=True)
class VersionCompiler:
    """`forms` are the type's, from version 1 to the present one."""

    datasets: Datasets
    units: Units
    entity: Entity
    forms: Sequence[Form]
    migrations: Sequence[Migration]

    def compile(self) -> list[Version]:
        findings, name, present = self.datasets.findings, self.entity.name, len(self.forms)
        errors = len(findings.errors)
        by_number: dict[int, Migration] = {}
        for each in self.migrations:
            if (first := by_number.setdefault(each.to, each)) is not each:
                findings.error(f"{first.at()} also migrates {name} to {each.to}.", each.at("to"), "Keep one of them.")
            elif each.to > present:
                hint = f"Write to: {present}." if present > 1 and present not in by_number else "Change the type first."
                findings.error(f"{name} is at version {present}, so there is none to migrate to.", each.at("to"), hint)
        for number in (each for each in self.entity.spec.retired if not 0 < each < present):
            what = f"{name} is at version {present}, so it has no old version {number} to retire."
            findings.error(what, self.entity.spec.at("retired"), "Remove it here.")
        versions = [self._version(number, form) for number, form in enumerate(self.forms, 1)]
        reachable = True
        for number in reversed(range(1, present)):
            with findings.gathering():
                old = self._joined(versions[number - 1], versions[number], by_number.get(number + 1), reachable)
                reachable = old.readable
                versions[number - 1] = old.model_copy(update={"readable": reachable and not self._is_retired(number)})
        if len(findings.errors) > errors:
            raise BrokenError
        return versions

    def _is_retired(self, number: int) -> bool:
        return number in self.entity.spec.retired

    @staticmethod
    def _version(number: int, form: Form) -> Version:
        slots = (slot_of(name, spec, form.targets.get(name)) for name, spec in form.all_properties.items())
        return Version(number=number, form=as_yaml(form.written), keys=form.keys, slots=tuple(slots))

    def _joined(self, old: Version, new: Version, migration: Migration | None, reachable: bool) -> Version:
        """The old version with the ways to and from the new one, and whether the way back is whole."""
        name, forms = self.entity.name, self.forms[old.number - 1 : new.number]
        found = breaks(forms[0], forms[1], self.units)
        if migration is None:
            if found and not self.datasets.names.is_broken(self.entity.table):
                reasons = "; ".join(dict.fromkeys(each.what for each in found))
                first = found[0].property
                place = self.entity.at(first) if first in self.entity.properties else self.entity.place
                start = indent(draft(name, new.number, forms[0], forms[1], found).rstrip(), "    ")
                hint = f"Add one under ontology/. This is a start:\n\n{start}\n"
                raise InvalidError(f"Version {new.number} of {name} needs a migration: {reasons}.", place, hint)
            return old.model_copy(update={"readable": reachable})
        stored = [{slot.name: slot.type for slot in each.stored} for each in (old, new)]
        forward = self._formulas(migration, "forward", old, stored[0], new, stored[1])
        backward = self._formulas(migration, "backward", new, new.columns, old, old.columns)
        if missing := [each for each in found if each.forward and each.property not in migration.forward]:
            what = f"forward does not give {missing[0].property}, but {missing[0].what}."
            raise InvalidError(
                what, migration.at("forward"), f"Add it, as in {missing[0].property}: {missing[0].forward}."
            )
        lost = list(
            dict.fromkeys(e.property for e in found if e.backward and e.property not in (migration.backward or ()))
        )
        if lost and migration.backward:
            hint = f"Add it, or remove backward to retire {name}@{old.number}."
            raise InvalidError(f"backward does not give {listed(lost)}.", migration.at("backward"), hint)
        ways = {"migrates": True, "forward": forward, "backward": backward, "readable": reachable and not lost}
        return old.model_copy(update=ways)

    def _formulas(
        self,
        migration: Migration,
        way: str,
        source: Version,
        columns: Mapping[str, str],
        result: Version,
        allowed: Mapping[str, str],
    ) -> dict[str, Formula]:
        formulas = {}
        for name, text in (getattr(migration, way) or {}).items():
            place, own, other = migration.at(way, name), *(f"{self.entity.name}@{v.number}" for v in (result, source))
            with self.datasets.findings.gathering():
                if name in result.columns and name not in allowed:
                    raise InvalidError(f"{name} is derived in {own}.", place, "Remove it here.")
                if name not in allowed:
                    raise InvalidError(f'{own} has no property "{name}".', place, suggest(name, allowed))
                formulas[name] = formula(self.datasets, text, place, other, source.columns)
                for used in (each for each in formulas[name].uses if each not in columns):
                    raise InvalidError(f"{used} is derived, so no record has it.", place, "Use what it is made from.")
        return formulas
