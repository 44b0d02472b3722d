"""Compiles an object type or a link with its mappings to a model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter

from forge_dagster.compiler.datasets import Datasets
from forge_dagster.compiler.entities import Entity, Ontology
from forge_dagster.compiler.names import BrokenError
from forge_dagster.compiler.precedence import warn_of_undated_rivals
from forge_dagster.compiler.slots import vet_format
from forge_dagster.digest import digest
from forge_dagster.engine.session import empty
from forge_dagster.errors import InvalidError, Place, suggest
from forge_dagster.lineage.queries import columns_used
from forge_dagster.ontology.conversion import Conversion, attempted, limits
from forge_dagster.ontology.mapper import Mapper
from forge_dagster.ontology.model import Constraint, Model, Slot
from forge_dagster.ontology.resolution import winner
from forge_dagster.ontology.units import Units
from forge_dagster.plan import graph
from forge_dagster.quoting import ident, literal
from forge_dagster.specs.ontology import Property
from forge_dagster.sql.expression import Expression
from forge_dagster.tables import INTERNAL, Shape, find_name

_WITHHELD = ", so the object is withheld"


@dataclass(frozen=True)
class ModelCompiler:
    datasets: Datasets
    ontology: Ontology
    units: Units
    entity: Entity
    _fingerprints: list[str] = field(default_factory=list)

    def compile(self, mappers: Sequence[Mapper]) -> Model:
        entity, findings = self.entity, self.datasets.findings
        *earlier, present = self.ontology.versions[entity.table]
        declared = {slot.name: slot for slot in present.slots}
        slots = []
        for name, spec in entity.properties.items():
            with findings.gathering():
                self._vet(name, spec)
                slots.append(self._fed(declared[name], spec, mappers))
        if len(slots) < len(entity.properties):
            raise BrokenError
        columns = {slot.name: slot.type for slot in slots}
        uses, derivation, constraints = self._derivation(slots, columns)
        slots = [slot.model_copy(update={"uses": uses.get(slot.name, ())}) for slot in slots]
        constraints += self._requirements()
        for name, text in entity.spec.rules.items():
            with findings.gathering():
                constraints.append(self._rule(name, text, columns))
        meaning = [slot.model_dump(exclude={"fed_by"}) for slot in slots], [each.check for each in constraints]
        past = [version.model_dump() for version in earlier]
        identity = entity.identity
        match = identity and identity.match
        compared = [*match.compare, *(name for block in match.block or () for name in block)] if match else []
        return Model(
            name=entity.name,
            number=present.number,
            form=present.form,
            fingerprint=digest(entity.keys, identity is not None, meaning, past, self._fingerprints),
            is_link=entity.is_link,
            merges=identity is not None,
            keys=entity.keys,
            slots=tuple(slots),
            mappings={mapper.name: mapper.origin for mapper in mappers},
            derivation=tuple(derivation),
            constraints=tuple(constraints),
            identifying=tuple(dict.fromkeys([*(identity.keys if identity else ()), *compared])),
            crosswalk=identity and identity.crosswalk and find_name(identity.crosswalk, self.datasets.names.tables),
            earlier=tuple(earlier),
        )

    def _fed(self, slot: Slot, spec: Property, mappers: Sequence[Mapper]) -> Slot:
        """The slot with what its mappings and the other types tell."""
        entity, target = self.entity, slot.target
        if target:
            merges = self.ontology.object_type(target.name, entity.place).identity is not None
            target = target.model_copy(update={"merges": merges})
        feeding = [mapper for mapper in mappers if slot.name in mapper.gives]
        more = {
            "fed_by": tuple(mapper.name for mapper in feeding),
            "resolve": spec.resolve.by if spec.resolve else None,
            "leading": spec.resolve.leading if spec.resolve else (),
            "target": target,
            "by_record": bool(target) and any(s.feed.keyed_by for mapper in feeding for s in mapper.gives[slot.name]),
            "one_to_one": None if entity.is_link else self.ontology.one_to_one.get((entity.name, slot.name)),
        }
        return slot.model_copy(update=more)

    def _vet(self, name: str, spec: Property) -> None:
        entity, place = self.entity, self.entity.at(name)
        if (first := find_name(name, entity.properties)) != name:
            raise InvalidError(f'"{name}" and "{first}" differ only by case.', place, "Rename one of them.")
        if not name.strip() or name.lower().startswith(INTERNAL) or re.search(r"[.\x00-\x1f]", name):
            hint = f"Use one without dots that does not start with {INTERNAL}."
            raise InvalidError(f'"{name}" cannot be a property\'s name.', place, hint)
        vet_format(self.datasets.engine, self.units, spec)
        if spec.derived is not None and spec.type == "geometry":
            raise InvalidError("A geometry cannot be derived.", place, "Give it in a mapping, as with lon and lat.")

    def _expression(self, text: str, place: Place, columns: dict[str, str], condition: bool = False) -> Expression:
        expression = Expression.parse(self.datasets.engine, text, place, self.datasets.declared.parameters)
        expression.check(self.datasets.engine, self.entity.name, Shape(columns), condition)
        self._fingerprints.append(expression.fingerprint)
        return expression

    def _derivation(
        self, slots: Sequence[Slot], columns: dict[str, str]
    ) -> tuple[dict[str, tuple[str, ...]], list[tuple[str, str]], list[Constraint]]:
        """What each derived property uses, the steps to all of them, and their checks."""
        entity, engine = self.entity, self.datasets.engine
        expressions = {}
        for name, spec in entity.properties.items():
            if spec.derived is not None:
                with self.datasets.findings.gathering():
                    expressions[name] = self._expression(spec.derived, entity.at(name, "derived"), columns)
        uses = {name: columns_used(engine, each.sql, columns) for name, each in expressions.items()}
        needs = {name: [other for other in used if other in expressions] for name, used in uses.items()}
        for cycle in graph.cycles(needs):
            what = f"These derived properties form a cycle: {' -> '.join(cycle)}."
            raise InvalidError(what, entity.at(cycle[0], "derived"), "Derive one of them from other properties.")
        derivation, constraints = [], []
        for number, name in enumerate(TopologicalSorter(needs).static_order()):
            spec, sql = entity.properties[name], expressions[name].sql
            conversion = Conversion.of_sql(engine, f"{INTERNAL}d{number}", sql, empty(columns))
            (conversion.to_type if spec.scale is None else conversion.to_rounded)(columns[name])
            conversion.faults += limits(next(slot for slot in slots if slot.name == name), conversion.value)
            derivation += [*conversion.steps, (name, conversion.value)]
            constraints.append(
                Constraint(
                    check=f"derived {name}",
                    says=f"a valid derived {name}",
                    property=name,
                    violation=f"{conversion.reason} IS NOT NULL",
                    value=conversion.shown,
                    reason=f"{conversion.reason} || {literal(_WITHHELD)}",
                    uses=(name,),
                )
            )
        return uses, derivation, constraints

    def _requirements(self) -> list[Constraint]:
        """A key that FORGE assigned does not count as a value."""
        return [
            Constraint(
                check=f"required {name}",
                says=f"a value for {name}",
                property=name,
                violation=f"{winner(name) if name in self.entity.keys else ident(name)} IS NULL",
                value="NULL",
                reason=literal(f"{name} is required{_WITHHELD}"),
                uses=(name,),
            )
            for name, spec in self.entity.properties.items()
            if spec.required
        ]

    def _rule(self, name: str, text: str, columns: dict[str, str]) -> Constraint:
        """As in SQL's CHECK, a rule that gives NULL holds."""
        engine = self.datasets.engine
        expression = self._expression(text, self.entity.spec.at("rules", name), columns, condition=True)
        broken = attempted(engine, f"{expression.sql} IS FALSE", empty(columns))
        uses = columns_used(engine, expression.sql, columns)
        used = [column for column in uses if columns[column] != "BLOB"]
        shown = (f"{literal(column + ' = ')} || coalesce({ident(column)}::TEXT, 'NULL')" for column in used)
        return Constraint(
            check=f"rule {name}",
            says=f"the rule {name} to hold",
            property=None,
            violation=f"({broken}).v IS NOT FALSE",
            value=f"concat_ws(', ', {', '.join(shown) or 'NULL'})",
            reason=literal(f"the rule {name} does not hold{_WITHHELD}"),
            uses=uses,
        )


