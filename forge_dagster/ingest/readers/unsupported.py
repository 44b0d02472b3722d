"""The reader for files that people often deliver by mistake. It only says what to deliver instead."""

from pathlib import Path
from typing import NoReturn

from forge_dagster.core.errors import Location
from forge_dagster.ingest.readers.cells import OpenOptions
from forge_dagster.ingest.readers.errors import UnreadableFileError
from forge_dagster.sql.engine import Engine


def refuse_markup(engine: Engine, path: Path, options: OpenOptions) -> NoReturn:
    raise UnreadableFileError(
        "This is a web page or XML, and no table.", Location(options.label, 1), "Export it again, as CSV or xlsx."
    )
