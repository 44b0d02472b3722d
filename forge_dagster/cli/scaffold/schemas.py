"""Writes a JSON Schema for each kind of YAML file, so that editors can check and complete them."""

import json
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from forge_dagster.build.project_config import Config
from forge_dagster.ontology.documents import DOCUMENTS
from forge_dagster.pipeline.dataset_spec import DatasetSpec

_FILE_TYPES: dict[str, Any] = {
    "forge": Config,
    "dataset": DatasetSpec,
    "ontology": reduce(or_, DOCUMENTS.values()),
    "parameters": dict[str, Any],
}


def write_schemas(folder: Path) -> list[Path]:
    """Write the schemas into a folder, and return their files."""
    folder.mkdir(parents=True, exist_ok=True)
    files = []
    for name, file_type in _FILE_TYPES.items():
        schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **TypeAdapter(file_type).json_schema()}
        file = folder / f"{name}.schema.json"
        file.write_text(json.dumps(schema, indent=2) + "\n")
        files.append(file)
    return files