def vet_sources(entity: Entity, mappers: Sequence[Mapper], datasets: Datasets) -> None:
    """What a type expects of its mappings as a whole."""
    findings, names = datasets.findings, [mapper.name for mapper in mappers]
    migrated = any(each.migration == entity.name for each in datasets.declared.migrations)
    if not mappers:
        kind = "link" if entity.is_link else "object"
        hint = f"Add a document with mapping, {kind}: {entity.name}, reads, key and properties."
        return findings.warn(f"{entity.name} has no mapping, so it is empty.", entity.place, hint)
    for name, spec in entity.properties.items():
        feeding = [mapper for mapper in mappers if name in mapper.gives]
        if spec.required and spec.derived is None and not feeding and name not in entity.keys:
            hint = "Map it, or let a mapping name the version before the migration that gives it."
            findings.error(
                f'Every {entity.name} needs "{name}", but no mapping gives it.',
                entity.at(name),
                hint if migrated else "Map it.",
            )
        for leading in (each for each in (spec.resolve.leading if spec.resolve else ()) if each not in names):
            what = f'{entity.name} has no mapping "{leading}".'
            findings.error(what, entity.at(name, "resolve"), suggest(leading, names))
        if spec.resolve and spec.resolve.by == "quality" and not any("quality" in each.about for each in feeding):
            what = f"{name} resolves by quality, but none of its mappings has one."
            findings.warn(what, entity.at(name, "resolve"), "Add quality: to them.")
        warn_of_undated_rivals(entity, name, feeding, findings)
    return None
