"""Reads JSON Lines, and JSON files with an array of objects.

Each key is a column. Values become text cells with all of their digits, and the kinds of value that a column has had
give its type. A nested object or array stays JSON text.
"""

import json
from decimal import Decimal
from pathlib import Path
from typing import Any

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.errors import Location
from forge_dagster.ingest.readers import limits
from forge_dagster.ingest.readers.cells import (
    BadRows,
    FileColumn,
    OpenOptions,
    ParsedFile,
    RowSpool,
    clean_column_names,
)
from forge_dagster.ingest.readers.errors import UnreadableFileError
from forge_dagster.ingest.readers.json_parser import json_values
from forge_dagster.sql.engine import Engine

#: The most significant digits that a DOUBLE is ever written with.
_DOUBLE_DIGITS = 17


class _LongNumber:
    """The kind of a number that is too long for BIGINT or DOUBLE. It stays text, which keeps its digits."""


def read_json(engine: Engine, path: Path, options: OpenOptions) -> ParsedFile:
    """Split a file into cells. All of it is parsed even for `header_only`, since any row may bring a new key."""
    label = options.label
    spool = RowSpool(engine)
    bad_rows = BadRows(engine, options)
    kinds_by_key: dict[str, set[type | None]] = {}
    for line, row in json_values(path, label, bad_rows.add_or_raise):
        if not isinstance(row, dict):
            hint = 'Write each row as {"column": value}.'
            error = UnreadableFileError("This is not a JSON object.", Location(label, line), hint)
            bad_rows.add_or_raise(error, _to_cells([row], label, line)[0] or "null")
            continue
        if not row.keys() <= kinds_by_key.keys():
            kinds_by_key |= {key: set() for key in row if key not in kinds_by_key}
            limits.validate_column_count(len(kinds_by_key), Location(label, line))
            # Keys have to be valid text, like values.
            _to_cells(list(row), label, line)
        for key, value in row.items():
            # Most values are text, and skipping the call for them is noticeably faster.
            kinds_by_key[key].add(str if type(value) is str else _kind_of(value))
        if not options.header_only:
            spool.add(line, _to_cells(list(map(row.get, kinds_by_key)), label, line))

    names = clean_column_names(list(kinds_by_key), Location(label, 1))
    columns = [
        FileColumn(
            name,
            f"c{index}",
            inferred_type=_infer_type(kinds - {None}),
            machine_numbers=Decimal in kinds or _LongNumber in kinds,
        )
        for index, (name, kinds) in enumerate(zip(names, kinds_by_key.values(), strict=True))
    ]
    return ParsedFile(spool.query(len(columns)), columns, sparse=True, bad_rows_sql=bad_rows.query())


def _kind_of(value: Any) -> type | None:
    if value is None:
        return None
    if type(value) is int and abs(value) >= 2**63:
        return _LongNumber
    # The length of the text is the cheaper test.
    if type(value) is Decimal and len(str(value)) > _DOUBLE_DIGITS:
        significant_digits = bytes(value.as_tuple().digits).rstrip(b"\0")
        if len(significant_digits) > _DOUBLE_DIGITS:
            return _LongNumber
    return type(value)


def _infer_type(kinds: set[type | None]) -> str | None:
    if not kinds:
        return None
    if kinds == {bool}:
        return "BOOLEAN"
    if kinds == {int}:
        return "BIGINT"
    if kinds <= {int, Decimal}:
        return "DOUBLE"
    return TEXT


def _to_cells(values: list[Any], label: str, line: int) -> list[str | None]:
    """Return the values as text, or raise if one nests too deeply or is not valid Unicode."""
    try:
        cells = [value if value is None or type(value) is str else _to_json(value, 1) for value in values]
        "".join(filter(None, cells)).encode()
    except RecursionError:
        raise limits.too_deep_error(Location(label, line)) from None
    except UnicodeEncodeError:
        message = "This text holds half of a character."
        raise UnreadableFileError(message, Location(label, line), "Mend its \\u escape.") from None
    return cells


def _to_json(value: Any, depth: int) -> str:
    """Return a value as JSON text. `json.dumps` cannot write a Decimal with its own digits."""
    if type(value) is int:
        return str(value)
    if type(value) is Decimal:
        return format(value, "f") if abs(value.adjusted()) < 40 else str(value)
    if depth > limits.MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict):
        members = (f"{_to_json(key, depth)}:{_to_json(item, depth + 1)}" for key, item in value.items())
        return "{" + ",".join(members) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_to_json(item, depth + 1) for item in value) + "]"
    return json.dumps(value, ensure_ascii=False)
