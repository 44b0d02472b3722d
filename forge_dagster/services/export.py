"""Writes a query's result as CSV, JSON, Parquet or an Excel workbook, for the command line and for downloads."""

import re
from pathlib import Path

from forge_dagster.core import datatypes
from forge_dagster.core.quoting import ident, literal
from forge_dagster.sql.engine import Engine

_COPY_OPTIONS = {"csv": "FORMAT csv, HEADER", "json": "FORMAT json, ARRAY true", "parquet": "FORMAT parquet"}
#: A CSV field that starts with =, @, + or -, unless it is just a signed number.
_FORMULA = re.compile(rb'(?m)(?:^|,)"?(?:[=@]|[-+](?!inf|[\d.]+(?:e[-+]\d+)?"?(?:,|$)))')
_SCAN_BYTES = 4 * 1024 * 1024


def write_rows(engine: Engine, query: str, file_format: str) -> Path:
    """Write all rows of a query to a file that lasts as long as the engine. DuckDB may write nowhere else."""
    path = engine.temporary_folder() / "result"
    if file_format == "xlsx":
        from forge_dagster.services.workbook import write_workbook

        write_workbook(engine, query, path)
        return path
    select_list = ", ".join(
        f"{_exported_value_sql(ident(name), type_, file_format)} AS {ident(name)}"
        for name, type_ in engine.describe(query)
    )
    engine.execute(f"COPY (SELECT {select_list} FROM ({query})) TO {literal(path)} ({_COPY_OPTIONS[file_format]})")
    return path


def without_formulas_sql(text: str) -> str:
    """Return SQL that puts an apostrophe before a text which a spreadsheet would run if it found it in a CSV file."""
    return f"if(regexp_matches({text}, '^\\s*[-=+@]'), '''' || {text}, {text})"


def has_formulas(csv: Path) -> bool:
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
