"""JSON Lines, and JSON files with an array of objects.

Python parses them because it can keep a number's digits as written; DuckDB would round them to a double.
"""

import json
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from forge_dagster.datatypes import TEXT
from forge_dagster.engine.session import Engine
from forge_dagster.errors import ForgeError, Place
from forge_dagster.readers.cells import BATCH, Cells, Column, Spool, column_names

_SPACE = re.compile(r"\s*")


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f'the key "{max(keys, key=keys.count)}" occurs twice')
    return row


_DECODER = json.JSONDecoder(parse_float=Decimal, parse_constant=Decimal, object_pairs_hook=_without_duplicates)


def read_json(engine: Engine, path: Path, label: str, header_only: bool) -> Cells:
    spool, rows = Spool(engine), _rows(path, label)
    kinds: dict[str, set[type]] = {}
    while batch := list(islice(rows, BATCH)):
        lines, objects = zip(*batch, strict=True)
        for keys in dict.fromkeys(map(tuple, objects)):
            kinds.update({key: set() for key in keys if key not in kinds})
        columns = [[row.get(key) for row in objects] for key in kinds]
        for seen, values in zip(kinds.values(), columns, strict=True):
            seen |= _kinds(values)
        if not header_only:
            try:
                spool.add(lines, ([None if value is None else _text(value) for value in values] for values in columns))
            except UnicodeEncodeError as error:
                line = next(line for line, row in batch if error.object in map(_text, row.values()))
                raise ForgeError(
                    "This text holds half of a character.", Place(label, line), "Mend its \\u escape."
                ) from None
    names = column_names(list(kinds), Place(label, 1))
    found = [
        Column(name, f"c{index}", natural=_natural(seen), plain=Decimal in seen)
        for index, (name, seen) in enumerate(zip(names, kinds.values(), strict=True))
    ]
    return Cells(spool.query(len(found)), found, sparse=True)


def _kinds(values: Sequence[Any]) -> set[type]:
    """The values' types. A number too long for BIGINT or DOUBLE stays text, which keeps its digits."""
    kinds = set(map(type, values)) - {type(None)}
    if int in kinds and any(type(value) is int and abs(value) >= 2**63 for value in values):
        kinds.add(str)
    if Decimal in kinds and any(
        type(v) is Decimal and len(bytes(v.as_tuple().digits).rstrip(b"\0")) > 17 for v in values
    ):
        kinds.add(str)
    return kinds


def _natural(kinds: set[type]) -> str | None:
    if not kinds:
        return None
    return (
        "BOOLEAN" if kinds == {bool} else "BIGINT" if kinds == {int} else "DOUBLE" if kinds <= {int, Decimal} else TEXT
    )


def _text(value: Any, nested: bool = False) -> str:
    if type(value) is str and not nested:
        return value
    if type(value) is int:
        return str(value)
    if type(value) is Decimal:
        return format(value, "f") if abs(value.adjusted()) < 40 else str(value)
    if isinstance(value, dict):
        return "{" + ",".join(f"{_text(key, True)}:{_text(item, True)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_text(item, True) for item in value) + "]"
    return json.dumps(value, ensure_ascii=False)


def _rows(path: Path, label: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for line, value in _values(path, label):
        if not isinstance(value, dict):
            raise ForgeError("This is not a JSON object.", Place(label, line), 'Write each row as {"column": value}.')
        yield line, value


def _values(path: Path, label: str) -> Iterator[tuple[int, Any]]:
    """Line by line where the first line is a whole object. Otherwise the file is one text."""
    with path.open(encoding="utf-8-sig") as file:
        first = next(filter(None, map(str.strip, file)), "")
        file.seek(0)
        if not (first.startswith("{") and first.endswith("}")):
            yield from _in_text(file.read(), label, 1)
            return
        for line, text in enumerate(file, 1):
            try:
                yield line, _DECODER.decode(text)
            except (ValueError, RecursionError):
                yield from _in_text(text.rstrip(), label, line)


def _in_text(text: str, label: str, first_line: int) -> Iterator[tuple[int, Any]]:
    """The elements of an array, or the values that follow each other."""

    def skip(position: int) -> int:
        space = _SPACE.match(text, position)
        return space.end() if space else position

    position, line, counted_to = skip(0), first_line, 0
    in_array = text.startswith("[", position)
    position = skip(position + in_array)
    try:
        while not (text.startswith("]", position) if in_array else position == len(text)):
            line, counted_to = line + text.count("\n", counted_to, position), position
            value, position = _DECODER.raw_decode(text, position)
            yield line, value
            position = skip(position)
            if in_array and not text.startswith("]", position):
                if not text.startswith(",", position):
                    raise json.JSONDecodeError("Expecting , or ]", text, position)
                position = skip(position + 1)
        if in_array and skip(position + 1) < len(text):
            raise json.JSONDecodeError("Text follows the array", text, skip(position + 1))
    except json.JSONDecodeError as error:
        place = Place(label, first_line + error.lineno - 1)
        raise ForgeError(
            f"This is not valid JSON: {error.msg} (character {error.colno}).", place, "Mend the file."
        ) from None
    except (ValueError, RecursionError) as error:
        raise ForgeError(f"This JSON cannot be read: {error}.", Place(label, line), "Mend the file.") from None
