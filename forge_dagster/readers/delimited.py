"""CSV and TSV as text cells.

DuckDB reads a file with one row on each line. Any other file goes through Python's parser, which knows the
line on which a row starts, and names what is wrong.
"""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import TextIO

from forge_dagster.engine.session import Engine, SqlError, path_list
from forge_dagster.errors import ForgeError, Place, counted
from forge_dagster.quoting import literal
from forge_dagster.readers.cells import BATCH, LINE, Cells, Column, Spool, column_names
from forge_dagster.readers.dialect import Dialect, find_dialect
from forge_dagster.readers.encoding import blocks
from forge_dagster.specs.config import ReadSettings

_SAMPLE_LINES = 200
csv.field_size_limit(2**31 - 1)


def read_delimited(
    engine: Engine, path: Path, label: str, settings: ReadSettings, declared: Collection[str], header_only: bool
) -> Cells:
    with _open(path) as file:
        sample = list(islice(file, _SAMPLE_LINES + (settings.header_line or 0)))
    dialect = find_dialect(sample, label, declared, settings.delimiter, settings.header_line)
    if dialect is None:
        return Cells(Spool(engine).query(0), [], sparse=True, notes=[f"{label} is empty."])
    _, header = next(_records(path, label, dialect))
    names = column_names(header, Place(label, dialect.header_line))
    columns = [Column(name, f"c{index}") for index, name in enumerate(names)]
    unnamed = [column for column, cell in zip(columns, header, strict=True) if not cell.strip()]
    if header_only:
        return Cells("", columns)
    query = _by_duckdb(engine, path, dialect, len(names)) or _by_python(engine, path, label, dialect, len(names))
    filled = " OR ".join(f"{column.cell} IS NOT NULL AND trim({column.cell}) <> ''" for column in columns)
    query = f"FROM ({query}) WHERE {filled}"
    unused = [column for column in unnamed if not engine.exists(f"FROM ({query}) WHERE trim({column.cell}) <> ''")]
    reading = {"delimiter": dialect.delimiter, "header_line": dialect.header_line}
    return Cells(query, [column for column in columns if column not in unused], reading=reading)


def _open(path: Path) -> TextIO:
    return path.open(encoding="utf-8-sig", newline="")


def _records(path: Path, label: str, dialect: Dialect) -> Iterator[tuple[int, list[str]]]:
    """Each record from the header on, with its first line."""
    with _open(path) as file:
        line = dialect.header_line
        lines: Iterator[str] = islice(file, line - 1, None)
        if dialect.delimiter != " ":
            lines = _without_padding(lines, dialect.delimiter)
        reader = csv.reader(lines, delimiter=dialect.delimiter, skipinitialspace=dialect.spaced, strict=True)
        try:
            for cells in reader:
                yield line, cells
                line = dialect.header_line + reader.line_num
        except csv.Error as error:
            what = (
                "A quote opens here and never closes."
                if "end of data" in str(error)
                else "Text follows a closing quote."
            )
            hint = 'Put the whole cell in quotes, and write a quote inside it as "".'
            raise ForgeError(what, Place(label, line), hint) from None


def _without_padding(lines: Iterator[str], delimiter: str) -> Iterator[str]:
    """Drop the spaces around quoted cells, as in `1, "a, b"`, on lines that hold whole records."""
    mark = re.escape(delimiter)
    cell = re.compile(rf' *("(?:[^"]|"")*") *(?={mark}|[\r\n]|$)|([^{mark}]+)')
    inside = False
    for line in lines:
        odd = line.count('"') % 2 == 1
        if not inside and not odd and (' "' in line or '" ' in line):
            line = cell.sub(lambda found: found[1] or found[2], line)
        inside ^= odd
        yield line


def _by_duckdb(engine: Engine, path: Path, dialect: Dialect, width: int) -> str | None:
    columns = literal({f"c{index}": "VARCHAR" for index in range(width)})
    query = (
        f"SELECT * EXCLUDE (ordinality), ordinality + {dialect.header_line} AS {LINE} "
        f"FROM read_csv({path_list([path])}, auto_detect = false, header = false, skip = {dialect.header_line}, "
        f"columns = {columns}, delim = {literal(dialect.delimiter)}, quote = '\"', escape = '\"', "
        "compression = 'none', strict_mode = true, hive_partitioning = false) WITH ORDINALITY"
    )
    lines = _plain_lines(path, dialect)
    try:
        return query if lines and engine.count(query) == lines - dialect.header_line else None
    except SqlError:
        return None


def _plain_lines(path: Path, dialect: Dialect) -> int | None:
    """The number of lines up to the last that is not empty, or None if the two parsers might differ on them."""
    with _open(path) as file:
        if dialect.spaced or any(line.count('"') % 2 for line in islice(file, dialect.header_line)):
            return None
    mark = dialect.delimiter.encode()
    padded = (mark + b' "', b'\n "', b'  "', b'" ' + mark, b'" \n', b'" \r', b'"  ')
    breaks, trailing, tail = 0, 0, b""
    for block in blocks(path):
        text = tail + block
        if b'"' in text and any(sign in text for sign in padded):
            return None
        if b"\r" in text and text.count(b"\r", 0, -1) != text.count(b"\r\n"):
            return None
        content = block.rstrip(b"\r\n")
        trailing = block.count(b"\n", len(content)) + (0 if content else trailing)
        breaks, tail = breaks + block.count(b"\n"), block[-2:]
    return breaks - trailing + 1


def _by_python(engine: Engine, path: Path, label: str, dialect: Dialect, width: int) -> str:
    spool = Spool(engine)
    records = islice(_records(path, label, dialect), 1, None)
    while batch := list(islice(records, BATCH)):
        rows = [
            (line, cells) for line, cells in batch if len(cells) == width or _fits(cells, width, Place(label, line))
        ]
        if rows:
            lines, cells = zip(*rows, strict=True)
            spool.add(lines, ([row[index] or None for row in cells] for index in range(width)))
    return spool.query(width)


def _fits(cells: list[str], width: int, place: Place) -> bool:
    """Whether a row of another width than the header's holds anything. It may only have empty cells too many."""
    if not "".join(cells).strip():
        return False
    if len(cells) < width or "".join(cells[width:]).strip():
        what = f"This row has {counted(len(cells), 'cell')}, but the header has {width}."
        hint = "Mend the row, or if the header or delimiter is mistaken, set read: {header_line: ..., delimiter: ...}."
        raise ForgeError(what, place, hint)
    return True
