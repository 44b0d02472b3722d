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
from forge_dagster.ingest.readers.formats import DELIMITED, JSON, FileFormat, find_format, suffix_of
from forge_dagster.ingest.readers.json_rows import likely_rows_path
from forge_dagster.ingest.readers.names import declared_spellings, loose_name
from forge_dagster.ingest.readers.nested_cells import unfold_declared
from forge_dagster.ingest.readers.recorded import CURRENCIES, CURRENT_RULES, RULES, recorded_layout
from forge_dagster.ingest.readers.remainder import read_remainder
from forge_dagster.sql.casts.values import Conventions
from forge_dagster.sql.engine import Engine

T = TypeVar("T")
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
        is_remainder: bool = False,
    ) -> None:
        self._settings = settings
        is_from_first_release = recorded is not None and RULES not in recorded
        layout = recorded_layout(settings, recorded)
        recorded = recorded or {}
        has_nested_types = any(datatypes.nested_parts(type_)[0] for type_ in declared_types.values())
        options = OpenOptions(
            label=label,
            settings=layout.settings,
            declared_types=declared_types,
            header_hints={loose_name(name) for name in (*declared_types, *expected_columns)},
            is_from_first_release=is_from_first_release,
            earlier_header_line=layout.earlier_header_line,
            # Only the rows tell which fields a declared struct gains.
            header_only=header_only and not has_nested_types,
            for_shortcut=for_shortcut,
            quarantine=quarantine,
        )
        read = read_remainder if is_remainder else _parse
        #: The rows as the file has them.
        self.cells = _with_declared_spelling(read(engine, path, options), options)
        self.parsed = unfold_declared(engine, self.cells, options)
        if for_shortcut and not self.parsed.rows and not self.parsed.unnumbered:
            raise NoShortcutError
        #: The type of each column, or None if neither the declaration nor a value gives one.
        self.columns = {column.name: _column_type(column, declared_types, label) for column in self.parsed.columns}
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
        detected[CURRENCIES] = self.converter.currencies or None
        unset = {name: value for name, value in detected.items() if getattr(self._settings, name, None) is None}
        return {**{name: value for name, value in unset.items() if value is not None}, RULES: CURRENT_RULES}

    @property
    def remarks(self) -> Sequence[str]:
        """Sentences about the lines that are left out or in doubt, for a build to show when the file is new."""
        return self.parsed.remarks


def _with_declared_spelling(parsed: ParsedFile, options: OpenOptions) -> ParsedFile:
    # The first release accepted JSON without a declared key, and kept a similar key as a column of its own.
    loosely = not (options.is_from_first_release and parsed.sparse)
    names = declared_spellings([column.name for column in parsed.columns], options.declared_types, loosely=loosely)
    return replace(parsed, columns=[replace(each, name=name) for each, name in zip(parsed.columns, names, strict=True)])


def _column_type(column: FileColumn, declared_types: Mapping[str, str], label: str) -> str | None:
    """Return the type in which a column is stored, or raise if Iceberg has none for its values."""
    declared, found = declared_types.get(column.name), column.inferred_type
    try:
        if declared and found:
            return datatypes.storable_type(datatypes.with_added_fields(declared, found))
        return declared or (found and datatypes.storable_type(found))
    except ForgeError as error:
        message = f'Column "{column.name}": {error.problems[0].message}'
        raise ColumnError(column.name, message, Location(label), "Declare it as text.") from None


def likely_rows_setting(engine: Engine, path: Path, label: str) -> str | None:
    """Return the value for `read.rows` if the file is a JSON document with the rows inside it."""
    path, file_format, _ = _unpack(path, label, None, engine.temporary_folder())
    return likely_rows_path(path, label) if file_format is JSON else None


def _parse(engine: Engine, path: Path, options: OpenOptions) -> ParsedFile:
    """Unpack the file, find its format, and let that format's reader split it into cells."""
    folder, label = engine.temporary_folder(), options.label
    if options.header_only and suffix_of(label) in DELIMITED.suffixes:
        path = header_sample(path, folder)
    path, file_format, encoding = _unpack(path, label, options.settings.encoding, folder)
    if file_format.is_read_by_duckdb and not engine.can_access(path):
        path = Path(shutil.copyfile(path, folder / "copy"))
    parsed: ParsedFile = file_format.load_reader()(engine, path, options)
    return replace(parsed, detected={"encoding": encoding, **parsed.detected})


def _unpack(path: Path, label: str, encoding: str | None, folder: Path) -> tuple[Path, FileFormat, str | None]:
    """Return the file as its reader takes it, its format, and if it is text the encoding that it was in."""
    path = decompress(path, label, folder)
    if file_format := find_format(label, first_bytes(path, _SIGNATURE_BYTES), is_text=False):
        return path, file_format, None
    path, encoding = to_utf8(path, label, encoding, folder)
    start = first_bytes(path, _SIGNATURE_BYTES).lstrip(codecs.BOM_UTF8 + b" \r\n\t")
    return path, find_format(label, start, is_text=True) or DELIMITED, encoding
