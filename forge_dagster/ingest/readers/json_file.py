"""JSON Lines, and JSON files with an array of objects, as cells that keep their types."""

import json
from decimal import Decimal
from pathlib import Path
from typing import Any

from forge_dagster.core.datatypes import TEXT
from forge_dagster.core.errors import ForgeError, Location
from forge_dagster.ingest.readers import limits
from forge_dagster.ingest.readers.cells import (
    BadRows,
    FileColumn,
    OpenOptions,
    ParsedFile,
    RowSpool,
    clean_column_names,
)
from forge_dagster.ingest.readers.json_parser import json_values
from forge_dagster.sql.engine import Engine


def read_json(engine: Engine, path: Path, opening: OpenOptions) -> ParsedFile:
    spool, bad, label = RowSpool(engine), BadRows(engine, opening), opening.label
    kinds: dict[str, set[type | None]] = {}
    for line, row in json_values(path, label, bad.add_or_raise):
        if not isinstance(row, dict):
            error = ForgeError(
                "This is not a JSON object.", Location(label, line), 'Write each row as {"column": value}.'
            )
            bad.add_or_raise(error, _cells([row], label, line)[0] or "null")
            continue
        if not row.keys() <= kinds.keys():
            kinds |= {key: set() for key in row if key not in kinds}
            limits.validate_column_count(len(kinds), Location(label, line))
            _cells(list(row), label, line)
        for key, value in row.items():
            kinds[key].add(str if type(value) is str else _kind(value))
        if not opening.header_only:
            spool.add(line, _cells(list(map(row.get, kinds)), label, line))
    names = clean_column_names(list(kinds), Location(label, 1))
    found = [
        FileColumn(
            name,
            f"c{index}",
            inferred_type=_natural(seen - {None}),
            machine_numbers=not seen.isdisjoint((Decimal, _LongNumber)),
        )
        for index, (name, seen) in enumerate(zip(names, kinds.values(), strict=True))
    ]
    return ParsedFile(spool.query(len(found)), found, sparse=True, bad_rows_sql=bad.query())


class _LongNumber:
    """The kind of a number too long for BIGINT or DOUBLE. It stays text, which keeps its digits."""


def _kind(value: Any) -> type | None:
    if type(value) is int and abs(value) >= 2**63:
        return _LongNumber
    if type(value) is Decimal and len(str(value)) > 17 and len(bytes(value.as_tuple().digits).rstrip(b"\0")) > 17:
        return _LongNumber
    return None if value is None else type(value)


def _natural(kinds: set[type | None]) -> str | None:
    if not kinds:
        return None
    return (
        "BOOLEAN" if kinds == {bool} else "BIGINT" if kinds == {int} else "DOUBLE" if kinds <= {int, Decimal} else TEXT
    )


def _cells(values: list[Any], label: str, line: int) -> list[str | None]:
    try:
        cells = [value if value is None or type(value) is str else _text(value, 1) for value in values]
        "".join(filter(None, cells)).encode()
    except RecursionError:
        raise limits.too_deep_error(Location(label, line)) from None
    except UnicodeEncodeError:
        raise ForgeError(
            "This text holds half of a character.", Location(label, line), "Mend its \\u escape."
        ) from None
    return cells


def _text(value: Any, depth: int) -> str:
    if type(value) is int:
        return str(value)
    if type(value) is Decimal:
        return format(value, "f") if abs(value.adjusted()) < 40 else str(value)
    if depth > limits.MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict):
        return "{" + ",".join(f"{_text(key, depth)}:{_text(item, depth + 1)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_text(item, depth + 1) for item in value) + "]"
    return json.dumps(value, ensure_ascii=False)
