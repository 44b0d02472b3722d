"""`forge source add`: declares a source from what its files hold."""

import io
import re
from dataclasses import dataclass, field
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.util import load_yaml_guess_indent

from forge_dagster.config.early_settings import read_storage_settings
from forge_dagster.config.read_settings import ReadSettings
from forge_dagster.config.text import read_text
from forge_dagster.config.yaml import read_document
from forge_dagster.core import datatypes
from forge_dagster.core.datatypes import INSTANT, TEXT
from forge_dagster.core.errors import InvalidError, Location
from forge_dagster.core.project_files import CONFIG_FILE, dataset_name, is_data, project_files
from forge_dagster.ingest.landing.zone import LandingZone
from forge_dagster.ingest.readers.cells import FileColumn
from forge_dagster.ingest.readers.data_file import DataFile
from forge_dagster.pipeline.table_registry import TableRegistry
from forge_dagster.sql.casts import dates, numbers
from forge_dagster.sql.casts.values import Conventions, convert_cell_sql, trimmed_cell_sql
from forge_dagster.sql.engine import Engine
from forge_dagster.store.store import Store

_SETTINGS = ReadSettings()


@dataclass
class NewSource:
    """`doubts` says which columns stay text because their files leave a convention open."""

    files: list[str]
    columns: dict[str, str] = field(default_factory=dict)
    doubts: list[str] = field(default_factory=list)


def add_source(root: Path, name: str, pattern: str) -> NewSource:
    document = read_document(root, CONFIG_FILE) if (root / CONFIG_FILE).exists() else {}
    names = TableRegistry(set())
    for other in document.get("sources") or {}:
        names.register(other, Location(CONFIG_FILE))
    for path in project_files(root):
        if (path.lower().endswith(".sql") or is_data(path)) and dataset_name(path).lower() == name.lower():
            names.register(name, Location(path))
    names.register(name, Location(CONFIG_FILE))
    store = Store(root, settings=read_storage_settings(root))
    landing = LandingZone(store, {})
    files = landing.files(pattern)
    source = NewSource([each.path for each in files])
    if not source.files:
        raise InvalidError(
            f"No file matches {pattern} in {(store.settings and store.settings.landing) or root}.",
            hint="Put the pattern in quotes, and check it.",
        )
    found: dict[str, tuple[str, str | None]] = {}
    marks: dict[str, str] = {}
    with Engine(store.warehouse, reach=[Path(root.anchor)]) as engine:
        for label, each in zip(source.files, files, strict=True):
            with engine.scratch():
                file = DataFile(engine, landing.local_path(each), label, _SETTINGS, {})
                for column in file.parsed.columns:
                    spelling, before = found.get(column.name.lower(), (column.name, None))
                    type_ = _inferred(engine, file, column, label, source.doubts, marks)
                    merged = datatypes.common_type(before, type_) or TEXT if before and type_ else before or type_
                    found[spelling.lower()] = spelling, merged
    source.columns = {spelling: _written(type_ or TEXT) for spelling, type_ in found.values()}
    _declare(root, name, pattern, source.columns)
    return source


def _inferred(
    engine: Engine, file: DataFile, column: FileColumn, label: str, doubts: list[str], file_marks: dict[str, str]
) -> str | None:
    """The narrowest type that takes every value exactly. Leading zeros make a code, which is text."""
    if column.cell_type != TEXT or column.inferred_type not in (TEXT, "DOUBLE"):
        return file.columns[column.name]
    values = engine.materialize(
        f"SELECT DISTINCT {trimmed_cell_sql(column.cell, TEXT, _SETTINGS)} AS v FROM ({file.parsed.query}) WHERE v IS NOT NULL"
    )

    def always(condition: str) -> bool:
        return not engine.exists(f"FROM {values} WHERE ({condition}) IS NOT TRUE")

    def fits(type_: str, conventions: Conventions) -> bool:
        return always(f"{convert_cell_sql('v', TEXT, type_, _SETTINGS, conventions)} IS NOT NULL")

    if not engine.exists(f"FROM {values}"):
        return None
    if always("lower(v) IN ('true', 'false')"):
        return "BOOLEAN"
    if engine.exists(f"FROM {values} WHERE regexp_full_match(v, '[-+]?0\\d+|\\+\\d+')"):
        return TEXT
    if always("regexp_full_match(v, '-?\\d+')"):
        return "BIGINT" if fits("BIGINT", Conventions()) else TEXT
    marks = [mark for mark in numbers.DECIMAL_MARKS if always(numbers.is_number("v", mark))]
    if len(marks) == 1 or (marks and column.machine_numbers):
        mark = marks[0]
        if not engine.exists(f"FROM {values} WHERE contains(v, '{mark}')") and not always("length(v) < 8"):
            return TEXT  # Groups of three alone are as likely an address or a code.
        if not column.machine_numbers and mark != file_marks.setdefault(label, mark):
            doubts.append(f'{label}: "{column.name}" stays text, as its decimal mark is not that of the other columns.')
            return TEXT
        scale = engine.value(f"SELECT max(length(regexp_extract(v, '[{mark}](\\d*)', 1))) FROM {values}")
        measured = scale > 6 and always("length(regexp_replace(v, '[eE].*|\\D', '', 'g').trim('0')) <= 17")
        exact = [] if measured else [f"DECIMAL({digits},{scale})" for digits in (18, 38) if scale <= digits]
        fitting = (type_ for type_ in exact if fits(type_, Conventions(mark)))
        return next(fitting, "DOUBLE" if measured or not always("v NOT ILIKE '%e%'") else TEXT)
    if marks and engine.exists(f"FROM {values} WHERE regexp_matches(v, '[.,]')"):
        doubts.append(
            f'{label}: "{column.name}" stays text, as its decimal mark is unclear. Declare it with read.decimal.'
        )
        return TEXT
    shown = engine.value(f"SELECT min({dates.detect_day_first('v')}) FROM {values}")
    candidates = [INSTANT] if engine.exists(f"FROM {values} WHERE {dates.has_offset('v')}") else ["DATE", "TIMESTAMP"]
    for type_ in candidates:
        if fits(type_, Conventions(day_first=shown)):
            return type_
    if shown is None and fits("TIMESTAMP", Conventions(day_first=True)):
        doubts.append(
            f'{label}: "{column.name}" stays text, as day and month may be swapped. Declare it with read.date_format.'
        )
    return TEXT


def _written(type_: str) -> str:
    short = {TEXT: "text", INSTANT: "timestamptz"}.get(type_, type_)
    return short if datatypes.nested(type_)[0] else short.lower()


def _declare(root: Path, name: str, pattern: str, columns: dict[str, str]) -> None:
    """Keeps the file's comments and indentation."""
    yaml = YAML()
    yaml.preserve_quotes, yaml.width = True, 120
    text = read_text(root, CONFIG_FILE) if (root / CONFIG_FILE).exists() else ""
    _, indent, offset = load_yaml_guess_indent(text)
    if offset and re.search(r"^\s+- ", text, re.MULTILINE):
        yaml.indent(sequence=indent, offset=offset)
    config = yaml.load(text) or CommentedMap(name=root.name)
    config["sources"] = config.get("sources") or CommentedMap()
    config["sources"].fa.set_block_style()
    config["sources"][name] = {"path": pattern, "columns": columns}
    out = io.StringIO()
    yaml.dump(config, out)
    (root / CONFIG_FILE).write_text(out.getvalue(), encoding="utf-8")
