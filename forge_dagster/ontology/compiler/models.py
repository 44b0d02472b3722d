"""Compiles an object type or a link, together with its mappings, to a `TypeModel`.

The SQL and the words of derivations and constraints are stored with the model, and some go into digests.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from graphlib import TopologicalSorter

from forge_dagster.core.digest import digest
from forge_dagster.core.errors import ErrorCode, InvalidError, Location
from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.table_names import find_name
from forge_dagster.core.tables import INTERNAL_PREFIX, InferredSchema
from forge_dagster.ontology.compiler.context import OntologyContext
from forge_dagster.ontology.compiler.declared_types import DeclaredType, Ontology
from forge_dagster.ontology.compiler.formulas import fit_formula
from forge_dagster.ontology.compiler.properties import validate_unit_and_pattern
from forge_dagster.ontology.digest_forms import property_fields, version_fields
from forge_dagster.ontology.model import WITHHELD_SUFFIX, Constraint, Formula, PropertyDef, TypeModel, TypeVersion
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


@dataclass(frozen=True)
class ModelCompiler:
    """Compiles one type whose versions are compiled already."""

    context: OntologyContext
    ontology: Ontology
    units: UnitConverter
    declared: DeclaredType
    #: Those of the derived properties and the rules, in the order in which they were parsed.
    _sql_fingerprints: list[str] = field(default_factory=list)

    @property
    def _current(self) -> TypeVersion:
        return self.ontology.versions[self.declared.table][-1]

    def compile(self, mappings: Sequence[ParsedMapping]) -> TypeModel:
        declared, identity = self.declared, self.declared.identity
        earlier = self.ontology.versions[declared.table][:-1]
        properties = self._compile_properties(mappings)
        formulas = self._parse_derived()
        for name, formula in formulas.items():
            properties[name] = properties[name].model_copy(update={"uses": formula.uses})
        derivation, constraints = self._compile_derivation(properties, formulas)
        constraints += [self._compile_required(name) for name, spec in declared.properties.items() if spec.required]
        for name, text in declared.spec.rules.items():
            with self.context.diagnostics.collect():
                constraints.append(self._compile_rule(name, text, properties))

        self._validate_compared(properties)
        crosswalk = None
        if identity and identity.crosswalk:
            crosswalk = find_name(identity.crosswalk, self.context.names.tables)
        return TypeModel(
            name=declared.name,
            number=self._current.number,
            form=self._current.form,
            fingerprint=self._fingerprint(properties, constraints, earlier),
            is_link=declared.is_link,
            merges=identity is not None,
            keys=declared.keys,
            slots=tuple(properties.values()),
            mappings={mapping.name: mapping.compiled for mapping in mappings},
            derivation=tuple(derivation),
            constraints=tuple(constraints),
            identifying=self._identifying_properties(),
            crosswalk=crosswalk,
            earlier=tuple(earlier),
        )

    def _fingerprint(
        self, properties: Mapping[str, PropertyDef], constraints: Sequence[Constraint], earlier: Sequence[TypeVersion]
    ) -> str:
        """Return the model's digest. A new field of a property or a version must be left out while at its default."""
        current = (
            [property_fields(prop, "fed_by") for prop in properties.values()],
            [constraint.check for constraint in constraints],
        )
        history = [version_fields(version) for version in earlier]
        return digest(self.declared.keys, self.declared.identity is not None, current, history, self._sql_fingerprints)

    def _identifying_properties(self) -> tuple[str, ...]:
        """Return the properties that matching uses as keys, compares, or blocks on."""
        identity = self.declared.identity
        if identity is None:
            return ()
        names = list(identity.keys)
        if identity.match:
            names += identity.match.compare
            names += [name for block in identity.match.block or () for name in block]
        return tuple(dict.fromkeys(names))

    def _validate_compared(self, properties: Mapping[str, PropertyDef]) -> None:
        """Report each set that matching is to compare or to block on. It takes one value from each record."""
        identity = self.declared.identity
        if identity is None or identity.match is None:
            return
        named = {name: identity.match.at("block") for block in identity.match.block or () for name in block}
        named |= {name: identity.match.at("compare", name) for name in identity.match.compare}
        for name, location in named.items():
            if name in properties and properties[name].many:
                self.context.diagnostics.error(
                    f"{name} has many: true, and match compares one value of each record.",
                    location,
                    "List it in identity.keys, where any shared value joins, or map one value to another property.",
                    code=ErrorCode.INVALID_SETTING,
                    fields={"type": self.declared.name, "property": name},
                )

    def _compile_properties(self, mappings: Sequence[ParsedMapping]) -> dict[str, PropertyDef]:
        """Return all properties by name. Raise, after reporting each invalid one, if there are any."""
        properties = {}
        for name, spec in self.declared.properties.items():
            with self.context.diagnostics.collect():
                self._validate_property(name, spec)
                properties[name] = self._complete_property(self._current.get_property(name), spec, mappings)
        if len(properties) < len(self.declared.properties):
            raise AlreadyReportedError
        return properties

    def _validate_property(self, name: str, spec: Property) -> None:
        location = self.declared.at(name)
        first = find_name(name, self.declared.properties)
        if first != name:
            raise InvalidError(
                f'"{name}" and "{first}" differ only by case.',
                location,
                "Rename one of them.",
                code=ErrorCode.DUPLICATE_NAME,
                fields={"type": self.declared.name, "property": name},
            )
        if not name.strip() or name.lower().startswith(INTERNAL_PREFIX) or re.search(r"[.\x00-\x1f]", name):
            hint = f"Use one without dots that does not start with {INTERNAL_PREFIX}."
            raise InvalidError(f'"{name}" cannot be a property\'s name.', location, hint)
        validate_unit_and_pattern(self.context.engine, self.units, spec)
        # A derivation is stored as plain SQL, and a parser may need functions that only a build registers.
        if spec.derived is not None and spec.property_type.parser:
            example = ", as with lon and lat" if "lon" in spec.property_type.mapping_settings else ""
            raise InvalidError(f"A {spec.type} cannot be derived.", location, f"Give it in a mapping{example}.")

    def _complete_property(self, prop: PropertyDef, spec: Property, mappings: Sequence[ParsedMapping]) -> PropertyDef:
        """Return the property with its `resolve` rule, and with what its mappings and the other types say about it."""
        declared = self.declared
        feeding = [mapping for mapping in mappings if prop.name in mapping.fields_by_property]
        update: dict[str, object] = {"fed_by": tuple(mapping.name for mapping in feeding)}
        if spec.resolve:
            update["resolve"] = spec.resolve.by
            update["leading"] = spec.resolve.leading
        if prop.target:
            target_type = self.ontology.object_type(prop.target.name, declared.location)
            fields = [parsed for mapping in feeding for parsed in mapping.fields_by_property[prop.name]]
            update["target"] = prop.target.model_copy(update={"merges": target_type.identity is not None})
            update["by_record"] = any(parsed.spec.keyed_by for parsed in fields)
            if not declared.is_link:
                update["one_to_one"] = self.ontology.one_to_one.get((declared.name, prop.name))
        return prop.model_copy(update=update)

    def _parse(self, text: str, location: Location, *, condition: bool = False) -> Formula:
        """Parse an expression over the type's properties, and add it to the model's fingerprint."""
        engine, columns = self.context.engine, self._columns
        expression = Expression.parse(engine, text, location, self.context.parameters)
        expression.validate_against(engine, self.declared.name, InferredSchema(columns), condition=condition)
        self._sql_fingerprints.append(expression.fingerprint)
        return Formula(sql=expression.sql, uses=columns_used(engine, expression.sql, columns))

    @property
    def _columns(self) -> dict[str, str]:
        """The type's columns in the order in which they are declared now. The lock file may have another."""
        return {name: self._current.get_property(name).type for name in self.declared.properties}

    def _parse_derived(self) -> dict[str, Formula]:
        formulas = {}
        for name, spec in self.declared.properties.items():
            if spec.derived is not None:
                with self.context.diagnostics.collect():
                    location, prop = self.declared.at(name, "derived"), self._current.get_property(name)
                    formula = self._parse(spec.derived, location)
                    formulas[name] = fit_formula(self.context.engine, formula, self._columns, prop, location)
        return formulas

    def _compile_derivation(
        self, properties: Mapping[str, PropertyDef], formulas: Mapping[str, Formula]
    ) -> tuple[list[tuple[str, str]], list[Constraint]]:
        """Return `TypeModel.derivation`, and for each derived property the constraint that its value is valid."""
        derivation: list[tuple[str, str]] = []
        constraints = []
        rows = empty_table_sql(self._columns)
        for number, name in enumerate(self._sort_by_dependency(formulas)):
            prop = properties[name]
            conversion = Conversion.of_sql(self.context.engine, f"{INTERNAL_PREFIX}d{number}", formulas[name].sql, rows)
            if prop.many:
                conversion.to_set(prop, partial(_convert_derived, prop.element))
            else:
                _convert_derived(prop, conversion)
            conversion.faults += limit_faults(prop, conversion.value)
            derivation += [*conversion.steps, (name, conversion.value)]
            constraints.append(
                Constraint(
                    check=f"derived {name}",
                    says=f"a valid derived {name}",
                    property=name,
                    violation=f"{conversion.reason_sql} IS NOT NULL",
                    value=conversion.input_text,
                    reason=f"{conversion.reason_sql} || {literal(WITHHELD_SUFFIX)}",
                    uses=(name,),
                )
            )
        return derivation, constraints

    def _sort_by_dependency(self, formulas: Mapping[str, Formula]) -> list[str]:
        """Return the derived properties so that each follows those that it uses. Raise if they form a cycle."""
        needs = {name: [used for used in formula.uses if used in formulas] for name, formula in formulas.items()}
        if cycle := next(iter(graph.find_cycles(needs)), None):
            raise InvalidError(
                f"These derived properties form a cycle: {' -> '.join(cycle)}.",
                self.declared.at(cycle[0], "derived"),
                "Derive one of them from other properties.",
                code=ErrorCode.CYCLE,
                fields={"type": self.declared.name, "property": cycle[0]},
            )
        return list(TopologicalSorter(needs).static_order())

    def _compile_required(self, name: str) -> Constraint:
        """Return the constraint that a property has a value. A key must come from a record, and not be its id."""
        column = winner_column(name) if name in self.declared.keys else ident(name)
        return Constraint(
            check=f"required {name}",
            says=f"a value for {name}",
            property=name,
            violation=f"len({column}) = 0" if self.declared.properties[name].many else f"{column} IS NULL",
            value="NULL",
            reason=literal(f"{name} is required{WITHHELD_SUFFIX}"),
            uses=(name,),
        )

    def _compile_rule(self, name: str, text: str, properties: Mapping[str, PropertyDef]) -> Constraint:
        """Return the constraint for a rule. As with SQL's CHECK, one that gives NULL holds. One that fails does not."""
        formula = self._parse(text, self.declared.spec.at("rules", name), condition=True)
        is_false = try_sql(self.context.engine, f"{formula.sql} IS FALSE", empty_table_sql(self._columns))
        shown = [
            f"{literal(used + ' = ')} || coalesce({ident(used)}::TEXT, 'NULL')"
            for used in formula.uses
            if properties[used].type != "BLOB"
        ]
        return Constraint(
            check=f"rule {name}",
            says=f"the rule {name} to hold",
            property=None,
            violation=f"({is_false}).v IS NOT FALSE",
            value=f"concat_ws(', ', {', '.join(shown) or 'NULL'})",
            reason=literal(f"the rule {name} does not hold{WITHHELD_SUFFIX}"),
            uses=formula.uses,
        )


def _convert_derived(prop: PropertyDef, conversion: Conversion) -> None:
    if prop.scale is None:
        conversion.to_type(prop.type)
    else:
        conversion.to_rounded(prop.type)
