"""Prints a query's result as a table, or exports it as CSV, JSON, Parquet or an Excel workbook."""

import shutil
import sys
from pathlib import Path

from forge_dagster.cli.output import print_note, print_table, print_warning, printable
from forge_dagster.core import datatypes
from forge_dagster.core.errors import InvalidError
from forge_dagster.core.wording import pluralize
from forge_dagster.services.export import has_formulas, write_rows
from forge_dagster.sql.engine import Engine

_MAX_PRINTED_ROWS = 100


def print_rows(engine: Engine, query: str) -> None:
    """Print the first rows of a query as a table, and say how many there are."""
    columns = engine.columns(query)
    rows = engine.sample(query, _MAX_PRINTED_ROWS + 1)
    numeric = [name for name, type_ in columns.items() if datatypes.is_number(type_) or type_.endswith("INT")]
    print_table(list(columns), (list(row.values()) for row in rows[:_MAX_PRINTED_ROWS]), right=numeric)
    if len(rows) > _MAX_PRINTED_ROWS:
        print_note(f"The first {_MAX_PRINTED_ROWS} of {engine.count(query):,} rows. --format csv gives all.")
    else:
        print_note(pluralize(len(rows), "row"))


def export_rows(engine: Engine, query: str, file_format: str, target: Path | None) -> None:
    """Write all rows of a query to a file, or without a `target` to standard output."""
    if target and (target.is_dir() or not target.parent.is_dir()):
        raise InvalidError(f"{target} cannot be written.", hint="Name a file in a folder that exists.")
    # A query that fails leaves the target as it was.
    draft = write_rows(engine, query, file_format)
    if file_format == "csv" and has_formulas(draft):
        print_warning("A spreadsheet may run some of these values as formulas. For one, use --format xlsx.")
    _copy_out(draft, target)


def _copy_out(draft: Path, target: Path | None) -> None:
    with draft.open("rb") as result:
        if target:
            with target.open("wb") as file:
                shutil.copyfileobj(result, file)
        elif sys.stdout.isatty():
            sys.stdout.writelines(printable(line.decode(errors="replace")) for line in result)
        else:
            shutil.copyfileobj(result, sys.stdout.buffer)
