"""The run configuration of an action's job, typed from the ontology.

YAML reads `00101` as the number 65 before Dagster sees it. A text parameter is a string, so Dagster refuses the number.
A key has always been accepted both as `42` and as `"42"`, and Dagster has no type for that. So the job checks it.
"""

from collections.abc import Mapping
from typing import Any

import dagster as dg
from ruamel.yaml import YAML

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.errors import ErrorCode, InvalidError
from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.table_names import Namespace
from forge_dagster.ontology.actions import CompiledAction
from forge_dagster.ontology.model import PropertyDef
from forge_dagster.project import Project


def config_schema(action: CompiledAction) -> dict[str, Any]:
    """Return the fields of the job's configuration."""
    key = action.key
    # YAML gives a date or a time as a string, with or without quotes.
    key_type = str if key.kind in ("date", "timestamp") else dg.Any
    description = f"The {action.type}'s {key.name}: {_describe(key)}"
    if action.spec.link:
        key_type, description = str, "The keys at the ends that the action does not set, as in C1|P7."
    elif action.spec.creates and key.type == TEXT:
        key_type = str
    schema: dict[str, Any] = {"key": dg.Field(key_type, is_required=action.needs_key, description=description)}
    if action.parameters:
        schema["parameters"] = {name: _parameter_field(action, name) for name in action.parameters}
    schema["reason"] = dg.Field(str, default_value="", description="The reason to record with the decision.")
    schema["valid_from"] = dg.Field(str, is_required=False, description="When the edit begins. Now by default.")
    return schema


def _parameter_field(action: CompiledAction, name: str) -> dg.Field:
    declared, parameter = action.spec.parameters[name], action.parameters[name]
    input_type = parameter.property_type.input_type
    config_type = dg.Any if input_type is object else input_type
    return dg.Field(
        [config_type] if parameter.many else config_type,
        is_required=declared.required and declared.default is None,
        description=f"{declared.description or ''} {_describe(parameter)}".strip(),
    )


def _describe(value: PropertyDef) -> str:
    """Return a value's type in words, such as "number in EUR." or "one of listed, delisted."."""
    if value.many:
        return f"a list, each {_describe(value.element)}"
    if value.values:
        return f"one of {', '.join(value.values)}."
    words = f"the key of a {value.target.name}" if value.target else value.kind
    if value.unit:
        words += f" in {value.unit}"
    return f"{words}, in quotes." if value.type == TEXT else f"{words}."


def refuse_misread_keys(project: Project, action: CompiledAction, config: Mapping[str, Any]) -> None:
    """Raise if a text key came as a number or a truth value which YAML also makes of another object's key."""
    _refuse_if_ambiguous(
        project, "key", config.get("key"), f"{action.type}@{action.version}", action.key.name, action.key
    )
    for name, value in config.get("parameters", {}).items():
        parameter = action.parameters[name]
        if target := parameter.target:
            _refuse_if_ambiguous(project, name, value, target.name, target.key, parameter)


def _refuse_if_ambiguous(
    project: Project, field: str, value: object, type_name: str, key_name: str, declared: PropertyDef
) -> None:
    if declared.type != TEXT or not isinstance(value, int | float):
        return
    text, key = str(value).lower(), ident(key_name)
    spellings = f"TRY_CAST({key} AS DOUBLE) = {literal(text)}::DOUBLE OR regexp_full_match({key}, '[0-9:]+:[0-9]+')"
    if isinstance(value, bool):
        spellings = f"lower({key}) IN ('true', 'false', 'yes', 'no', 'on', 'off')"
    elif isinstance(value, int):
        spellings += f" OR ltrim({key}, '+-0') IN ('{abs(value):o}', 'x{abs(value):x}', 'x{abs(value):X}')"
    table = f"{Namespace.OBJECTS.value}.{ident(type_name)}"
    others = project.query(f"SELECT {key} FROM {table} WHERE {key} <> {literal(text)} AND ({spellings})")
    # Dagster reads YAML 1.1, in which a leading zero means an octal number.
    yaml = YAML(typ="safe", pure=True)
    yaml.version = (1, 1)
    if any(yaml.load(other) == value for other in others.column(0).to_pylist()):
        raise InvalidError(
            f"YAML gave {field} as {text}, which it also makes of another key of {type_name}. Nothing has changed.",
            hint=f'Put it in quotes, as in {field}: "00101".',
            code=ErrorCode.INVALID_VALUE,
            fields={"parameter": field},
        )
