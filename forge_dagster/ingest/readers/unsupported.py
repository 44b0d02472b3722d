"""Readers for files that people often deliver by mistake. They only say what to deliver instead."""

from pathlib import Path
from typing import NoReturn

from forge_dagster.core.errors import Location
from forge_dagster.ingest.readers.cells import OpenOptions
from forge_dagster.ingest.readers.errors import UnreadableFileError
from forge_dagster.sql.engine import Engine


def refuse_old_workbook(engine: Engine, path: Path, options: OpenOptions) -> NoReturn:
    raise UnreadableFileError(
        "This is an old or password-protected spreadsheet, which FORGE does not read.",
        Location(options.label),
        "Save it as xlsx without a password, or as CSV.",
    )


def refuse_markup(engine: Engine, path: Path, options: OpenOptions) -> NoReturn:
    raise UnreadableFileError(
        "This is a web page or XML, and no table.", Location(options.label, 1), "Export it again, as CSV or xlsx."
    )
