"""Reads every file of a project, and notes each one that is wrong."""

from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from forge_dagster.errors import Findings, InvalidError, Place, nearest, suggest
from forge_dagster.loader.python import ProjectCode, PythonTransform
from forge_dagster.loader.text import read_sql
from forge_dagster.loader.yaml import read_document, read_documents
from forge_dagster.plan.files import CONFIG, dataset_name, is_data, project_files
from forge_dagster.specs.config import Config
from forge_dagster.specs.consumers import Action, Query, Role
from forge_dagster.specs.dataset import DatasetSpec
from forge_dagster.specs.documents import DOCUMENTS
from forge_dagster.specs.identity import Weights
from forge_dagster.specs.ontology import Link, Mapping, ObjectType
from forge_dagster.specs.versions import Migration
from forge_dagster.sql.tree import allow_deep_trees

_YAML = (".yaml", ".yml")


@dataclass
class Declarations:
    """What a project declares. `broken` names the tables whose declaration could not be read."""

    root: Path
    config: Config | None = None
    parameters: dict[str, Any] = field(default_factory=dict)
    queries: dict[str, str] = field(default_factory=dict)
    functions: list[PythonTransform] = field(default_factory=list)
    lookups: list[str] = field(default_factory=list)
    specs: dict[str, DatasetSpec] = field(default_factory=dict)
    types: list[ObjectType] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    mappings: list[Mapping] = field(default_factory=list)
    weights: list[Weights] = field(default_factory=list)
    migrations: list[Migration] = field(default_factory=list)
    consumers: list[Query | Action | Role] = field(default_factory=list)
    modules: list[str] = field(default_factory=list)
    broken: set[str] = field(default_factory=set)


def read_config(root: Path, findings: Findings) -> Config | None:
    """forge.yaml alone."""
    with findings.gathering():
        document = read_document(root, CONFIG)
        return Config.parse(document, document.place, findings)
    return None


def load_project(root: Path, working: Path, findings: Findings) -> Declarations:
    """`root` holds the code. It is the `working` folder, or a commit's copy of that."""
    declared = Declarations(root)
    code = ProjectCode(root, working)
    for file in project_files(root):
        errors = len(findings.errors)
        with findings.gathering():
            if file == CONFIG:
                _load_config(declared, findings)
            elif file.startswith("ontology/"):
                _load_ontology(declared, file, findings)
            else:
                _load_transform_file(declared, file, code, findings)
        if len(findings.errors) > errors:
            declared.broken.add(file if file.endswith(_YAML) else dataset_name(file))
    declared.modules = code.files
    return declared


def _load_config(declared: Declarations, findings: Findings) -> None:
    document = read_document(declared.root, CONFIG)
    declared.config = Config.parse(document, document.place, findings)
    if declared.config is None and isinstance(sources := document.get("sources"), dict):
        declared.broken.update(prefix + name for name in sources for prefix in ("", "raw.", "history."))


def _load_transform_file(declared: Declarations, file: str, code: ProjectCode, findings: Findings) -> None:
    path = PurePosixPath(file)
    suffix = path.suffix.lower()
    if suffix == ".sql":
        declared.queries[file] = read_sql(declared.root, file)
    elif is_data(file):
        declared.lookups.append(file)
    elif suffix == ".py":
        is_support = path.name.startswith("test_") or path.name in ("conftest.py", "__init__.py")
        if not is_support or b"@transform" in (declared.root / file).read_bytes():
            allow_deep_trees()
        try:
            declared.functions += code.transforms(file)
        except RecursionError:
            what = "This file, or a module that it imports, is nested too deeply for Python."
            raise InvalidError(what, Place(file), "Split its longest expression.") from None
    elif path.with_suffix("") == PurePosixPath("transforms/parameters") and suffix in _YAML:
        declared.parameters = read_document(declared.root, file)
    elif suffix in _YAML:
        document = read_document(declared.root, file)
        if other := declared.specs.get(path.stem.lower()):
            findings.error(f"{other.at().file} also describes {path.stem}.", Place(file, 1), "Keep one of them.")
        elif spec := DatasetSpec.parse(document, document.place, findings):
            declared.specs[path.stem.lower()] = spec


def _load_ontology(declared: Declarations, file: str, findings: Findings) -> None:
    if not file.lower().endswith(_YAML):
        return
    for document, place in read_documents(declared.root, file):
        first = str(next(iter(document), "")) if isinstance(document, dict) else ""
        if first not in DOCUMENTS:
            findings.error(f'A document cannot start with "{first}".', place, suggest(first, DOCUMENTS))
            if meant := nearest(first, DOCUMENTS):
                declared.broken |= _tables_of({meant: document[first], **document})
            continue
        match DOCUMENTS[first].parse(document, place, findings):
            case ObjectType() as object_type:
                declared.types.append(object_type)
            case Link() as link:
                declared.links.append(link)
            case Weights() as weights:
                declared.weights.append(weights)
            case Mapping() as mapping:
                declared.mappings.append(mapping)
            case Migration() as migration:
                declared.migrations.append(migration)
            case Query() | Action() | Role() as consumer:
                declared.consumers.append(consumer)
            case _:
                declared.broken |= _tables_of(document)


def _tables_of(document: dict[str, Any]) -> set[str]:
    kinds = {"object": ["objects"], "link": ["links"], "migration": ["objects", "links"]}
    named = {key: str(document[key]).partition("@")[0] for key in kinds if key in document}
    return {f"{namespace}.{name}" for key, name in named.items() for namespace in kinds[key]}
