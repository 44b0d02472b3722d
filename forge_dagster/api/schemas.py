"""JSON Schemas for values, and for the parts of the API that are the same in every project."""

from collections.abc import Collection, Mapping
from typing import Any

from forge_dagster.api.inputs import Input
from forge_dagster.core.datatypes import INSTANT, TEXT, decimal_digits, nested_parts
from forge_dagster.ontology.matching.reports import REVIEW_COLUMNS
from forge_dagster.ontology.model import PropertyDef
from forge_dagster.ontology.objects.conflicts import CONFLICT_COLUMNS
from forge_dagster.ontology.statements import STATEMENT_COLUMNS

Schema = dict[str, Any]

STRING: Schema = {"type": "string"}
INTEGER: Schema = {"type": "integer"}
NUMBER: Schema = {"type": "number"}
BOOLEAN: Schema = {"type": "boolean"}
ANYTHING: Schema = {}
_INSTANT = STRING | {"format": "date-time"}
_SCALARS = {
    TEXT: STRING,
    "BOOLEAN": BOOLEAN,
    "DOUBLE": NUMBER,
    "FLOAT": NUMBER,
    "DATE": STRING | {"format": "date"},
    INSTANT: _INSTANT,
    "UUID": STRING | {"format": "uuid"},
    "BLOB": ANYTHING,
}


def reference(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def nullable(schema: Schema) -> Schema:
    return {"anyOf": [schema, {"type": "null"}]} if schema else schema


def list_of(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def one_of_texts(texts: Collection[str]) -> Schema:
    return STRING | {"enum": list(texts)} if texts else {"not": {}}


def described(schema: Schema, *sentences: str | None) -> Schema:
    text = " ".join(filter(None, sentences))
    return schema | {"description": text} if text else schema


def record(fields: Mapping[str, Schema], required: Collection[str] | None = None) -> Schema:
    """Return the schema of an answer's object. All fields are required by default, and later versions may add more."""
    return {"type": "object", "properties": dict(fields), "required": list(fields if required is None else required)}


def closed_record(fields: Mapping[str, Schema], required: Collection[str] = ()) -> Schema:
    """Return the schema of a request's object, which takes no other fields."""
    return record(fields, required) | {"additionalProperties": False}


def page_of(item: Schema) -> Schema:
    next_page = described(nullable(STRING), "Send it as page to get the next one. It is null on the last.")
    return record({"items": list_of(item), "next_page": next_page})


def of_type(type_: str) -> Schema:
    """Return the schema for the values of a DuckDB type."""
    kind, parts = nested_parts(type_)
    if kind == "list":
        return list_of(nullable(of_type(parts[0][1])))
    if kind:
        return row_of(dict(parts)) if kind == "struct" else ANYTHING
    if decimal_digits(type_):
        return STRING | {"format": "decimal"}
    if type_.endswith(("INT", "INTEGER")):
        return INTEGER
    return ANYTHING if type_.startswith("GEOMETRY") else _SCALARS.get(type_, STRING)


def row_of(columns: Mapping[str, str]) -> Schema:
    return record({name: nullable(of_type(type_)) for name, type_ in columns.items()})


def of_property(prop: PropertyDef) -> Schema:
    if prop.many:
        return list_of(of_property(prop.element))
    if prop.property_type.is_wkb:
        return reference("Geometry")
    return one_of_texts(prop.values) if prop.values else of_type(prop.type)


def about_property(prop: PropertyDef) -> str:
    """Return what the schema of a property's values does not tell."""
    if prop.target:
        return f"The key of the {prop.target.name} that it refers to."
    return f"In {prop.unit}." if prop.unit else ""


def of_input(form: type[Input], **replaced: Schema | None) -> Schema:
    """Return the schema of a body. Some fields get a schema that is particular to the operation, or with None go."""
    schema = form.model_json_schema()
    fields = {}
    for name, general in schema["properties"].items():
        # Generators of clients take a field with a default for one that is always there.
        own = {key: value for key, value in general.items() if key not in ("title", "default")}
        particular = replaced.get(name, own)
        if particular is not None:
            fields[name] = described(particular, general.get("description"))
    return closed_record(fields, schema.get("required", ()))


_SIGNATURE = record({"by": STRING, "at": _INSTANT, "reason": nullable(STRING)})
_FREE_OBJECT: Schema = {"type": "object", "additionalProperties": True}

#: The components of every document.
COMMON = {
    "Problem": record(
        {
            "type": STRING,
            "title": STRING,
            "status": INTEGER,
            "detail": described(STRING, "What is wrong, for people."),
            "code": described(STRING, "What is wrong, for programs."),
            "fields": described(_FREE_OBJECT, "The names that the problem is about."),
        },
        required=("type", "title", "status", "detail", "code"),
    ),
    "Geometry": described(record({"type": STRING}) | _FREE_OBJECT, "GeoJSON, in longitude and latitude."),
    "Statement": record(row_of(STATEMENT_COLUMNS)["properties"] | {"value": ANYTHING}),
    "Trace": record(
        {
            **dict.fromkeys(("type", "key", "property"), STRING),
            "value": ANYTHING,
            "exact": described(BOOLEAN, "Whether precisely the rows behind the value were found. If not, see notes."),
            "origins": described(list_of(_FREE_OBJECT), "The first raw rows, each with its source, file and line."),
            "counts": described({"type": "object", "additionalProperties": INTEGER}, "The raw rows of each source."),
            "edits": described(list_of(_FREE_OBJECT), "The actions that set a value on the way."),
            "path": described(list_of(_FREE_OBJECT), "The datasets that the value passed through."),
            "notes": list_of(STRING),
            "values": described(list_of(_FREE_OBJECT), "Of several values, each with its own records and origins."),
        }
    ),
    "Match": record(
        {
            "key": STRING,
            "probability": NUMBER,
            "is_match": described(BOOLEAN, "Whether it is likely enough for a build to merge the two."),
            "shared": described(list_of(STRING), "The identifying properties that are equal."),
            "evidence": list_of(
                row_of({"property": TEXT, "given": TEXT, "found": TEXT, "level": TEXT, "weight": "DOUBLE"})
            ),
        }
    ),
    "Review": row_of({**REVIEW_COLUMNS, "reason": TEXT, "teaches": "DOUBLE"}),
    "Conflict": row_of(CONFLICT_COLUMNS),
    "Decision": record(
        {
            "id": INTEGER,
            **dict.fromkeys(("kind", "type", "summary", "state"), STRING),
            "objects": list_of(record({"type": STRING, "key": STRING})),
            "made": _SIGNATURE,
            "undone": nullable(_SIGNATURE),
            "may_undo": BOOLEAN,
        }
    ),
    "Decided": record(
        {"decision": INTEGER, "warning": described(nullable(STRING), "Why an undo changes nothing.")}, ["decision"]
    ),
}
