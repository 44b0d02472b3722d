"""Finds out how a file writes numbers and dates.

Some values can only be read once the file's *conventions* are known: `1.234` needs the decimal mark, and `03/04/2024`
the order of day and month. Each convention is taken from the first value that allows only one reading, and then holds
for the whole file. A value that needs one that the file never shows is refused, and not guessed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from forge_dagster.config.read_settings import EXCEL_DATE_FORMAT, ReadSettings
from forge_dagster.core import datatypes
from forge_dagster.core.datatypes import TEXT
from forge_dagster.ingest.readers.cells import LINE, FileColumn
from forge_dagster.sql.casts import dates, numbers
from forge_dagster.sql.casts.values import Conventions, trimmed_cell_sql
from forge_dagster.sql.engine import Engine


def known_conventions(settings: ReadSettings, recorded: Conventions) -> Conventions:
    """Return the conventions that an earlier reading of a file has found, overruled by the settings."""
    serial = recorded.serial or None
    if settings.date_format:
        serial = True if settings.date_format == EXCEL_DATE_FORMAT else None
    return replace(recorded, decimal=settings.decimal or recorded.decimal, serial=serial)


def detect_conventions(
    engine: Engine,
    rows: str,
    types: Mapping[FileColumn, str],
    settings: ReadSettings,
    known: Mapping[int, Conventions],
    file_number: str = "0",
) -> dict[int, Conventions]:
    """Return the `known` conventions of some files, with each missing one taken from the first row that shows it.

    Args:
        types: The type that each column is to have.
        file_number: SQL for the key in `known` of the file that a row is from.
    """
    texts = {column: type_ for column, type_ in types.items() if column.cell_type == TEXT}
    date_columns = [column for column, type_ in texts.items() if type_ in datatypes.TIMES]
    number_columns = [
        column for column, type_ in texts.items() if datatypes.is_number(type_) and not column.machine_numbers
    ]

    def clues(columns: Sequence[FileColumn], clue: Callable[[str], str]) -> str:
        cells = ", ".join(column.cell for column in columns)
        return f"list_transform([{cells}], lambda cell: {clue(trimmed_cell_sql('cell', TEXT, settings))})"

    # For each convention, the list of what a row's cells show, and the aggregate that concludes from those lists.
    searches = {}
    if number_columns:
        searches["decimal"] = clues(number_columns, numbers.detect_decimal_mark), _first_clue_sql("decimal")
    if date_columns:
        searches["day_first"] = clues(date_columns, dates.detect_day_first), _first_clue_sql("day_first")
    if date_columns and not settings.date_format:
        # A stray number among dates is a mistake, so it takes a column whose first value is such a number.
        firsts = ", ".join(f"arg_min(serial[{position + 1}], {LINE})" for position in range(len(date_columns)))
        searches["serial"] = clues(date_columns, dates.is_excel_serial), f"nullif(list_bool_or([{firsts}]), false)"
    names = [name for name in searches if any(getattr(conventions, name) is None for conventions in known.values())]

    detected = dict(known)
    if names:
        lists = ", ".join(f"{searches[name][0]} AS {name}" for name in names)
        conclusions = ", ".join(searches[name][1] for name in names)
        with_clues = f"SELECT {file_number} AS file, {LINE}, {lists} FROM ({rows})"
        for file, *values in engine.rows(f"SELECT file, {conclusions} FROM ({with_clues}) GROUP BY file"):
            for name, value in zip(names, values, strict=True):
                if getattr(known[file], name) is None:
                    detected[file] = replace(detected[file], **{name: value})
    return detected


def _first_clue_sql(clues: str) -> str:
    """Return the aggregate for the first item of these lists that is not NULL, in the first row that has one."""
    return f"arg_min(list_any_value({clues}), {LINE})"
