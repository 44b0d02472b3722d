"""Compiles an object type or a link with its mappings to a model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter

from forge_dagster.core.digest import digest
from forge_dagster.core.errors import InvalidError, Location
from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import INTERNAL_PREFIX, InferredSchema
from forge_dagster.core.wording import suggest
from forge_dagster.ontology.compiler.context import OntologyContext
from forge_dagster.ontology.compiler.declared_types import DeclaredType, Ontology
from forge_dagster.ontology.compiler.precedence import warn_of_undated_mappings
from forge_dagster.ontology.compiler.properties import validate_unit_and_pattern
from forge_dagster.ontology.model import Constraint, PropertyDef, TypeModel
from forge_dagster.ontology.objects.resolution import winner_column
from forge_dagster.ontology.records.parsed_mapping import ParsedMapping
from forge_dagster.ontology.spec import Property
from forge_dagster.ontology.values.conversion import Conversion, limit_faults, try_sql
from forge_dagster.ontology.values.units import UnitConverter
from forge_dagster.pipeline import graph
from forge_dagster.pipeline.table_registry import AlreadyReportedError
from forge_dagster.sql.column_lineage.queries import columns_used
from forge_dagster.sql.engine import empty_table_sql
from forge_dagster.sql.expression import Expression

_WITHHELD = ", so the object is withheld"


@dataclass(frozen=True)
class ModelCompiler:
    context: OntologyContext
    ontology: Ontology
    units: UnitConverter
    entity: DeclaredType
    _fingerprints: list[str] = field(default_factory=list)

    def compile(self, mappers: Sequence[ParsedMapping]) -> TypeModel:
        entity, diagnostics = self.entity, self.context.diagnostics
        *earlier, present = self.ontology.versions[entity.table]
        declared = {prop.name: prop for prop in present.slots}
        slots = []
        for name, spec in entity.properties.items():
            with diagnostics.collect():
                self._validate(name, spec)
                slots.append(self._fed(declared[name], spec, mappers))
        if len(slots) < len(entity.properties):
            raise AlreadyReportedError
        columns = {prop.name: prop.type for prop in slots}
        uses, derivation, constraints = self._derivation(slots, columns)
        slots = [prop.model_copy(update={"uses": uses.get(prop.name, ())}) for prop in slots]
        constraints += self._requirements()
        for name, text in entity.spec.rules.items():
            with diagnostics.collect():
                constraints.append(self._rule(name, text, columns))
        meaning = [prop.model_dump(exclude={"fed_by"}) for prop in slots], [each.check for each in constraints]
        past = [version.model_dump() for version in earlier]
        identity = entity.identity
        match = identity and identity.match
        compared = [*match.compare, *(name for block in match.block or () for name in block)] if match else []
        return TypeModel(
            name=entity.name,
            number=present.number,
            form=present.form,
            fingerprint=digest(entity.keys, identity is not None, meaning, past, self._fingerprints),
            is_link=entity.is_link,
            merges=identity is not None,
            keys=entity.keys,
            slots=tuple(slots),
            mappings={mapper.name: mapper.compiled for mapper in mappers},
            derivation=tuple(derivation),
            constraints=tuple(constraints),
            identifying=tuple(dict.fromkeys([*(identity.keys if identity else ()), *compared])),
            crosswalk=identity and identity.crosswalk and find_name(identity.crosswalk, self.context.names.tables),
            earlier=tuple(earlier),
        )

    def _fed(self, prop: PropertyDef, spec: Property, mappers: Sequence[ParsedMapping]) -> PropertyDef:
        """The slot with what its mappings and the other types tell."""
        entity, target = self.entity, prop.target
        if target:
            merges = self.ontology.object_type(target.name, entity.location).identity is not None
            target = target.model_copy(update={"merges": merges})
        feeding = [mapper for mapper in mappers if prop.name in mapper.fields_by_property]
        more = {
            "fed_by": tuple(mapper.name for mapper in feeding),
            "resolve": spec.resolve.by if spec.resolve else None,
            "leading": spec.resolve.leading if spec.resolve else (),
            "target": target,
            "by_record": bool(target)
            and any(s.spec.keyed_by for mapper in feeding for s in mapper.fields_by_property[prop.name]),
            "one_to_one": None if entity.is_link else self.ontology.one_to_one.get((entity.name, prop.name)),
        }
        return prop.model_copy(update=more)

    def _validate(self, name: str, spec: Property) -> None:
        entity, location = self.entity, self.entity.at(name)
        if (first := find_name(name, entity.properties)) != name:
            raise InvalidError(f'"{name}" and "{first}" differ only by case.', location, "Rename one of them.")
        if not name.strip() or name.lower().startswith(INTERNAL_PREFIX) or re.search(r"[.\x00-\x1f]", name):
            hint = f"Use one without dots that does not start with {INTERNAL_PREFIX}."
            raise InvalidError(f'"{name}" cannot be a property\'s name.', location, hint)
        validate_unit_and_pattern(self.context.engine, self.units, spec)
        if spec.derived is not None and spec.type == "geometry":
            raise InvalidError("A geometry cannot be derived.", location, "Give it in a mapping, as with lon and lat.")

    def _expression(
        self, text: str, location: Location, columns: dict[str, str], condition: bool = False
    ) -> Expression:
        expression = Expression.parse(self.context.engine, text, location, self.context.parameters)
        expression.validate_against(self.context.engine, self.entity.name, InferredSchema(columns), condition)
        self._fingerprints.append(expression.fingerprint)
        return expression

    def _derivation(
        self, slots: Sequence[PropertyDef], columns: dict[str, str]
    ) -> tuple[dict[str, tuple[str, ...]], list[tuple[str, str]], list[Constraint]]:
        """What each derived property uses, the steps to all of them, and their checks."""
        entity, engine = self.entity, self.context.engine
        expressions = {}
        for name, spec in entity.properties.items():
            if spec.derived is not None:
                with self.context.diagnostics.collect():
                    expressions[name] = self._expression(spec.derived, entity.at(name, "derived"), columns)
        uses = {name: columns_used(engine, each.sql, columns) for name, each in expressions.items()}
        needs = {name: [other for other in used if other in expressions] for name, used in uses.items()}
        for cycle in graph.find_cycles(needs):
            message = f"These derived properties form a cycle: {' -> '.join(cycle)}."
            raise InvalidError(message, entity.at(cycle[0], "derived"), "Derive one of them from other properties.")
        derivation, constraints = [], []
        for number, name in enumerate(TopologicalSorter(needs).static_order()):
            spec, sql = entity.properties[name], expressions[name].sql
            conversion = Conversion.of_sql(engine, f"{INTERNAL_PREFIX}d{number}", sql, empty_table_sql(columns))
            (conversion.to_type if spec.scale is None else conversion.to_rounded)(columns[name])
            conversion.faults += limit_faults(next(prop for prop in slots if prop.name == name), conversion.value)
            derivation += [*conversion.steps, (name, conversion.value)]
            constraints.append(
                Constraint(
                    check=f"derived {name}",
                    says=f"a valid derived {name}",
                    property=name,
                    violation=f"{conversion.reason_sql} IS NOT NULL",
                    value=conversion.input_text,
                    reason=f"{conversion.reason_sql} || {literal(_WITHHELD)}",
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
                violation=f"{winner_column(name) if name in self.entity.keys else ident(name)} IS NULL",
                value="NULL",
                reason=literal(f"{name} is required{_WITHHELD}"),
                uses=(name,),
            )
            for name, spec in self.entity.properties.items()
            if spec.required
        ]

    def _rule(self, name: str, text: str, columns: dict[str, str]) -> Constraint:
        """As in SQL's CHECK, a rule that gives NULL holds."""
        engine = self.context.engine
        expression = self._expression(text, self.entity.spec.at("rules", name), columns, condition=True)
        broken = try_sql(engine, f"{expression.sql} IS FALSE", empty_table_sql(columns))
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


