"""Creates the expectations of an object type or link, so that its problems are reported like those of any dataset.

A build writes what is wrong into side tables, such as the refused values and the open conflicts. Most checks here just
expect that part of such a table to be empty. Their SQL goes into digests, so it must not change.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from forge_dagster.core.digest import digest
from forge_dagster.core.errors import Location
from forge_dagster.core.quoting import literal
from forge_dagster.core.table_names import Namespace
from forge_dagster.core.wording import format_list
from forge_dagster.expectations.base import Expectation
from forge_dagster.expectations.builder import CheckNames
from forge_dagster.expectations.checks import NoRowsListed, NoRowsSelected, References
from forge_dagster.expectations.fingerprint import CheckNode
from forge_dagster.ontology.compiler.declared_types import DeclaredType
from forge_dagster.ontology.digest_forms import formulas_form, target_form
from forge_dagster.ontology.model import PropertyDef, ReferenceTarget, TypeModel
from forge_dagster.ontology.records.parsed_mapping import ParsedMapping
from forge_dagster.ontology.versions.record_migration import downgrade_failures_sql

_CANDIDATES = "array_to_string(list_sort(list_distinct([each.value FOR each IN candidates])), ', ') AS candidates"
_RECORDS_AND_REASON = "string_agg(DISTINCT record, ', ' ORDER BY record) AS records, min(reason) AS reason"


def object_checks(
    declared: DeclaredType, model: TypeModel, mappings: Sequence[ParsedMapping]
) -> tuple[Expectation, ...]:
    """Return all checks of a type. They only warn, unless a mapping has `on_invalid: abort`."""
    factory = _CheckFactory(declared, model, mappings)
    checks = [*factory.refused_rows(), *factory.withheld_objects(), *factory.old_versions(), *factory.matching()]
    for prop in model.slots:
        if prop.target:
            checks += factory.reference(prop, prop.target)
    return tuple(checks)


@dataclass(frozen=True)
class _CheckFactory:
    declared: DeclaredType
    model: TypeModel
    mappings: Sequence[ParsedMapping]
    _names: CheckNames = field(default_factory=CheckNames)

    def refused_rows(self) -> Iterator[Expectation]:
        """Yield a check for each mapping that none of its rows is refused."""
        for mapping in self.mappings:
            can_be_refused = [
                prop.name
                for prop in self.model.stored_properties
                if prop.name in mapping.fields_by_property and (prop.pattern or not prop.property_type.is_free_text)
            ]
            yield self._expect_no_rows(
                f"valid {mapping.name}",
                requirement=f"valid values from {mapping.reads}",
                location=mapping.spec.at(),
                side_table="refused",
                query=f"SELECT record, property, value, reason FROM listed WHERE mapping = {literal(mapping.name)}",
                noun="value",
                properties=can_be_refused,
                aborts=mapping.aborts,
            )

    def withheld_objects(self) -> Iterator[Expectation]:
        """Yield a check for each constraint. If only some mappings abort, each of those gets a check of its own."""
        model = self.model
        all_abort = all(mapping.aborts for mapping in self.mappings)
        for constraint in model.constraints:
            yield self._expect_no_rows(
                constraint.check,
                requirement=constraint.says,
                location=self.declared.location,
                side_table="withheld",
                query=(
                    f"SELECT object, {_RECORDS_AND_REASON}, min(value) AS value FROM listed "
                    f"WHERE broken = {literal(constraint.check)} GROUP BY object"
                ),
                noun=model.noun,
                properties=constraint.uses,
                aborts=all_abort,
            )
        if all_abort or not model.constraints:
            return
        for mapping in self.mappings:
            if mapping.aborts:
                yield self._expect_no_rows(
                    f"complete {mapping.name}",
                    requirement=f"no {model.noun} of {mapping.name} to be withheld",
                    location=self.declared.location,
                    side_table="withheld",
                    query=(
                        f"SELECT object, {_RECORDS_AND_REASON} FROM listed "
                        f"WHERE mapping = {literal(mapping.name)} GROUP BY object"
                    ),
                    noun=model.noun,
                    aborts=True,
                )

    def old_versions(self) -> Iterator[Expectation]:
        """Yield a check for each readable old version that its `backward` formulas work on today's objects."""
        model = self.model
        for version in model.earlier:
            if version.backward and version.readable:
                formulas = [formulas_form(step.backward) for step in model.earlier[version.number - 1 :]]
                node = CheckNode(self._names.claim("readable", str(version.number)), digest(formulas), aborts=False)
                requirement = f"backward to give each {model.noun} in {model.name}@{version.number}"
                failures = partial(downgrade_failures_sql, model, version.number)
                yield NoRowsSelected(node, self.declared.location, requirement, (), failures)

    def matching(self) -> Iterator[Expectation]:
        """Yield a check for each kind of doubt that matching can list."""
        identity = self.declared.identity
        if identity is None:
            return
        doubts: list[tuple[str, str, Sequence[str]]] = []
        if identity.keys:
            doubts.append(("placeholders", f"no placeholder in {format_list(identity.keys)}", identity.keys))
        if identity.crosswalk:
            doubts.append(("crosswalk", f"{identity.crosswalk} to name records", ()))
        doubts.append(("decisions", "the data to allow every decision", ()))
        for kind, requirement, properties in doubts:
            yield self._expect_no_rows(
                kind,
                requirement=requirement,
                location=identity.at(),
                side_table="doubts",
                query=f"SELECT subject, reason FROM listed WHERE kind = {literal(kind)}",
                noun="value",
                properties=properties,
            )

    def reference(self, prop: PropertyDef, target: ReferenceTarget) -> Iterator[Expectation]:
        """Yield the checks that a reference's target exists, and that the reference has no open conflict."""
        location = self.declared.at(prop.name)
        table = Namespace.OBJECTS.table(target.name)
        name = self._names.claim("references", prop.name)
        node = CheckNode(name, digest(prop.name, target_form(target)), aborts=False, referenced_table=table)
        yield References(node, location, f"each {prop.name} in {table}", (prop.name,), table, (target.key,))
        if prop.by_record:
            yield self._expect_no_rows(
                f"keyed {prop.name}",
                requirement=f"each {prop.name} to name a record of {target.name}",
                location=location,
                side_table="unresolved",
                query=f"SELECT record, names FROM listed WHERE property = {literal(prop.name)}",
                noun="record",
                properties=[prop.name],
            )
        if prop in self.model.references:
            requirement = f"one {prop.name} at a time"
            listed_under = [prop.name]
            if prop.one_to_one:
                requirement += f", and no {target.name} twice"
                listed_under.append(prop.one_to_one)
            yield self._expect_no_rows(
                f"cardinality {prop.name}",
                requirement=requirement,
                location=location,
                side_table="conflicts",
                query=f"SELECT id, type, object, {_CANDIDATES} FROM listed WHERE property IN {literal(listed_under)}",
                noun="object",
                properties=[prop.name],
            )

    def _expect_no_rows(
        self,
        name: str,
        *,
        requirement: str,
        location: Location,
        side_table: str,
        query: str,
        noun: str,
        properties: Sequence[str] = (),
        aborts: bool = False,
    ) -> Expectation:
        """Return a check that fails with the rows of `query`, which reads the side table as `listed`."""
        node = CheckNode(self._names.claim(name), digest(query, aborts), aborts, self.model.side_table(side_table))
        return NoRowsListed(node, location, requirement, (), query, noun, tuple(properties))
