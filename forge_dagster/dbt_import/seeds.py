"""Turns a seed into a lookup table, with the column types that dbt would infer."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from datetime import date, datetime
from decimal import Decimal
from typing import Any, NamedTuple

from forge_dagster.dbt_import.context import Conversion
from forge_dagster.dbt_import.dialects import translate_type
from forge_dagster.dbt_import.manifest import Node
from forge_dagster.dbt_import.report import CannotConvertError

_NUMBER = re.compile(r"[+-]?((\d+|\d{1,3}(,\d{3})+)(\.\d*)?|\.\d+)([eE][+-]?\d{1,3})?")
_LOOSE_NUMBER = re.compile(r"-?[$€£¥]?[\d,]*\.?\d+[$€£¥%]?")
_OFFSET = re.compile(r":\d\d(\.\d+)?[+-](?!00:?00)\d\d")
#: The adapters whose `integer` has 32 bits. dbt gives the others a wider type.
_NARROW_INTEGERS = ("duckdb", "postgres", "redshift")


class Seed(NamedTuple):
    content: bytes
    read: dict[str, Any]
    columns: dict[str, str]


def convert_seed(conversion: Conversion, node: Node) -> None:
    seed = read_seed(conversion, node)
    dataset = conversion.new_dataset(node)
    dataset.files[".csv"] = seed.content
    dataset.add("read", seed.read)
    dataset.add("columns", seed.columns)


def read_seed(conversion: Conversion, node: Node) -> Seed:
    """Return a seed's file, with the settings that make FORGE read it as dbt does."""
    file = conversion.manifest.file_of(node)
    if file is None:
        raise CannotConvertError(f"Its file {node.original_file_path} is missing. Run dbt deps, or restore it.")
    content, delimiter = file.read_bytes(), node.config.get("delimiter") or ","
    try:
        header, *rows = csv.reader(io.StringIO(content.decode("utf-8-sig"), newline=""), delimiter=delimiter)
    except (ValueError, csv.Error):
        raise CannotConvertError("Its file is empty, or is not CSV in UTF-8. Mend it.") from None

    dialect = conversion.queries.dialect
    declared = {name.lower(): type_ for name, type_ in (node.config.get("column_types") or {}).items()}
    columns = {}
    for index, name in enumerate(each.strip() for each in header):
        cells = (row[index].strip() for row in rows if index < len(row))
        if name.lower() in declared:
            columns[name] = translate_type(declared[name.lower()], dialect)
        else:
            values = [cell for cell in cells if cell.lower() not in ("", "null")]
            columns[name] = _infer_type(values, dialect)
            if columns[name] == "text" and all(_LOOSE_NUMBER.fullmatch(value) for value in values):
                note = f'dbt reads "{name}" as numbers, by dropping signs and commas. It stays text, so convert it.'
                conversion.note(node, [note])
        if columns[name] == "timestamp" and any(_OFFSET.search(row[index]) for row in rows if index < len(row)):
            conversion.note(node, [f'The times in "{name}" are converted to UTC. dbt may have dropped their offsets.'])
    # Left to itself, FORGE would look for titles, footers and other conventions that dbt does not know.
    read: dict[str, Any] = {"delimiter": delimiter, "header_line": 1, "skip_footer": 0, "decimal": "."}
    if nulls := sorted({cell for row in rows for cell in row if cell.lower() == "null"}):
        read["nulls"] = nulls
    return Seed(content, read, columns)


def _infer_type(values: Sequence[str], dialect: str) -> str:
    """Return the first of dbt's types that all values fit."""
    if all(map(_NUMBER.fullmatch, values)):
        numbers = [Decimal(value.replace(",", "")) for value in values]
        if any(number != number.to_integral_value() for number in numbers):
            return "double"
        largest = max(map(abs, numbers), default=0)
        if largest < 2**31 and dialect in _NARROW_INTEGERS:
            return "integer"
        return "bigint" if largest < 2**63 else "decimal(38,0)"
    if all(re.match(r"\d{4}-\d\d-\d\d", value) for value in values):
        if _all_parse(date.fromisoformat, values):
            return "date"
        if _all_parse(datetime.fromisoformat, values) and _have_one_form(values):
            return "timestamp"
    return "boolean" if all(value.lower() in ("true", "false") for value in values) else "text"


def _have_one_form(timestamps: Sequence[str]) -> bool:
    """dbt takes either a space and whole seconds in all of them, or ISO's T in all of them."""
    is_plain = all(len(value) == len("2024-01-31 12:00:00") and value[10] == " " for value in timestamps)
    return is_plain or all(value[10:11] == "T" for value in timestamps)


def _all_parse(parse: Callable[[str], object], values: Sequence[str]) -> bool:
    try:
        for value in values:
            parse(value)
    except ValueError:
        return False
    return True