def validate_mapping_coverage(entity: DeclaredType, mappers: Sequence[ParsedMapping], context: OntologyContext) -> None:
    """What a type expects of its mappings as a whole."""
    diagnostics, names = context.diagnostics, [mapper.name for mapper in mappers]
    migrated = any(each.migration == entity.name for each in context.declared.migrations)
    if not mappers:
        kind = "link" if entity.is_link else "object"
        hint = f"Add a document with mapping, {kind}: {entity.name}, reads, key and properties."
        return diagnostics.warn(f"{entity.name} has no mapping, so it is empty.", entity.location, hint)
    for name, spec in entity.properties.items():
        feeding = [mapper for mapper in mappers if name in mapper.fields_by_property]
        if spec.required and spec.derived is None and not feeding and name not in entity.keys:
            hint = "Map it, or let a mapping name the version before the migration that gives it."
            diagnostics.error(
                f'Every {entity.name} needs "{name}", but no mapping gives it.',
                entity.at(name),
                hint if migrated else "Map it.",
            )
        for leading in (each for each in (spec.resolve.leading if spec.resolve else ()) if each not in names):
            message = f'{entity.name} has no mapping "{leading}".'
            diagnostics.error(message, entity.at(name, "resolve"), suggest(leading, names))
        if (
            spec.resolve
            and spec.resolve.by == "quality"
            and not any("quality" in each.metadata_fields for each in feeding)
        ):
            message = f"{name} resolves by quality, but none of its mappings has one."
            diagnostics.warn(message, entity.at(name, "resolve"), "Add quality: to them.")
        warn_of_undated_mappings(entity, name, feeding, diagnostics)
    return None
