"""Writes a JSON Schema for each kind of YAML file, so that editors can check and complete them."""

import ast
import inspect
import json
from functools import reduce
from itertools import pairwise
from operator import or_
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from forge_dagster.build.project_config import Config
from forge_dagster.config.spec import Spec
from forge_dagster.ontology.documents import DOCUMENTS
from forge_dagster.pipeline.dataset_spec import DatasetSpec

_FILE_TYPES: dict[str, Any] = {
    "forge": Config,
    "dataset": DatasetSpec,
    "ontology": reduce(or_, DOCUMENTS.values()),
    "parameters": dict[str, Any],
}


class _WithDocstrings(GenerateJsonSchema):
    """Describes each field of a spec by its docstring.

    Pydantic's `use_attribute_docstrings` does the same, but would parse the source of every spec in every command.
    """

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        generated = super().model_schema(schema)
        properties = generated.get("properties", {})
        for spec in schema["cls"].__mro__:
            if issubclass(spec, Spec):
                for name, text in _field_docstrings(spec).items():
                    properties.get(name, {}).setdefault("description", text)
        return generated


def _field_docstrings(spec: type[Spec]) -> dict[str, str]:
    """Return the docstrings of the fields that a class declares itself."""
    [definition] = ast.parse(inspect.getsource(spec)).body
    assert isinstance(definition, ast.ClassDef)
    docstrings = {}
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                docstrings[name] = inspect.cleandoc(text)
    return docstrings


def write_schemas(folder: Path) -> list[Path]:
    """Write the schemas into a folder, and return their files."""
    folder.mkdir(parents=True, exist_ok=True)
    files = []
    for name, file_type in _FILE_TYPES.items():
        content = TypeAdapter(file_type).json_schema(schema_generator=_WithDocstrings)
        schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **content}
        file = folder / f"{name}.schema.json"
        file.write_text(json.dumps(schema, indent=2) + "\n")
        files.append(file)
    return files
