"""CSV and TSV as text cells.

DuckDB reads a file with one row on each line. Any other file goes through Python's parser, which knows the
line on which a row starts, and names what is wrong.
"""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from forge_dagster.core.errors import ForgeError, Location
from forge_dagster.core.quoting import literal
from forge_dagster.core.wording import pluralize
from forge_dagster.ingest.readers import limits
from forge_dagster.ingest.readers.cells import (
    LINE,
    BadRows,
    FileColumn,
    OpenOptions,
    ParsedFile,
    RowSpool,
    clean_column_names,
)
from forge_dagster.ingest.readers.dialect import SAMPLE_LINES, Dialect, csv_reader, detect_dialect
from forge_dagster.ingest.readers.encoding import BLOCK_SIZE, read_blocks
from forge_dagster.sql.engine import Engine, SqlError, path_list_sql

csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_LINE_LENGTH))


def read_delimited(engine: Engine, path: Path, opening: OpenOptions) -> ParsedFile:
    label = opening.label
    dialect = detect_dialect(_sample(path, opening), label, opening.header_hints, opening.settings)
    if dialect is None:
        return ParsedFile.empty(engine, label)
    _, header = next(_records(path, label, dialect))
    names = clean_column_names(header, Location(label, dialect.header_line))
    columns = [FileColumn(name, f"c{index}") for index, name in enumerate(names)]
    unnamed = [column for column, cell in zip(columns, header, strict=True) if not cell.strip()]
    if opening.header_only:
        return ParsedFile("", columns)
    bad = BadRows(engine, opening)
    query = _by_duckdb(engine, path, dialect, len(names)) or _by_python(engine, path, label, dialect, len(names), bad)
    filled = " ".join(f"WHEN {_is_filled(column)} THEN true" for column in columns)
    query = f"FROM ({query}) WHERE CASE {filled} END"
    checks = ", ".join(f"bool_or({_is_filled(column)})" for column in unnamed)
    used = engine.rows(f"SELECT {checks} FROM ({query})")[0] if unnamed else ()
    unused = {column for column, is_used in zip(unnamed, used, strict=True) if not is_used}
    reading = {"delimiter": dialect.delimiter, "header_line": dialect.header_line}
    return ParsedFile(
        query, [column for column in columns if column not in unused], detected=reading, bad_rows_sql=bad.query()
    )


def _is_filled(column: FileColumn) -> str:
    return rf"regexp_matches({column.cell}, '[^\s\pZ]')"


def _lines(path: Path, label: str) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        for number, line in enumerate(iter(lambda: file.readline(limits.MAX_LINE_LENGTH + 1), ""), 1):
            if len(line) > limits.MAX_LINE_LENGTH:
                raise limits.too_long_error("line", Location(label, number))
            yield line


def _sample(path: Path, opening: OpenOptions) -> list[str]:
    """The first lines, as far as they are short enough to try each delimiter on."""
    sample: list[str] = []
    size = 0
    for line in islice(_lines(path, opening.label), SAMPLE_LINES + (opening.settings.header_line or 0)):
        if sample and (size := size + len(line)) > BLOCK_SIZE:
            break
        sample.append(line[:BLOCK_SIZE])
    return sample


def _records(path: Path, label: str, dialect: Dialect) -> Iterator[tuple[int, list[str]]]:
    """Each record from the header on, with its first line."""
    line = dialect.header_line
    lines: Iterator[str] = islice(_lines(path, label), line - 1, None)
    if dialect.delimiter != " " and dialect.quote == '"':
        lines = _without_padding(lines, dialect.delimiter)
    reader = csv_reader(lines, dialect.delimiter, dialect.quote, dialect.space_after_delimiter, strict=True)
    try:
        for cells in reader:
            yield line, cells
            line = dialect.header_line + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise limits.too_long_error("cell", Location(label, line)) from None
        message = (
            "A quote opens here and never closes." if "end of data" in str(error) else "Text follows a closing quote."
        )
        hint = "Put the whole cell in quotes and double those inside it, or set read: {quote: none} if none is quoted."
        raise ForgeError(message, Location(label, line), hint) from None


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
        f"FROM read_csv({path_list_sql([path])}, auto_detect = false, header = false, skip = {dialect.header_line}, "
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
    top = islice(_lines(path, ""), dialect.header_line)
    if dialect.space_after_delimiter or dialect.quote != '"' or any(line.count('"') % 2 for line in top):
        return None
    outside = b"[\r\n " + re.escape(dialect.delimiter.encode()) + b"]"
    # A pattern that starts with the quote is searched for many times faster.
    padded = re.compile(b'"(?: ' + outside + b"|(?<=" + outside + b' "))')
    breaks, trailing, tail = 0, 0, b""
    for block in read_blocks(path):
        text = tail + block
        if padded.search(text):
            return None
        if b"\r" in text and text.count(b"\r", 0, -1) != text.count(b"\r\n"):
            return None
        content = block.rstrip(b"\r\n")
        trailing = block.count(b"\n", len(content)) + (0 if content else trailing)
        breaks, tail = breaks + block.count(b"\n"), block[-2:]
    return breaks - trailing + 1


def _by_python(engine: Engine, path: Path, label: str, dialect: Dialect, width: int, bad: BadRows) -> str:
    """A row of another width than the header's may only be empty, or have empty cells too many."""
    spool = RowSpool(engine)
    for line, cells in islice(_records(path, label, dialect), 1, None):
        if len(cells) == width or (len(cells) > width and not "".join(cells[width:]).strip()):
            spool.add(line, [cell or None for cell in cells[:width]])
        elif "".join(cells).strip():
            message = f"This row has {pluralize(len(cells), 'cell')}, but the header has {width}."
            hint = (
                "Mend the row, or if the header or delimiter is mistaken, set read: {header_line: ..., delimiter: ...}."
            )
            bad.add_or_raise(ForgeError(message, Location(label, line), hint), dialect.delimiter.join(cells))
    return spool.query(width)
