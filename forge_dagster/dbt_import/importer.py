"""Imports a dbt project: converts it, has FORGE check the result, and only then writes it.

One invalid file would keep the whole project from building. So whatever the check finds fault with is left out, with
the check's own words as the reason, and the project is converted again.
"""

import io
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap

from forge_dagster.build.workspace import Workspace
from forge_dagster.config.text import read_text
from forge_dagster.config.yaml import read_document
from forge_dagster.core.errors import ErrorCode, ForgeError, InvalidError, Problem
from forge_dagster.core.project_files import CONFIG_FILE, dataset_name, project_files
from forge_dagster.core.wording import format_list
from forge_dagster.dbt_import.context import Conversion
from forge_dagster.dbt_import.converter import Outcome, convert_all
from forge_dagster.dbt_import.draft import Dataset, Part, dump_yaml
from forge_dagster.dbt_import.manifest import Manifest
from forge_dagster.dbt_import.names import Names
from forge_dagster.dbt_import.queries import QueryConverter
from forge_dagster.dbt_import.report import ImportReport
from forge_dagster.dbt_import.sources import DUCKDB_MODULE, duckdb_module
from forge_dagster.sql.engine import Engine
from forge_dagster.sql.statement import PARAMETERS_FILE
from forge_dagster.store.store import Store
from forge_dagster.store.warehouse.base import Warehouse

#: The folder for what is converted but not valid yet. It mirrors transforms/.
UNFINISHED_FOLDER = "dbt_left_out"


@dataclass
class _Files:
    """The new files of a project, and what it needs in the two files that it may share with an existing one."""

    sources: dict[str, dict[str, Any]]
    parameters: dict[str, Any]
    contents: dict[str, bytes] = field(default_factory=dict)
    #: For each file, the part that each line comes from. The last one stands for all further lines.
    parts: dict[str, list[Part]] = field(default_factory=dict)

    def add(self, top: str, datasets: Iterable[Dataset]) -> None:
        for dataset in datasets:
            stem = f"{top}/{(dataset.folder / dataset.name).as_posix()}"
            own_files = {stem + extension: content for extension, content in dataset.files.items()}
            for file, content in (own_files | dataset.landing_files).items():
                self.contents[file], self.parts[file] = content, [Part(dataset.node.unique_id)]
            if lines := list(dataset.yaml_lines()):
                self.contents[f"{stem}.yaml"] = "".join(f"{line}\n" for line, _ in lines).encode()
                self.parts[f"{stem}.yaml"] = [part for _, part in lines]

    def part_at(self, problem: Problem) -> Part | None:
        if problem.location is None or not (parts := self.parts.get(problem.location.file)):
            return None
        return parts[min(problem.location.line or 1, len(parts)) - 1]


def import_project(root: Path, dbt_project: Path, progress: Callable[[str], None]) -> ImportReport:
    """Add a dbt project to the FORGE project in `root`, which need not exist yet. Raise rather than overwrite."""
    manifest = Manifest.read(dbt_project)
    names = Names(manifest)
    rejected: dict[Part, str] = {}
    with Engine(Warehouse(root), reach=()) as engine:
        queries = QueryConverter(engine, manifest, names)
        while True:
            progress("converting")
            outcome = convert_all(Conversion(manifest, names, queries, rejected))
            files = _files_of(outcome, queries.values, manifest.folder)
            _require_no_clash(root, files, outcome)
            progress("checking the result")
            if not (faults := _faults_in(files, manifest.project_name, rejected)):
                break
            rejected |= faults
    written = _write(root, files, manifest.project_name)
    variables = sorted({each.url_variable for each in outcome.datasets if each.url_variable})
    needs_fetch = any("path" not in source for source in files.sources.values())
    return ImportReport(tuple(outcome.reports), written, needs_fetch, tuple(variables))


