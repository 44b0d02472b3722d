"""Compiles an object type or a link with its mappings to a model."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter

from forge_dagster.compiler.datasets import Datasets
from forge_dagster.compiler.entities import Entity, Ontology
from forge_dagster.compiler.names import BrokenError
from forge_dagster.digest import digest
from forge_dagster.engine.session import SqlError, empty
from forge_dagster.errors import InvalidError, Place, suggest
from forge_dagster.ontology.conversion import Conversion, attempted, limits, property_type
from forge_dagster.ontology.mapper import Mapper
from forge_dagster.ontology.model import Constraint, Model, Origin, Slot, Target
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
        slots = []
        for name, spec in entity.properties.items():
            with findings.gathering():
                slots.append(self._slot(name, spec, mappers))
        if len(slots) < len(entity.properties):
            raise BrokenError
        columns = {slot.name: slot.type for slot in slots}
        derivation, constraints = self._derivation(columns)
        constraints += self._requirements()
        for name, text in entity.spec.rules.items():
            with findings.gathering():
                constraints.append(self._rule(name, text, columns))
        meaning = [slot.model_dump(exclude={"fed_by"}) for slot in slots], [each.check for each in constraints]
        derived = [limits(spec, "") for spec in entity.properties.values() if spec.derived is not None]
        return Model(
            name=entity.name,
            fingerprint=digest(entity.keys, entity.identity is not None, meaning, derived, self._fingerprints),
            is_link=entity.is_link,
            merges=entity.identity is not None,
            keys=entity.keys,
            slots=tuple(slots),
            mappings={mapper.name: Origin(version=mapper.version, dataset=mapper.reads) for mapper in mappers},
            derivation=tuple(derivation),
            constraints=tuple(constraints),
        )

    def _slot(self, name: str, spec: Property, mappers: Sequence[Mapper]) -> Slot:
        entity = self.entity
        self._vet(name, spec)
        target, typed = None, spec
        if spec.to is not None:
            other = self.ontology.object_type(spec.to, entity.at(name, "to"))
            target, typed = (
                Target(name=other.name, key=other.keys[0], merges=other.identity is not None),
                other.properties.get(other.keys[0], spec),
            )
            if typed.type == "reference":
                raise BrokenError
        feeding = [mapper for mapper in mappers if name in mapper.supplies]
        return Slot(
            name=name,
            kind=spec.type,
            type=property_type(typed),
            unit=spec.unit,
            markings=spec.markings,
            derived=spec.derived is not None,
            fed_by=tuple(mapper.name for mapper in feeding),
            resolve=spec.resolve.by if spec.resolve else None,
            leading=spec.resolve.leading if spec.resolve else (),
            target=target,
            by_record=any(mapper.supplies[name].feed.keyed_by is not None for mapper in feeding),
            one_to_one=None if entity.is_link else self.ontology.one_to_one.get((entity.name, name)),
        )

    def _vet(self, name: str, spec: Property) -> None:
        entity, place = self.entity, self.entity.at(name)
        if (first := find_name(name, entity.properties)) != name:
            raise InvalidError(f'"{name}" and "{first}" differ only by case.', place, "Rename one of them.")
        if not name.strip() or name.lower().startswith(INTERNAL) or re.search(r"[.\x00-\x1f]", name):
            hint = f"Use one without dots that does not start with {INTERNAL}."
            raise InvalidError(f'"{name}" cannot be a property\'s name.', place, hint)
        if spec.unit is not None:
            self.units.scaling(spec.unit, spec.unit, entity.at(name, "unit"))
        if spec.pattern is not None:
            try:
                self.datasets.engine.execute(f"SELECT regexp_full_match('', {literal(spec.pattern)})")
            except SqlError as error:
                what = f"This is not a regular expression: {error}"
                raise InvalidError(what, entity.at(name, "pattern"), "Use RE2 syntax.") from None
        if spec.derived is not None and spec.type == "geometry":
            raise InvalidError("A geometry cannot be derived.", place, "Give it in a mapping, as with lon and lat.")

    def _expression(self, text: str, place: Place, columns: dict[str, str], condition: bool = False) -> Expression:
        expression = Expression.parse(self.datasets.engine, text, place, self.datasets.declared.parameters)
        expression.check(self.datasets.engine, self.entity.name, Shape(columns), condition)
        self._fingerprints.append(expression.fingerprint)
        return expression

    def _derivation(self, columns: dict[str, str]) -> tuple[list[tuple[str, str]], list[Constraint]]:
        entity, engine = self.entity, self.datasets.engine
        expressions = {}
        for name, spec in entity.properties.items():
            if spec.derived is not None:
                with self.datasets.findings.gathering():
                    expressions[name] = self._expression(spec.derived, entity.at(name, "derived"), columns)
        needs = {name: list(self._needs(each, columns, list(expressions))) for name, each in expressions.items()}
        for cycle in graph.cycles(needs):
            what = f"These derived properties form a cycle: {' -> '.join(cycle)}."
            raise InvalidError(what, entity.at(cycle[0], "derived"), "Derive one of them from other properties.")
        derivation, constraints = [], []
        for number, name in enumerate(TopologicalSorter(needs).static_order()):
            spec, sql = entity.properties[name], expressions[name].sql
            conversion = Conversion.of_sql(engine, f"{INTERNAL}d{number}", sql, empty(columns))
            (conversion.to_type if spec.scale is None else conversion.to_rounded)(columns[name])
            conversion.faults += limits(spec, conversion.value)
            derivation += [*conversion.steps, (name, conversion.value)]
            constraints.append(
                Constraint(
                    check=f"derived {name}",
                    says=f"a valid derived {name}",
                    property=name,
                    violation=f"{conversion.reason} IS NOT NULL",
                    value=conversion.shown,
                    reason=f"{conversion.reason} || {literal(_WITHHELD)}",
                )
            )
        return derivation, constraints

    def _needs(self, expression: Expression, columns: dict[str, str], derived: list[str]) -> Iterator[str]:
        """Those without which it does not bind. A lambda's parameter or a struct's field may share a name."""
        for name in (name for name in derived if name.lower() in expression.names):
            others = {other: type_ for other, type_ in columns.items() if other != name}
            try:
                self.datasets.engine.describe(f"SELECT {expression.sql} FROM ({empty(others)})")
            except SqlError:
                yield name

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
            )
            for name, spec in self.entity.properties.items()
            if spec.required
        ]

    def _rule(self, name: str, text: str, columns: dict[str, str]) -> Constraint:
        """As in SQL's CHECK, a rule that gives NULL holds."""
        engine = self.datasets.engine
        expression = self._expression(text, self.entity.spec.at("rules", name), columns, condition=True)
        broken = attempted(engine, f"{expression.sql} IS FALSE", empty(columns))
        used = [column for column, type_ in columns.items() if column.lower() in expression.names and type_ != "BLOB"]
        shown = (f"{literal(column + ' = ')} || coalesce({ident(column)}::TEXT, 'NULL')" for column in used)
        return Constraint(
            check=f"rule {name}",
            says=f"the rule {name} to hold",
            property=None,
            violation=f"({broken}).v IS NOT FALSE",
            value=f"concat_ws(', ', {', '.join(shown) or 'NULL'})",
            reason=literal(f"the rule {name} does not hold{_WITHHELD}"),
        )


def vet_sources(entity: Entity, mappers: Sequence[Mapper], datasets: Datasets) -> None:
    """What a type expects of its mappings as a whole."""
    findings, names = datasets.findings, [mapper.name for mapper in mappers]
    if not mappers:
        kind = "link" if entity.is_link else "object"
        hint = f"Add a document with mapping, {kind}: {entity.name}, reads, key and properties."
        return findings.warn(f"{entity.name} has no mapping, so it is empty.", entity.place, hint)
    for name, spec in entity.properties.items():
        feeding = [mapper for mapper in mappers if name in mapper.supplies]
        if spec.required and spec.derived is None and not feeding and name not in entity.keys:
            findings.error(f'Every {entity.name} needs "{name}", but no mapping gives it.', entity.at(name), "Map it.")
        for leading in (each for each in (spec.resolve.leading if spec.resolve else ()) if each not in names):
            what = f'{entity.name} has no mapping "{leading}".'
            findings.error(what, entity.at(name, "resolve"), suggest(leading, names))
        if spec.resolve and spec.resolve.by == "quality" and not any("quality" in each.about for each in feeding):
            what = f"{name} resolves by quality, but none of its mappings has one."
            findings.warn(what, entity.at(name, "resolve"), "Add quality: to them.")
    return None
