"""Opens a data file of any format, and reads its rows in the declared types."""

import codecs
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

from forge_dagster.config.read_settings import ReadSettings
from forge_dagster.core import datatypes
from forge_dagster.core.errors import ColumnError, ForgeError, Location
from forge_dagster.ingest.readers.cells import FileColumn, OpenOptions, ParsedFile
from forge_dagster.ingest.readers.compression import decompress, first_bytes, header_sample
from forge_dagster.ingest.readers.converter import FileConverter
from forge_dagster.ingest.readers.encoding import to_utf8
from forge_dagster.ingest.readers.errors import NoShortcutError
from forge_dagster.ingest.readers.formats import DELIMITED, find_format, suffix_of
from forge_dagster.sql.casts.values import Conventions
from forge_dagster.sql.engine import Engine

T = TypeVar("T")
#: The settings that decide how a file is split into cells.
_LAYOUT_SETTINGS = ("encoding", "delimiter", "header_line", "sheet")
_SIGNATURE_BYTES = 256


class DataFile:
    """An open data file. Its columns are known at once, and `read` converts its rows.

    It keeps temporary files, so it can only be used inside the `engine.scratch()` in which it was opened.

    `label` is the name under which the user knows it. `recorded` holds the `detected_settings` of an earlier reading,
    so that it is read the same way again. The `expected_columns` help to find the header, as the declared ones do.
    For `header_only`, `for_shortcut` and `quarantine`, see `OpenOptions`.
    """

    def __init__(
        self,
        engine: Engine,
        path: Path,
        label: str,
        settings: ReadSettings,
        declared_types: Mapping[str, str],
        *,
        recorded: Mapping[str, Any] | None = None,
        expected_columns: Sequence[str] = (),
        header_only: bool = False,
        for_shortcut: bool = False,
        quarantine: bool = False,
    ) -> None:
        recorded = recorded or {}
        self._settings = settings
        options = OpenOptions(
            label=label,
            settings=_with_recorded_layout(settings, recorded),
            declared_types=declared_types,
            header_hints={name.lower() for name in (*declared_types, *expected_columns)},
            header_only=header_only,
            for_shortcut=for_shortcut,
            quarantine=quarantine,
        )
        self.parsed = _with_declared_spelling(_parse(engine, path, options), declared_types)
        if for_shortcut and not self.parsed.rows and not self.parsed.unnumbered:
            raise NoShortcutError
        #: The type of each column, or None if neither the declaration nor a value gives one.
        self.columns = {
            column.name: declared_types.get(column.name) or _storable_type(column, label)
            for column in self.parsed.columns
        }
        #: The declared columns that the file does not have.
        self.missing_columns = [name for name in declared_types if name not in self.columns]
        types = {name: type_ or datatypes.TEXT for name, type_ in self.columns.items()}
        conventions = Conventions(recorded.get("decimal"), recorded.get("day_first"), recorded.get("serial"))
        self.converter = FileConverter(engine, self.parsed, types, options, conventions)

    def read(self, consume: Callable[[str], T]) -> T:
        """Call `consume` with the query for the typed columns and `_line`, and return its result.

        If the query fails in it, it may be called once more with another query.
        """
        return self.converter.run(consume)

    @property
    def unconverted_parquet(self) -> Path | None:
        """The file's path if it is Parquet, and `read` would give each value just as it is stored there."""
        for column in self.parsed.columns:
            may_become_null = column.cell_type == datatypes.TEXT and self._settings.nulls
            if may_become_null or self.columns[column.name] != column.cell_type:
                return None
        return self.parsed.parquet_path

    @property
    def bad_row_queries(self) -> Sequence[str]:
        """The queries for the rows that `read` has left out, each with `BAD_ROW_COLUMNS`."""
        return self.converter.bad_row_queries

    @property
    def detected_settings(self) -> dict[str, Any]:
        """What FORGE has found out about the file that no setting said. It is complete after `read`."""
        detected = {**self.parsed.detected, **asdict(self.converter.conventions)}
        return {
            name: value
            for name, value in detected.items()
            if value is not None and not getattr(self._settings, name, None)
        }


def _with_recorded_layout(settings: ReadSettings, recorded: Mapping[str, Any]) -> ReadSettings:
    """Fill the unset layout settings with those that were detected when the file was first read."""
    layout = {name: recorded[name] for name in _LAYOUT_SETTINGS if name in recorded}
    if any(getattr(settings, name) not in (None, recorded.get(name)) for name in _LAYOUT_SETTINGS):
        # A setting has changed since, so the header may lie elsewhere. The encoding depends on no other setting.
        layout = {"encoding": settings.encoding or recorded.get("encoding")}
    return settings.model_copy(update=layout)


def _with_declared_spelling(parsed: ParsedFile, declared_types: Mapping[str, str]) -> ParsedFile:
    spellings = {name.lower(): name for name in declared_types}
    columns = [replace(column, name=spellings.get(column.name.lower(), column.name)) for column in parsed.columns]
    return replace(parsed, columns=columns)


def _storable_type(column: FileColumn, label: str) -> str | None:
    """Return the type in which an undeclared column is stored, or raise if Iceberg has none for its values."""
    if column.inferred_type is None:
        return None
    try:
        return datatypes.storable_type(column.inferred_type)
    except ForgeError as error:
        message = f'Column "{column.name}": {error.problems[0].message}'
        raise ColumnError(column.name, message, Location(label), "Declare it as text.") from None


def _parse(engine: Engine, path: Path, options: OpenOptions) -> ParsedFile:
    """Unpack the file, find its format, and let that format's reader split it into cells."""
    folder, label = engine.temporary_folder(), options.label
    if options.header_only and suffix_of(label) in DELIMITED.suffixes:
        path = header_sample(path, folder)
    path = decompress(path, label, folder)

    detected = {}
    file_format = find_format(label, first_bytes(path, _SIGNATURE_BYTES), is_text=False)
    if file_format is None:
        path, detected["encoding"] = to_utf8(path, label, options.settings.encoding, folder)
        start = first_bytes(path, _SIGNATURE_BYTES).lstrip(codecs.BOM_UTF8 + b" \r\n\t")
        file_format = find_format(label, start, is_text=True) or DELIMITED

    if file_format.is_read_by_duckdb and not engine.can_access(path):
        path = Path(shutil.copyfile(path, folder / "copy"))
    parsed: ParsedFile = file_format.load_reader()(engine, path, options)
    return replace(parsed, detected={**detected, **parsed.detected})
