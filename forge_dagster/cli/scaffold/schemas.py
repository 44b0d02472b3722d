"""`forge schemas`: a JSON Schema of each kind of YAML file, for editors."""

import json
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from forge_dagster.build.project_config import Config
from forge_dagster.ontology.documents import DOCUMENTS
from forge_dagster.pipeline.dataset_spec import DatasetSpec

_KINDS: dict[str, Any] = {
    "forge": Config,
    "dataset": DatasetSpec,
    "ontology": reduce(or_, DOCUMENTS.values()),
    "parameters": dict[str, Any],
}


def write_schemas(folder: Path) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    files = {folder / f"{name}.schema.json": TypeAdapter(kind).json_schema() for name, kind in _KINDS.items()}
    for file, schema in files.items():
        file.write_text(
            json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}, indent=2) + "\n"
        )
    return list(files)
