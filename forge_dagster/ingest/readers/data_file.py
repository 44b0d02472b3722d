"""Opens a data file of any format, and reads it under a declaration."""

import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

from forge_dagster.config.read_settings import ReadSettings
from forge_dagster.core import datatypes
from forge_dagster.core.errors import ColumnError, ForgeError, Location
from forge_dagster.ingest.readers.cells import OpenOptions, ParsedFile
from forge_dagster.ingest.readers.converter import FileConverter
from forge_dagster.ingest.readers.delimited import read_delimited
from forge_dagster.ingest.readers.encoding import decompress, first_bytes, header_sample, to_utf8
from forge_dagster.ingest.readers.json_file import read_json
from forge_dagster.ingest.readers.parquet import read_parquet
from forge_dagster.sql.casts.values import Conventions
from forge_dagster.sql.engine import Engine

T = TypeVar("T")
_LAYOUT = ("encoding", "delimiter", "header_line", "sheet")


class DataFile:
    """A file whose columns are known. It can be read until the engine's current scratch ends.

    `label` is the name under which the user knows it. `recorded` is the `reading` of an earlier time.
    The names in `usual` help to find the header, as the declared ones do. The rest is as in an `OpenOptions`.
    """

    def __init__(
        self,
        engine: Engine,
        path: Path,
        label: str,
        settings: ReadSettings,
        declared: Mapping[str, str],
        recorded: Mapping[str, Any] | None = None,
        usual: Sequence[str] = (),
        header_only: bool = False,
        lenient: bool = False,
    ) -> None:
        recorded = recorded or {}
        self._settings = settings
        # A layout that was worked out under another setting need not fit the new one.
        agrees = all(getattr(settings, name) in (None, recorded.get(name)) for name in _LAYOUT)
        layout = {name: recorded[name] for name in _LAYOUT if name in recorded and agrees}
        names = {name.lower() for name in (*declared, *usual)}
        cells = _open(
            engine, path, OpenOptions(label, settings.model_copy(update=layout), declared, names, header_only, lenient)
        )
        spelling = {name.lower(): name for name in declared}
        self.parsed = replace(
            cells, columns=[replace(c, name=spelling.get(c.name.lower(), c.name)) for c in cells.columns]
        )
        #: Each column's type, or None if neither the declaration nor a value gives one.
        self.columns = {
            column.name: declared.get(column.name) or _stored(column.name, column.inferred_type, label)
            for column in self.parsed.columns
        }
        self.missing_columns = [name for name in declared if name not in self.columns]
        types = {column.cell: self.columns[column.name] or datatypes.TEXT for column in self.parsed.columns}
        known = Conventions(recorded.get("decimal"), recorded.get("day_first"), recorded.get("serial"))
        self.converter = FileConverter(engine, self.parsed, types, label, settings, known, lenient)

    def read(self, consume: Callable[[str], T]) -> T:
        """Call `consume`, perhaps twice, with the query for the typed columns and `_line`."""
        return self.converter.run(consume)

    @property
    def detected_settings(self) -> dict[str, Any]:
        """What was worked out, as opposed to set."""
        found = {**self.parsed.detected, **asdict(self.converter.conventions)}
        return {
            key: value for key, value in found.items() if value is not None and not getattr(self._settings, key, None)
        }


def _stored(column: str, natural: str | None, label: str) -> str | None:
    try:
        return natural and datatypes.storable(natural)
    except ForgeError as error:
        raise ColumnError(
            column, f'Column "{column}": {error.problems[0].message}', Location(label), "Declare it as text."
        ) from None


def _open(engine: Engine, path: Path, opening: OpenOptions) -> ParsedFile:
    """The content tells the format, and the name only where that leaves a doubt."""
    folder, label = engine.temporary_folder(), opening.label
    suffix = Path(label.lower().removesuffix(".gz")).suffix
    if opening.header_only and suffix in (".csv", ".tsv"):
        path = header_sample(path, folder)
    path = decompress(path, label, folder)
    if first_bytes(path, 4) == b"PAR1" or suffix in (".parquet", ".pq"):
        return read_parquet(engine, _in_reach(engine, path, folder), label)
    if first_bytes(path, 4) == b"\xd0\xcf\x11\xe0":
        message = "This is an old or password-protected spreadsheet, which FORGE does not read."
        raise ForgeError(message, Location(label), "Save it as xlsx without a password, or as CSV.")
    if first_bytes(path, 4) == b"PK\x03\x04" or suffix in (".xlsx", ".xlsm"):
        from forge_dagster.ingest.readers.workbook import read_workbook

        return read_workbook(engine, path, opening)
    path, encoding = to_utf8(path, label, opening.settings.encoding, folder)
    start = first_bytes(path, 256).lstrip(b"\xef\xbb\xbf \r\n\t")
    if re.match(rb"(?i)<(!doctype|html|\?xml|table)", start):
        raise ForgeError(
            "This is a web page or XML, and no table.", Location(label, 1), "Export it again, as CSV or xlsx."
        )
    if suffix in (".json", ".jsonl", ".ndjson") or start.lstrip(b" \r\n\t[").startswith(b'{"'):
        cells = read_json(engine, path, opening)
    else:
        cells = read_delimited(engine, _in_reach(engine, path, folder), opening)
    return replace(cells, detected={"encoding": encoding, **cells.detected})


def _in_reach(engine: Engine, path: Path, folder: Path) -> Path:
    return path if engine.can_access(path) else Path(shutil.copyfile(path, folder / "copy"))
