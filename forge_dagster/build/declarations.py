"""Reads all files of a project into specs, and reports each file that is wrong."""

from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from forge_dagster.build.project_config import Config
from forge_dagster.config.text import read_sql
from forge_dagster.config.yaml import read_document
from forge_dagster.core.errors import Diagnostics, ErrorCode, InvalidError, Location
from forge_dagster.core.project_files import CONFIG_FILE, dataset_name, is_data, project_files
from forge_dagster.core.table_names import Namespace
from forge_dagster.ingest.spec import Source
from forge_dagster.ontology.documents import OntologyDeclarations, load_ontology_file
from forge_dagster.pipeline.dataset_spec import DatasetSpec
from forge_dagster.sql.macros.definitions import is_macro_file
from forge_dagster.sql.tree import allow_deep_trees
from forge_dagster.transforms.python_loader import ProjectCode, PythonTransform

_YAML = (".yaml", ".yml")


@dataclass
class Declarations:
    """Everything that a project declares. Each file is valid by itself, but is not yet checked against the others."""

    root: Path
    #: None if forge.yaml is invalid.
    config: Config | None = None
    parameters: dict[str, Any] = field(default_factory=dict)
    #: The text of each SQL transform, by its file.
    queries: dict[str, str] = field(default_factory=dict)
    #: The text of each file of macros.
    macro_files: dict[str, str] = field(default_factory=dict)
    functions: list[PythonTransform] = field(default_factory=list)
    #: The files of the lookup tables.
    lookups: list[str] = field(default_factory=list)
    #: The content of each NAME.yaml, by its name in lower case.
    specs: dict[str, DatasetSpec] = field(default_factory=dict)
    ontology: OntologyDeclarations = field(default_factory=OntologyDeclarations)
    #: The project's Python files that the transforms have imported.
    modules: list[str] = field(default_factory=list)
    #: The tables and YAML files that could not be read.
    broken: set[str] = field(default_factory=set)

    @property
    def sources(self) -> dict[str, Source]:
        return self.config.sources if self.config else {}


def read_config(root: Path, diagnostics: Diagnostics) -> Config | None:
    """Read forge.yaml alone. Return None if it is invalid."""
    with diagnostics.collect():
        document = read_document(root, CONFIG_FILE)
        return Config.parse(document, document.location, diagnostics)
    return None


def load_project(root: Path, working_folder: Path, diagnostics: Diagnostics) -> Declarations:
    """Read the project in `root`, which is either the working folder or a copy of it from a commit."""
    declared = Declarations(root)
    code = ProjectCode(root, working_folder)
    for file in project_files(root):
        errors_before = len(diagnostics.errors)
        with diagnostics.collect():
            if file == CONFIG_FILE:
                _load_config(declared, diagnostics)
            elif PurePosixPath(file).is_relative_to("transforms"):
                _load_transform_file(declared, file, code, diagnostics)
            elif file.lower().endswith(_YAML):
                load_ontology_file(declared.ontology, root, file, diagnostics)
        if len(diagnostics.errors) > errors_before:
            declared.broken.add(file if file.endswith(_YAML) else dataset_name(file))
    declared.broken |= declared.ontology.broken
    declared.modules = code.files
    return declared


def _load_config(declared: Declarations, diagnostics: Diagnostics) -> None:
    document = read_document(declared.root, CONFIG_FILE)
    declared.config = Config.parse(document, document.location, diagnostics)
    if declared.config is None and isinstance(sources := document.get("sources"), dict):
        namespaces = (Namespace.DATASETS, Namespace.RAW, Namespace.HISTORY)
        declared.broken.update(namespace.table(name) for name in sources for namespace in namespaces)


def _load_transform_file(declared: Declarations, file: str, code: ProjectCode, diagnostics: Diagnostics) -> None:
    path = PurePosixPath(file)
    suffix = path.suffix.lower()
    if suffix == ".sql":
        text = read_sql(declared.root, file)
        (declared.macro_files if is_macro_file(text) else declared.queries)[file] = text
    elif is_data(file):
        declared.lookups.append(file)
    elif suffix == ".py":
        declared.functions += _load_functions(declared.root, file, code)
    elif suffix in _YAML and path.with_suffix("") == PurePosixPath("transforms/parameters"):
        declared.parameters = read_document(declared.root, file)
    elif suffix in _YAML:
        document = read_document(declared.root, file)
        if other := declared.specs.get(path.stem.lower()):
            message = f"{other.at().file} also describes {path.stem}."
            diagnostics.error(message, Location(file, 1), "Keep one of them.", code=ErrorCode.DUPLICATE_NAME)
        elif spec := DatasetSpec.parse(document, document.location, diagnostics):
            declared.specs[path.stem.lower()] = spec


def _load_functions(root: Path, file: str, code: ProjectCode) -> list[PythonTransform]:
    name = PurePosixPath(file).name
    is_support_file = name.startswith("test_") or name in ("conftest.py", "__init__.py")
    if not is_support_file or b"@transform" in (root / file).read_bytes():
        allow_deep_trees()
    try:
        return code.transforms(file)
    except RecursionError:
        raise InvalidError(
            "This file, or a module that it imports, is nested too deeply for Python.",
            Location(file),
            "Split its longest expression.",
            code=ErrorCode.LIMIT_EXCEEDED,
        ) from None
