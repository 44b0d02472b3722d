"""`forge source add`: declares a source in forge.yaml, with the columns and types that its files have."""

import io
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.util import load_yaml_guess_indent

from forge_dagster.config.early_settings import read_storage_settings
from forge_dagster.config.read_settings import ReadSettings
from forge_dagster.config.text import read_text
from forge_dagster.config.yaml import read_document
from forge_dagster.core import datatypes
from forge_dagster.core.datatypes import INSTANT, TEXT
from forge_dagster.core.errors import ErrorCode, InvalidError, Location
from forge_dagster.core.project_files import CONFIG_FILE, dataset_name, is_data, project_files
from forge_dagster.ingest.landing.zone import LandingZone
from forge_dagster.ingest.readers.data_file import DataFile, likely_rows_setting
from forge_dagster.ingest.readers.errors import NoHeaderError
from forge_dagster.ingest.readers.type_inference import TypeInference
from forge_dagster.pipeline.table_registry import TableRegistry
from forge_dagster.sql.engine import Engine
from forge_dagster.store.store import Store

_MAX_FILES_FOR_ROWS = 10
#: The SQLAlchemy dialect for each ending of a database's file.
_DATABASE_FILES = {**dict.fromkeys((".db", ".db3", ".sqlite", ".sqlite3"), "sqlite"), ".duckdb": "duckdb"}


@dataclass(frozen=True)
class NewSource:
    """What `add_source` has found and declared."""

    files: list[str]
    #: The types as they are written in forge.yaml.
    columns: dict[str, str]
    #: Sentences about what was assumed, and about the columns that stay text because it is unclear how to read them.
    doubts: list[str]
    #: Only a database knows one.
    key: Sequence[str] = ()


def add_source(root: Path, name: str, pattern: str) -> NewSource:
    """Read all files that the pattern selects, and add a source for them to forge.yaml."""
    validate_name(root, name)
    _refuse_database(name, pattern)
    store = Store(root, settings=read_storage_settings(root))
    landing = LandingZone(store, {})
    files = landing.files(pattern)
    if not files:
        folder = store.settings.landing if store.settings and store.settings.landing else root
        raise InvalidError(
            f"No file matches {pattern} in {folder}.",
            hint="Put the pattern in quotes, and check it.",
            code=ErrorCode.NOT_FOUND,
            fields={"path": pattern},
        )
    # This engine runs no query of the user's, so it may read landing files anywhere on the disk.
    with Engine(store.warehouse, reach=[Path(root.anchor)]) as engine:
        paths = {file.path: landing.local_path(file) for file in files}
        read, assumptions = _read_settings(engine, paths)
        inference = TypeInference(engine)
        for label, path in paths.items():
            with engine.scratch():
                inference.add(DataFile(engine, path, label, ReadSettings(**read), {}), label)
    columns = {column: yaml_type(type_) for column, type_ in inference.columns.items()}
    write_declaration(root, name, {"path": pattern, **({"read": read} if read else {}), "columns": columns})
    return NewSource(list(paths), columns, [*assumptions, *inference.doubts])


def _refuse_database(name: str, pattern: str) -> None:
    """Raise if the pattern is a database's file or URL, and give the command for that. It repeats no password."""
    scheme, is_url, _ = pattern.partition("://")
    if is_url and scheme != "s3":
        if scheme in ("http", "https"):
            raise InvalidError("A source reads no web address.", hint="Download the file, or fetch it with python.")
        hint = f"Put it into a variable, and run forge source add {name} --database VARIABLE --table TABLE."
        raise InvalidError("This is the URL of a database.", hint=hint)
    if dialect := _DATABASE_FILES.get(Path(pattern).suffix.lower()):
        hint = f"Run forge source add {name} --database {shlex.quote(f'{dialect}:///{pattern}')} --table TABLE."
        raise InvalidError(f"{pattern} is a database, and no file of rows.", hint=hint)


def _read_settings(engine: Engine, paths: Mapping[str, Path]) -> tuple[dict[str, Any], list[str]]:
    """Return the `read` settings that a build would not find out for itself, and sentences that say so."""
    # An API's answer may have no rows, and then does not show where they would lie.
    for label, path in islice(paths.items(), _MAX_FILES_FOR_ROWS):
        with engine.scratch():
            if rows := likely_rows_setting(engine, path, label):
                return {"rows": rows}, [f'The rows are taken from "{rows}". Change read.rows if that is wrong.']
    label, path = next(iter(paths.items()))
    try:
        with engine.scratch():
            DataFile(engine, path, label, ReadSettings(), {}, header_only=True)
    except NoHeaderError:
        return {"header": False}, [f"{label} seems to have no header. Give the columns their names, in this order."]
    return {}, []


def validate_name(root: Path, name: str) -> None:
    """Raise if the name is not valid, or if a source, an SQL transform or a lookup table has it already."""
    document = read_document(root, CONFIG_FILE) if (root / CONFIG_FILE).exists() else {}
    registry = TableRegistry(set())
    for other in document.get("sources") or {}:
        registry.register(other, Location(CONFIG_FILE))
    for path in project_files(root):
        makes_dataset = path.lower().endswith(".sql") or is_data(path)
        if makes_dataset and dataset_name(path).lower() == name.lower():
            registry.register(name, Location(path))
    registry.register(name, Location(CONFIG_FILE))


def yaml_type(type_: str) -> str:
    if datatypes.nested_parts(type_)[0]:
        return _nested_yaml_type(type_)
    return {TEXT: "text", INSTANT: "timestamptz"}.get(type_, type_.lower())


def _nested_yaml_type(type_: str) -> str:
    """Return a type such as `struct(zipCode text)`, in which the names of the fields keep their case."""
    kind, parts = datatypes.nested_parts(type_)
    types = [yaml_type(part) for _, part in parts]
    if kind == "list":
        return f"{types[0]}[]"
    if kind == "struct":
        # DuckDB quotes the names that need it.
        names = [datatypes.nested_type(kind, [(name, TEXT)])[len("STRUCT(") : -len(f" {TEXT})")] for name, _ in parts]
        types = [f"{name} {part}" for name, part in zip(names, types, strict=True)]
    return f"{kind}({', '.join(types)})"


def write_declaration(root: Path, name: str, declaration: Mapping[str, Any]) -> None:
    """Add the source to forge.yaml, and keep that file's comments and indentation."""
    text = read_text(root, CONFIG_FILE) if (root / CONFIG_FILE).exists() else ""
    yaml = YAML()
    yaml.preserve_quotes = True
    yaml.width = 120
    _, indent, offset = load_yaml_guess_indent(text)
    if offset and re.search(r"^\s+- ", text, re.MULTILINE):
        yaml.indent(sequence=indent, offset=offset)
    config = yaml.load(text) or CommentedMap(name=root.name)
    config["sources"] = config.get("sources") or CommentedMap()
    config["sources"].fa.set_block_style()
    config["sources"][name] = declaration
    out = io.StringIO()
    yaml.dump(config, out)
    (root / CONFIG_FILE).write_text(out.getvalue(), encoding="utf-8")
