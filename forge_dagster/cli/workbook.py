"""A query's result as an Excel workbook, in which every value is data and none a formula."""

import re
import shutil
from datetime import date, time
from decimal import Decimal
from math import isfinite
from pathlib import Path
from typing import Any

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell

from forge_dagster.core import datatypes
from forge_dagster.core.errors import InvalidError
from forge_dagster.core.quoting import ident
from forge_dagster.ingest.readers.workbook import MAX_EXCEL_ROWS
from forge_dagster.sql.engine import Engine

_MOST_CHARACTERS, _MOST_DIGITS = 32_767, 15
#: What XML cannot hold or would change, and what Excel would take for the escape of such a character.
_ESCAPED = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def write_workbook(engine: Engine, query: str, target: Path) -> None:
    """Instants are in UTC. What Excel would round or could not date is text."""
    columns = engine.describe(query)
    picks = ", ".join(f"{_typed(ident(name), type_)} AS c{number}" for number, (name, type_) in enumerate(columns))
    rows = f"FROM {engine.materialize(f'SELECT {picks} FROM ({query}) LIMIT {MAX_EXCEL_ROWS}')}"
    if engine.count(rows) == MAX_EXCEL_ROWS:
        raise InvalidError(
            f"A sheet holds {MAX_EXCEL_ROWS - 1:,} rows, and the result has more.", hint="Use --format parquet."
        )
    if engine.exists(f"FROM (SELECT length(COLUMNS(*)::TEXT) {rows}) WHERE greatest(*COLUMNS(*)) > {_MOST_CHARACTERS}"):
        raise InvalidError(
            f"A cell holds {_MOST_CHARACTERS:,} characters, and a value has more.", hint="Use --format parquet."
        )
    book = Workbook(write_only=True)
    sheet = book.create_sheet("Result")
    sheet.append([_cell(sheet, name) for name, _ in columns])
    result = engine.connection.execute(rows)
    while batch := result.fetchmany(10_000):
        for row in batch:
            sheet.append([_cell(sheet, value) for value in row])
    draft = engine.temporary_folder() / "result"
    book.save(draft)
    shutil.copyfile(draft, target)


def _typed(value: str, type_: str) -> str:
    if type_ == datatypes.INSTANT:
        return f"{value}::TIMESTAMP"
    is_native = datatypes.is_number(type_) or type_.endswith("INT") or type_ in ("BOOLEAN", "TIME", *datatypes.TIMES)
    return value if is_native else f"{value}::TEXT"


def _is_held(value: Any) -> bool:
    match value:
        case int() | Decimal():
            return len(bytes(Decimal(value).as_tuple().digits).rstrip(b"\0")) <= _MOST_DIGITS
        case float():
            return isfinite(value)
        case date():
            return value.year > 1900
    return value is None or isinstance(value, time)


def _cell(sheet: Any, value: Any) -> Any:
    if _is_held(value):
        return value
    cell = WriteOnlyCell(sheet, _ESCAPED.sub(lambda found: f"_x{ord(found[0]):04X}_", str(value)))
    cell.data_type = "s"
    return cell
