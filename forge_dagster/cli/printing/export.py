"""Prints a query's result as a table, or exports it as CSV, JSON, Parquet or an Excel workbook."""

import re
import shutil
import sys
from pathlib import Path

from forge_dagster.cli.output import print_note, print_table, print_warning, printable
from forge_dagster.core import datatypes
from forge_dagster.core.errors import InvalidError
from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.wording import pluralize
from forge_dagster.sql.engine import Engine

_MAX_PRINTED_ROWS = 100
_COPY_OPTIONS = {"csv": "FORMAT csv, HEADER", "json": "FORMAT json, ARRAY true", "parquet": "FORMAT parquet"}
#: A CSV field that starts with =, @, + or -, unless it is just a signed number.
_FORMULA = re.compile(rb'(?m)(?:^|,)"?(?:[=@]|[-+](?!inf|[\d.]+(?:e[-+]\d+)?"?(?:,|$)))')
_SCAN_BYTES = 4 * 1024 * 1024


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
    # DuckDB can write only to its own temporary folder. A query that fails also leaves the target as it was.
    draft = engine.temporary_folder() / "result"
    if file_format == "xlsx":
        from forge_dagster.cli.printing.workbook import write_workbook

        write_workbook(engine, query, draft)
    else:
        select_list = ", ".join(
            f"{_exported_value_sql(ident(name), type_, file_format)} AS {ident(name)}"
            for name, type_ in engine.describe(query)
        )
        engine.execute(f"COPY (SELECT {select_list} FROM ({query})) TO {literal(draft)} ({_COPY_OPTIONS[file_format]})")
    if file_format == "csv" and _has_formulas(draft):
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


def _has_formulas(csv: Path) -> bool:
    """Return whether a spreadsheet would take any field of a CSV file for a formula."""
    with csv.open("rb") as file:
        while lines := file.readlines(_SCAN_BYTES):
            if _FORMULA.search(b"".join(lines)):
                return True
    return False


def _exported_value_sql(value: str, type_: str, file_format: str) -> str:
    """Return SQL for a value in a form that the format can hold exactly."""
    if file_format == "json" and type_ in datatypes.FLOATS:
        # JSON has no number for NaN or infinity, so those become strings.
        return f"if(isfinite({value}), to_json({value}), to_json({value}::TEXT))"
    if "HUGEINT" in type_:
        # A sum of integers has this type, which DuckDB would write to Parquet as a double.
        return datatypes.to_storable_sql(value, type_)
    return value
