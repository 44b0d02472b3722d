"""A query's result on the screen or in a file."""

import re
import shutil
import sys
from pathlib import Path

from forge_dagster.cli.output import print_table, print_warnings, printable
from forge_dagster.core import datatypes
from forge_dagster.core.errors import InvalidError
from forge_dagster.core.quoting import ident, literal
from forge_dagster.core.wording import pluralize
from forge_dagster.sql.engine import Engine

_MOST_ROWS = 100
_OPTIONS = {"csv": "FORMAT csv, HEADER", "json": "FORMAT json, ARRAY true", "parquet": "FORMAT parquet"}


def print_rows(engine: Engine, query: str) -> None:
    columns = engine.columns(query)
    rows = engine.sample(query, _MOST_ROWS + 1)
    numeric = [name for name, type_ in columns.items() if datatypes.is_number(type_) or type_.endswith("INT")]
    print_table(list(columns), (list(row.values()) for row in rows[:_MOST_ROWS]), right=numeric)
    if len(rows) > _MOST_ROWS:
        print(f"The first {_MOST_ROWS} of {engine.count(query):,} rows. --format csv gives all.", file=sys.stderr)
    else:
        print(pluralize(len(rows), "row"), file=sys.stderr)


def export(engine: Engine, query: str, form: str, target: Path | None) -> None:
    if target and (target.is_dir() or not target.parent.is_dir()):
        raise InvalidError(f"{target} cannot be written.", hint="Name a file in a folder that exists.")
    if form == "xlsx" and target:
        from forge_dagster.cli.workbook import write_workbook

        return write_workbook(engine, query, target)
    picks = (f"{_exported(ident(name), type_, form)} AS {ident(name)}" for name, type_ in engine.describe(query))
    draft = engine.temporary_folder() / "result"
    engine.execute(f"COPY (SELECT {', '.join(picks)} FROM ({query})) TO {literal(draft)} ({_OPTIONS[form]})")
    if form == "csv" and _has_formulas(draft):
        print_warnings(["A spreadsheet may run some of these values as formulas. For one, use --format xlsx."])
    with draft.open("rb") as result:
        if target:
            with target.open("wb") as file:
                shutil.copyfileobj(result, file)
        elif sys.stdout.isatty():
            sys.stdout.writelines(printable(line.decode(errors="replace")) for line in result)
        else:
            shutil.copyfileobj(result, sys.stdout.buffer)
    return None


def _has_formulas(csv: Path) -> bool:
    """A negative number is none."""
    formula = re.compile(rb'(?m)(?:^|,)"?(?:[=@]|[-+](?!inf|[\d.]+(?:e[-+]\d+)?"?(?:,|$)))')
    with csv.open("rb") as file:
        return any(formula.search(b"".join(lines)) for lines in iter(lambda: file.readlines(1 << 22), []))


def _exported(value: str, type_: str, form: str) -> str:
    """Parquet would get a sum of integers as a double, and JSON has no number for NaN."""
    if form == "json" and type_ in datatypes.FLOATS:
        return f"if(isfinite({value}), to_json({value}), to_json({value}::TEXT))"
    return datatypes.stored_value(value, type_) if "HUGEINT" in type_ else value
