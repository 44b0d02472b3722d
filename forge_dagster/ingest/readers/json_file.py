"""Reads JSON Lines, JSON files with an array of objects, and the rows that `read.rows` finds inside a document.

Each key is a column. Values become text cells with all of their digits, and the kinds of value that a column has had
give its type. A nested object or array is JSON text here, which `nested_cells.py` unfolds if it is declared.
"""

from decimal import Decimal
from pathlib import Path
from typing import Any

from forge_dagster.core.errors import Location
from forge_dagster.ingest.readers import limits
from forge_dagster.ingest.readers.cells import BadRows, FileColumn, OpenOptions, ParsedFile, RowSpool
from forge_dagster.ingest.readers.errors import UnreadableFileError
from forge_dagster.ingest.readers.formats import suffix_of
from forge_dagster.ingest.readers.json_parser import json_values
from forge_dagster.ingest.readers.json_rows import likely_rows_path, rows_at
from forge_dagster.ingest.readers.json_values import LongNumber, infer_type, to_json, value_kind
from forge_dagster.ingest.readers.names import clean_column_names, clean_name, loose_name
from forge_dagster.sql.engine import Engine


def read_json(engine: Engine, path: Path, options: OpenOptions) -> ParsedFile:
    """Split a file into cells. All of it is parsed even for `header_only`, since any row may bring a new key."""
    label, rows_path = options.label, options.settings.rows
    spool = RowSpool(engine)
    bad_rows = BadRows(engine, options)
    keys = _Keys()
    row_count = 0
    for line, row in rows_at(path, label, rows_path) if rows_path else json_values(path, label, bad_rows.add_or_raise):
        try:
            values = keys.values_of(row, Location(label, line))
        except _BadRowError as error:
            bad_rows.add_or_raise(error, _to_cells([row], label, line)[0] or "null")
            continue
        row_count += 1
        if not options.header_only:
            spool.add(line, _to_cells(values, label, line))

    names = clean_column_names(keys.names, Location(label, 1))
    columns = [
        FileColumn(
            name, f"c{index}", inferred_type=infer_type(kinds), machine_numbers=Decimal in kinds or LongNumber in kinds
        )
        for index, (name, kinds) in enumerate(zip(names, keys.kinds, strict=True))
    ]
    may_hold_rows = row_count == 1 and not rows_path and not options.header_only and suffix_of(label) == ".json"
    remarks = _remarks_on_single_row(path, options) if may_hold_rows and not bad_rows.query() else []
    return ParsedFile(spool.query(len(columns)), columns, sparse=True, remarks=remarks, bad_rows_sql=bad_rows.query())


class _BadRowError(UnreadableFileError):
    """One value of the file cannot be a row."""


class _Keys:
    """The keys that a file has had so far. Those that differ only in case are one column."""

    def __init__(self) -> None:
        #: For each column, the first spelling of its key and the kinds of its values.
        self.names: list[str] = []
        self.kinds: list[set[type | None]] = []
        self._position_by_key: dict[str, int] = {}
        self._position_by_lower_name: dict[str, int] = {}

    def values_of(self, row: Any, location: Location) -> list[Any]:
        """Return a row's values in the order of the columns, and note their kinds."""
        if not isinstance(row, dict):
            raise _BadRowError("This is not a JSON object.", location, _not_an_object_hint(row))
        positions = self._position_by_key
        if not row.keys() <= positions.keys():
            self._add([key for key in row if key not in positions], location)
        if len(positions) > len(self.names):
            self._require_distinct(row, location)
        values: list[Any] = [None] * len(self.names)
        for key, value in row.items():
            position = positions[key]
            values[position] = value
            # Most values are text, and skipping the call for them is noticeably faster.
            self.kinds[position].add(str if type(value) is str else value_kind(value))
        return values

    def _add(self, keys: list[str], location: Location) -> None:
        # Keys have to be valid text, like values.
        _to_cells(keys, location.file, location.line or 1)
        for key in keys:
            position = self._position_by_lower_name.setdefault(clean_name(key).lower() or key, len(self.names))
            self._position_by_key[key] = position
            if position == len(self.names):
                self.names.append(key)
                self.kinds.append(set())
        limits.validate_column_count(len(self.names), location)

    def _require_distinct(self, row: dict[str, Any], location: Location) -> None:
        seen: dict[int, str] = {}
        for key in row:
            if (other := seen.setdefault(self._position_by_key[key], key)) != key:
                message = f'This row has both "{other}" and "{key}", which are the same column.'
                raise _BadRowError(message, location, "Rename one of them in the file.")


def _not_an_object_hint(value: Any) -> str:
    hint = 'Write each row as {"column": value}.'
    if isinstance(value, list):
        hint += " If the rows lie in a list inside the document, say where with read: {rows: ...}."
    return hint


def _remarks_on_single_row(path: Path, options: OpenOptions) -> list[str]:
    """Remark on a document that is read as one row, but looks like an API's answer with the rows inside."""
    rows_path = likely_rows_path(path, options.label)
    if rows_path is None or loose_name(rows_path.partition(".")[0]) in options.header_hints:
        return []
    return [f"The whole document is read as one row. For a row per record, set read: {{rows: {rows_path}}}."]


def _to_cells(values: list[Any], label: str, line: int) -> list[str | None]:
    """Return the values as text, or raise if one nests too deeply or is not valid Unicode."""
    try:
        cells = [value if value is None or type(value) is str else to_json(value) for value in values]
        "".join(filter(None, cells)).encode()
    except RecursionError:
        raise limits.too_deep_error(Location(label, line)) from None
    except UnicodeEncodeError:
        message = "This text holds half of a character."
        raise UnreadableFileError(message, Location(label, line), "Mend its \\u escape.") from None
    return cells
