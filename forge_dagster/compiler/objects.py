"""Turns object types and their mappings into steps."""

from functools import partial

from forge_dagster.compiler.datasets import Datasets, Maker
from forge_dagster.compiler.names import BrokenError
from forge_dagster.digest import digest
from forge_dagster.errors import InvalidError, suggest
from forge_dagster.expectations.kinds import NoneListed
from forge_dagster.ontology.objects import REJECTS
from forge_dagster.plan.outline import CheckNode
from forge_dagster.specs.ontology import ObjectMapping, ObjectType
from forge_dagster.sql.expression import Expression
from forge_dagster.steps.base import Step
from forge_dagster.steps.objects import ObjectStep
from forge_dagster.tables import find_name


def claim_objects(datasets: Datasets) -> list[Maker]:
    declared, findings = datasets.declared, datasets.findings
    makers: list[Maker] = []
    for object_type in declared.types:
        with findings.gathering():
            name = datasets.names.claim(object_type.object, object_type.at("object"), "objects")
            makers.append(partial(_object_step, datasets, name, object_type))
    types = [object_type.object for object_type in declared.types]
    for mapping in declared.mappings:
        if mapping.object not in types and not datasets.names.is_broken(f"objects.{mapping.object}"):
            findings.error(
                f'There is no object type "{mapping.object}".', mapping.at("object"), suggest(mapping.object, types)
            )
    return makers


def _object_step(datasets: Datasets, name: str, object_type: ObjectType) -> Step:
    mapping = _mapping_of(datasets, name, object_type)
    findings = datasets.findings
    errors = len(findings.errors)
    _vet(datasets, object_type, mapping)
    inputs = datasets.inputs(name, {mapping.reads: mapping.at("reads")})
    expressions = {}
    for target, feed in mapping.properties.items():
        if feed.sql is not None:
            with findings.gathering():
                expressions[target] = Expression.parse(
                    datasets.engine, feed.sql, feed.at("sql"), datasets.declared.parameters
                )
    if len(findings.errors) > errors:
        raise BrokenError
    rejects = REJECTS + object_type.object
    check = CheckNode("valid_records", digest(mapping.on_invalid), mapping.on_invalid == "abort", rejects)
    valid = NoneListed(check, mapping.at(), "valid records", (), rejects)
    return ObjectStep(
        name=name,
        place=object_type.at("object"),
        inputs=inputs,
        expectations=(valid,),
        object_type=object_type,
        mapping=mapping,
        expressions=expressions,
    )


def _mapping_of(datasets: Datasets, name: str, object_type: ObjectType) -> ObjectMapping:
    mappings = [mapping for mapping in datasets.declared.mappings if mapping.object == object_type.object]
    if not mappings and datasets.names.is_broken(name):
        raise BrokenError
    if not mappings:
        hint = f"Add a document with mapping, object: {object_type.object}, reads, key and properties."
        raise InvalidError(f"{object_type.object} has no mapping.", object_type.at("object"), hint)
    if len(mappings) > 1:
        what = f"{object_type.object} already has the mapping {mappings[0].mapping}, and a type takes one."
        raise InvalidError(what, mappings[1].at(), "Combine the sources in a transform, and map that.")
    return mappings[0]


def _vet(datasets: Datasets, object_type: ObjectType, mapping: ObjectMapping) -> None:
    error, properties = datasets.findings.error, object_type.properties
    named = [
        (object_type.key, object_type.at("key")),
        *((name, mapping.at("properties", name)) for name in mapping.properties),
    ]
    for name, place in named:
        if name not in properties:
            error(f'{object_type.object} has no property "{name}".', place, suggest(name, properties))
    misspelt = not mapping.properties.keys() <= properties.keys()
    for name, spec in properties.items():
        place = object_type.at("properties", name)
        if (first := find_name(name, properties)) != name:
            error(f'"{name}" and "{first}" differ only by case.', place, "Rename one of them.")
        needed = spec.type != "text" if name == object_type.key else spec.required
        if needed and name not in mapping.properties and not misspelt:
            error(
                f'Every {object_type.object} needs "{name}", but this mapping does not give it.',
                mapping.at("properties"),
                "Map it.",
            )