def _files_of(outcome: Outcome, values: Mapping[str, Any], dbt_project: Path) -> _Files:
    queries = b" ".join(each.files.get(".sql", b"") for each in (*outcome.datasets, *outcome.unfinished)).decode()
    used = set(re.findall(r"\$(\w+)", queries))
    files = _Files(
        sources={each.name: each.source for each in outcome.datasets if each.source},
        parameters={name: value for name, value in values.items() if name in used},
    )
    files.add("transforms", outcome.datasets)
    files.add(UNFINISHED_FOLDER, outcome.unfinished)
    if module := duckdb_module(outcome.datasets, dbt_project):
        files.contents[f"{DUCKDB_MODULE}.py"] = module.encode()
    return files


def _faults_in(files: _Files, project_name: str, known: Mapping[Part, str]) -> dict[Part, str]:
    """Check the files as a project of their own. Return the parts that are at fault, each with its first error."""
    with TemporaryDirectory(prefix="forge-") as name:
        folder = Path(name).resolve()
        _write(folder, files, project_name)
        try:
            Workspace(folder, Store(folder)).compile(thorough=True)
        except InvalidError as error:
            problems = error.problems
        else:
            return {}
    faults: dict[Part, str] = {}
    for problem in problems:
        if (part := files.part_at(problem)) and part not in known:
            faults.setdefault(part, f"FORGE refuses it: {problem.message} {problem.hint}".strip())
    if not faults:
        raise ForgeError(f"The imported project would not be valid, so nothing is written. {problems[0]}")
    return faults


def _require_no_clash(root: Path, files: _Files, outcome: Outcome) -> None:
    sources = _existing(root, CONFIG_FILE).get("sources") or {}
    own_files = (file for file in project_files(root) if file.startswith("transforms/"))
    taken = {name.lower() for name in (*sources, *map(dataset_name, own_files))}
    parameters = _existing(root, _parameters_file(root))
    clashes = [file for file in files.contents if (root / file).exists() or (root / file).is_symlink()]
    clashes += [dataset.name for dataset in outcome.datasets if not clashes and dataset.name.lower() in taken]
    clashes += [f"${name}" for name, value in files.parameters.items() if parameters.get(name, value) != value]
    if clashes:
        raise InvalidError(
            f"The project already has {format_list(clashes)}, so nothing is imported.",
            hint="Import into an empty folder with -C DIR, and copy over what you need.",
            code=ErrorCode.DUPLICATE_NAME,
        )


def _write(root: Path, files: _Files, project_name: str) -> tuple[str, ...]:
    """Write the new files, add to forge.yaml and parameters.yaml, and return the names of all of these."""
    contents = dict(files.contents)
    if files.sources or not (root / CONFIG_FILE).exists():
        contents[CONFIG_FILE] = _extended(root, CONFIG_FILE, {"name": project_name, "sources": files.sources})
    if files.parameters:
        contents[_parameters_file(root)] = _extended(root, _parameters_file(root), files.parameters)
    if not (root / ".gitignore").exists():
        contents[".gitignore"] = b".forge/\n__pycache__/\n"
    for file, content in contents.items():
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).write_bytes(content)
    return tuple(sorted(contents))


def _extended(root: Path, file: str, additions: dict[str, Any]) -> bytes:
    """Return a YAML file with the keys that it lacks, also within its mappings. Its comments and values stay."""
    yaml = YAML()
    yaml.preserve_quotes = True
    yaml.width = 120
    text = read_text(root, file) if (root / file).exists() else ""
    document = yaml.load(text)
    if not document:
        return (text + "\n" * bool(text) + dump_yaml(additions)).encode()
    for key, value in yaml.load(dump_yaml(additions)).items():
        if key not in document or (document[key] is None and isinstance(value, CommentedMap)):
            document[key] = value
        elif isinstance(value, CommentedMap):
            document[key].update(value)
    out = io.StringIO()
    yaml.dump(document, out)
    return out.getvalue().encode()


def _existing(root: Path, file: str) -> Mapping[str, Any]:
    return read_document(root, file) if (root / file).exists() else {}


def _parameters_file(root: Path) -> str:
    other_spelling = PARAMETERS_FILE.replace(".yaml", ".yml")
    return other_spelling if (root / other_spelling).exists() else PARAMETERS_FILE
