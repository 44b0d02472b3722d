"""Writes a query's result as an Excel workbook, in which every value is data and none is a formula."""

import re
from datetime import date, time
from decimal import Decimal
from math import isfinite
from pathlib import Path
from typing import Any

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell

from forge_dagster.core import datatypes
from forge_dagster.core.errors import ErrorCode, InvalidError
from forge_dagster.core.quoting import ident
from forge_dagster.ingest.readers.sheets.base import MAX_EXCEL_ROWS
from forge_dagster.sql.engine import Engine

_MAX_CELL_CHARACTERS = 32_767
#: Excel rounds a number to this many significant digits.
_MAX_DIGITS = 15
#: What XML cannot hold or would change, and what Excel would take for the escape of such a character.
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def write_workbook(engine: Engine, query: str, path: Path) -> None:
    """Write one sheet. Instants are in UTC, and a value that Excel cannot hold exactly is written as text."""
    columns = engine.describe(query)
    select_list = ", ".join(
        f"{_cell_value_sql(ident(name), type_)} AS c{number}" for number, (name, type_) in enumerate(columns)
    )
    table = engine.materialize(f"SELECT {select_list} FROM ({query}) LIMIT {MAX_EXCEL_ROWS}")
    _require_fit(engine, table)

    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet("Result")
    sheet.append([_cell(sheet, name) for name, _ in columns])
    result = engine.connection.execute(f"FROM {table}")
    while batch := result.fetchmany(10_000):
        for row in batch:
            sheet.append([_cell(sheet, value) for value in row])
    workbook.save(path)


def _require_fit(engine: Engine, table: str) -> None:
    """Raise if a sheet cannot hold all rows below its header, or a cell cannot hold one of the values."""
    lengths = f"SELECT length(COLUMNS(*)::TEXT) FROM {table}"
    if engine.count(f"FROM {table}") == MAX_EXCEL_ROWS:
        message = f"A sheet holds {MAX_EXCEL_ROWS - 1:,} rows, and the result has more."
    elif engine.exists(f"FROM ({lengths}) WHERE greatest(*COLUMNS(*)) > {_MAX_CELL_CHARACTERS}"):
        message = f"A cell holds {_MAX_CELL_CHARACTERS:,} characters, and a value has more."
    else:
        return
    raise InvalidError(message, hint="Use --format parquet.", code=ErrorCode.LIMIT_EXCEEDED)


def _cell_value_sql(value: str, type_: str) -> str:
    """Return SQL for a value in a type that Excel has. Any other type becomes text."""
    if type_ == datatypes.INSTANT:
        return f"{value}::TIMESTAMP"
    is_native = datatypes.is_number(type_) or type_.endswith("INT") or type_ in ("BOOLEAN", "TIME", *datatypes.TIMES)
    return value if is_native else f"{value}::TEXT"


def _fits_natively(value: Any) -> bool:
    """Return whether Excel can hold a value exactly as a number, a date or a time."""
    match value:
        case int() | Decimal():
            significant_digits = "".join(map(str, Decimal(value).as_tuple().digits)).rstrip("0")
            return len(significant_digits) <= _MAX_DIGITS
        case float():
            return isfinite(value)
        case date():
            # Excel has no earlier dates, and takes 1900 for a leap year.
            return value.year > 1900
    return value is None or isinstance(value, time)


def _cell(sheet: Any, value: Any) -> Any:
    """Return what to append for a value. Text gets an explicit type, or a leading = would make it a formula."""
    if _fits_natively(value):
        return value
    cell = WriteOnlyCell(sheet, _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", str(value)))
    cell.data_type = "s"
    return cell
