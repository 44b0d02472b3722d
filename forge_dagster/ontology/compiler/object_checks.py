"""The constraints of an object type or link, as expectations."""

from collections.abc import Sequence
from functools import partial

from forge_dagster.core.digest import digest
from forge_dagster.core.errors import Location
from forge_dagster.core.quoting import literal
from forge_dagster.core.wording import format_list
from forge_dagster.expectations.base import Expectation
from forge_dagster.expectations.builder import CheckNames
from forge_dagster.expectations.checks import NoRowsListed, NoRowsSelected, References
from forge_dagster.expectations.fingerprint import CheckNode
from forge_dagster.ontology.compiler.declared_types import DeclaredType
from forge_dagster.ontology.digest_forms import formulas_form, target_form
from forge_dagster.ontology.model import TypeModel
from forge_dagster.ontology.records.parsed_mapping import ParsedMapping
from forge_dagster.ontology.versions.record_migration import downgrade_failures_sql

_CANDIDATES = "array_to_string(list_sort(list_distinct([each.value FOR each IN candidates])), ', ') AS candidates"


def object_checks(entity: DeclaredType, model: TypeModel, mappers: Sequence[ParsedMapping]) -> tuple[Expectation, ...]:
    names, side = CheckNames(), model.side_table

    def none_in(
        table: str, name: str, says: str, location: Location, query: str, aborts: bool, noun: str, *concerns: str
    ) -> NoRowsListed:
        node = CheckNode(names.claim(name), digest(query, aborts), aborts, table)
        return NoRowsListed(node, location, says, (), query, noun, concerns)

    checks: list[Expectation] = []
    for mapper in mappers:
        rows = f"SELECT record, property, value, reason FROM listed WHERE mapping = {literal(mapper.name)}"
        limited = [
            prop.name
            for prop in model.stored_properties
            if prop.name in mapper.fields_by_property and (prop.kind != "text" or prop.pattern)
        ]
        says, aborts = f"valid values from {mapper.reads}", mapper.spec.on_invalid == "abort"
        checks.append(
            none_in(side("refused"), f"valid {mapper.name}", says, mapper.spec.at(), rows, aborts, "value", *limited)
        )
    noun = "link" if model.is_link else "object"
    aborting = [mapper.name for mapper in mappers if mapper.spec.on_invalid == "abort"]
    records = "string_agg(DISTINCT record, ', ' ORDER BY record) AS records, min(reason) AS reason"
    for constraint in model.constraints:
        broken = f"broken = {literal(constraint.check)}"
        rows = f"SELECT object, {records}, min(value) AS value FROM listed WHERE {broken} GROUP BY object"
        aborts = len(aborting) == len(mappers)
        checks.append(
            none_in(
                side("withheld"),
                constraint.check,
                constraint.says,
                entity.location,
                rows,
                aborts,
                noun,
                *constraint.uses,
            )
        )
    for name in aborting if model.constraints and len(aborting) < len(mappers) else ():
        rows = f"SELECT object, {records} FROM listed WHERE mapping = {literal(name)} GROUP BY object"
        says = f"no {noun} of {name} to be withheld"
        checks.append(none_in(side("withheld"), f"complete {name}", says, entity.location, rows, True, noun))
    for version in (each for each in model.earlier if each.backward and each.readable):
        ways = digest([formulas_form(each.backward) for each in model.earlier[version.number - 1 :]])
        node = CheckNode(names.claim("readable", str(version.number)), ways, False)
        says = f"backward to give each {noun} in {model.name}@{version.number}"
        checks.append(
            NoRowsSelected(node, entity.location, says, (), partial(downgrade_failures_sql, model, version.number))
        )
    if identity := entity.identity:
        doubts = {
            "placeholders": identity.keys and f"no placeholder in {format_list(identity.keys)}",
            "crosswalk": identity.crosswalk and f"{identity.crosswalk} to name records",
            "decisions": "the data to allow every decision",
        }
        for kind, said in doubts.items():
            if said:
                rows = f"SELECT subject, reason FROM listed WHERE kind = {literal(kind)}"
                concerns = identity.keys if kind == "placeholders" else ()
                checks.append(none_in(side("doubts"), kind, said, identity.at(), rows, False, "value", *concerns))
    for prop in model.slots:
        if prop.target is None:
            continue
        location, target = entity.at(prop.name), f"objects.{prop.target.name}"
        node = CheckNode(
            names.claim("references", prop.name), digest(prop.name, target_form(prop.target)), False, target
        )
        checks.append(
            References(node, location, f"each {prop.name} in {target}", (prop.name,), target, (prop.target.key,))
        )
        if prop.by_record:
            rows = f"SELECT record, names FROM listed WHERE property = {literal(prop.name)}"
            says = f"each {prop.name} to name a record of {prop.target.name}"
            checks.append(
                none_in(side("unresolved"), f"keyed {prop.name}", says, location, rows, False, "record", prop.name)
            )
        if prop in model.references:
            about = literal([prop.name, *filter(None, [prop.one_to_one])])
            rows = f"SELECT id, type, object, {_CANDIDATES} FROM listed WHERE property IN {about}"
            says = f"one {prop.name} at a time" + (f", and no {prop.target.name} twice" if prop.one_to_one else "")
            checks.append(
                none_in(side("conflicts"), f"cardinality {prop.name}", says, location, rows, False, "object", prop.name)
            )
    return tuple(checks)
