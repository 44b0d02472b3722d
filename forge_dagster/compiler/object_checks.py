"""The constraints of an object type or link, as expectations."""

from collections.abc import Sequence
from functools import partial

from forge_dagster.compiler.entities import Entity
from forge_dagster.digest import digest
from forge_dagster.errors import Place, listed
from forge_dagster.expectations.compile import CheckNames
from forge_dagster.expectations.kinds import Expectation, NoneListed, References, RowsOf
from forge_dagster.ontology.digest_forms import formulas_form, target_form
from forge_dagster.ontology.mapper import Mapper
from forge_dagster.ontology.migration import unreadable
from forge_dagster.ontology.model import Model
from forge_dagster.plan.outline import CheckNode
from forge_dagster.quoting import literal

_CANDIDATES = "array_to_string(list_sort(list_distinct([each.value FOR each IN candidates])), ', ') AS candidates"


def object_checks(entity: Entity, model: Model, mappers: Sequence[Mapper]) -> tuple[Expectation, ...]:
    names, side = CheckNames(), model.side_table

    def none_in(
        table: str, name: str, says: str, place: Place, query: str, aborts: bool, noun: str, *concerns: str
    ) -> NoneListed:
        node = CheckNode(names.claim(name), digest(query, aborts), aborts, table)
        return NoneListed(node, place, says, (), query, noun, concerns)

    checks: list[Expectation] = []
    for mapper in mappers:
        rows = f"SELECT record, property, value, reason FROM listed WHERE mapping = {literal(mapper.name)}"
        limited = [
            slot.name for slot in model.stored if slot.name in mapper.gives and (slot.kind != "text" or slot.pattern)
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
                side("withheld"), constraint.check, constraint.says, entity.place, rows, aborts, noun, *constraint.uses
            )
        )
    for name in aborting if model.constraints and len(aborting) < len(mappers) else ():
        rows = f"SELECT object, {records} FROM listed WHERE mapping = {literal(name)} GROUP BY object"
        says = f"no {noun} of {name} to be withheld"
        checks.append(none_in(side("withheld"), f"complete {name}", says, entity.place, rows, True, noun))
    for version in (each for each in model.earlier if each.backward and each.readable):
        ways = digest([formulas_form(each.backward) for each in model.earlier[version.number - 1 :]])
        node = CheckNode(names.claim("readable", str(version.number)), ways, False)
        says = f"backward to give each {noun} in {model.name}@{version.number}"
        checks.append(RowsOf(node, entity.place, says, (), partial(unreadable, model, version.number)))
    if identity := entity.identity:
        doubts = {
            "placeholders": identity.keys and f"no placeholder in {listed(identity.keys)}",
            "crosswalk": identity.crosswalk and f"{identity.crosswalk} to name records",
            "decisions": "the data to allow every decision",
        }
        for kind, said in doubts.items():
            if said:
                rows = f"SELECT subject, reason FROM listed WHERE kind = {literal(kind)}"
                concerns = identity.keys if kind == "placeholders" else ()
                checks.append(none_in(side("doubts"), kind, said, identity.at(), rows, False, "value", *concerns))
    for slot in model.slots:
        if slot.target is None:
            continue
        place, target = entity.at(slot.name), f"objects.{slot.target.name}"
        node = CheckNode(
            names.claim("references", slot.name), digest(slot.name, target_form(slot.target)), False, target
        )
        checks.append(
            References(node, place, f"each {slot.name} in {target}", (slot.name,), target, (slot.target.key,))
        )
        if slot.by_record:
            rows = f"SELECT record, names FROM listed WHERE property = {literal(slot.name)}"
            says = f"each {slot.name} to name a record of {slot.target.name}"
            checks.append(
                none_in(side("unresolved"), f"keyed {slot.name}", says, place, rows, False, "record", slot.name)
            )
        if slot in model.references:
            about = literal([slot.name, *filter(None, [slot.one_to_one])])
            rows = f"SELECT id, type, object, {_CANDIDATES} FROM listed WHERE property IN {about}"
            says = f"one {slot.name} at a time" + (f", and no {slot.target.name} twice" if slot.one_to_one else "")
            checks.append(
                none_in(side("conflicts"), f"cardinality {slot.name}", says, place, rows, False, "object", slot.name)
            )
    return tuple(checks)
