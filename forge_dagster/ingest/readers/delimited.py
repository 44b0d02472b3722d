"""Reads CSV and TSV as text cells.

DuckDB parses a file that has one row on each line, since a row's number then gives its line. Any other file goes
through Python's parser, which is slower, but knows the line on which a row starts and names what is wrong.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress, islice
from pathlib import Path

from forge_dagster.core.errors import ForgeError, Location
from forge_dagster.core.quoting import literal
from forge_dagster.core.wording import pluralize
from forge_dagster.ingest.readers import limits
from forge_dagster.ingest.readers.cells import (
    LINE,
    MAX_BYTES_FOR_BATCH,
    BadRows,
    FileColumn,
    OpenOptions,
    ParsedFile,
    RowSpool,
    UnnumberedRows,
    clean_column_names,
    has_value_sql,
)
from forge_dagster.ingest.readers.compression import BLOCK_SIZE, read_blocks
from forge_dagster.ingest.readers.dialect import SAMPLE_LINES, Dialect, csv_reader, detect_dialect
from forge_dagster.ingest.readers.errors import NoShortcutError, UnreadableFileError
from forge_dagster.sql.engine import Engine, SqlError, path_list_sql

csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_LINE_LENGTH))


def read_delimited(engine: Engine, path: Path, options: OpenOptions) -> ParsedFile:
    """Split a file into cells. Rows without any value are dropped, and so are columns with neither name nor value."""
    label = options.label
    dialect = detect_dialect(_sample_lines(path, options), label, options.header_hints, options.settings)
    if dialect is None:
        return ParsedFile.empty()
    _, header = next(_records(path, label, dialect))
    names = clean_column_names(header, Location(label, dialect.header_line))
    columns = [FileColumn(name, f"c{index}") for index, name in enumerate(names)]
    if options.header_only:
        return ParsedFile("", columns)

    detected = {"delimiter": dialect.delimiter, "header_line": dialect.header_line}
    unnamed = [column for column, name in zip(columns, header, strict=True) if not name.strip()]
    if options.for_shortcut:
        return replace(_parse_for_shortcut(engine, path, label, dialect, columns, unnamed), detected=detected)

    bad_rows = BadRows(engine, options)
    rows = _parse_with_duckdb(engine, path, label, dialect, len(columns))
    if rows is None:
        rows = _parse_with_python(engine, path, label, dialect, len(columns), bad_rows)
    rows = f"FROM ({rows}) WHERE {has_value_sql(columns)}"
    unused = _columns_without_values(engine, rows, unnamed)
    used = [column for column in columns if column not in unused]
    return ParsedFile(rows, used, detected=detected, bad_rows_sql=bad_rows.query())


def _parse_for_shortcut(
    engine: Engine, path: Path, label: str, dialect: Dialect, columns: list[FileColumn], unnamed: Sequence[FileColumn]
) -> ParsedFile:
    """Return a small file with its `rows`, and a large one with `unnumbered`.

    An unnamed column is kept if its first cell has a letter or digit. Otherwise all of its cells must be empty.
    """
    rows = _rows(path, label, dialect, len(columns), bad_rows=None)
    first_row = next(rows, None)
    if first_row is None:
        raise NoShortcutError
    is_used = [
        column not in unnamed or any(map(str.isalnum, cell or ""))
        for column, cell in zip(columns, first_row[1], strict=True)
    ]
    used, is_unused = list(compress(columns, is_used)), [not each for each in is_used]

    if path.stat().st_size <= MAX_BYTES_FOR_BATCH:
        all_rows = [first_row, *rows]
        if any(any(compress(cells, is_unused)) for _, cells in all_rows):
            raise NoShortcutError
        return ParsedFile("", used, rows=[[line, *compress(cells, is_used)] for line, cells in all_rows])

    if not _suits_duckdb(path, label, dialect):
        raise NoShortcutError
    # A row that is left out here is missed when the lines are counted.
    is_usual = " AND ".join([has_value_sql(used), *(f"{each.cell} IS NULL" for each in compress(columns, is_unused))])
    unnumbered = UnnumberedRows(
        f"SELECT *, NULL AS {LINE} FROM {_read_csv_sql(path, dialect, len(columns))} WHERE {is_usual}",
        dialect.header_line + 1,
        partial(_count_simple_lines, path, dialect),
    )
    numbered = f"FROM ({_numbered_rows_sql(path, dialect, len(columns))}) WHERE {is_usual}"
    return ParsedFile(numbered, used, unnumbered=unnumbered)


def _columns_without_values(engine: Engine, rows: str, columns: Sequence[FileColumn]) -> set[FileColumn]:
    if not columns:
        return set()
    checks = ", ".join(f"bool_or({has_value_sql([column])})" for column in columns)
    [has_values] = engine.rows(f"SELECT {checks} FROM ({rows})")
    return {column for column, has_value in zip(columns, has_values, strict=True) if not has_value}


def _lines(path: Path, label: str) -> Iterator[str]:
    """Yield each line with its line end, and raise at one that is too long to hold in memory."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        for number, line in enumerate(iter(lambda: file.readline(limits.MAX_LINE_LENGTH + 1), ""), 1):
            if len(line) > limits.MAX_LINE_LENGTH:
                raise limits.too_long_error("line", Location(label, number))
            yield line


def _sample_lines(path: Path, options: OpenOptions) -> list[str]:
    """Return the first lines, as far as they are short enough to try each delimiter on."""
    lines = islice(_lines(path, options.label), SAMPLE_LINES + (options.settings.header_line or 0))
    sample = [line[:BLOCK_SIZE] for line in islice(lines, 1)]
    size = 0
    for line in lines:
        size += len(line)
        if size > BLOCK_SIZE:
            break
        sample.append(line)
    return sample


def _parse_with_duckdb(engine: Engine, path: Path, label: str, dialect: Dialect, width: int) -> str | None:
    """Return a query that reads the file directly, or None unless that gives exactly one row for each line."""
    line_count = _count_simple_lines(path, dialect) if _suits_duckdb(path, label, dialect) else None
    if line_count is None:
        return None
    query = _numbered_rows_sql(path, dialect, width)
    try:
        row_count = engine.count(query)
    except SqlError:
        return None
    return query if row_count == line_count else None


def _numbered_rows_sql(path: Path, dialect: Dialect, width: int) -> str:
    line = f"ordinality + {dialect.header_line} AS {LINE}"
    return f"SELECT * EXCLUDE (ordinality), {line} FROM {_read_csv_sql(path, dialect, width)} WITH ORDINALITY"


def _read_csv_sql(path: Path, dialect: Dialect, width: int) -> str:
    columns = literal({f"c{index}": "VARCHAR" for index in range(width)})
    return (
        f"read_csv({path_list_sql([path])}, auto_detect = false, header = false, skip = {dialect.header_line}, "
        f"columns = {columns}, delim = {literal(dialect.delimiter)}, quote = '\"', escape = '\"', "
        "compression = 'none', strict_mode = true, hive_partitioning = false)"
    )


def _suits_duckdb(path: Path, label: str, dialect: Dialect) -> bool:
    """Return whether DuckDB knows the dialect, and no line break lies inside the header or a title."""
    if dialect.space_after_delimiter or dialect.quote != '"':
        return False
    return not any(line.count('"') % 2 for line in islice(_lines(path, label), dialect.header_line))


def _count_simple_lines(path: Path, dialect: Dialect) -> int | None:
    """Return the number of lines after the header up to the last that is not empty.

    Return None if the two parsers might disagree: for spaces around a quoted cell, or for a lone carriage return.
    """
    boundary = b"[\r\n " + re.escape(dialect.delimiter.encode()) + b"]"
    # A pattern that starts with the quote is searched for many times faster.
    padded_quote = re.compile(b'"(?: ' + boundary + b"|(?<=" + boundary + b' "))')
    line_breaks = 0
    trailing_breaks = 0
    overlap = b""
    for block in read_blocks(path):
        # The last bytes of the block before may begin a pattern.
        text = overlap + block
        overlap = block[-2:]
        has_lone_return = b"\r" in text and text.count(b"\r", 0, -1) != text.count(b"\r\n")
        if has_lone_return or padded_quote.search(text):
            return None
        line_breaks += block.count(b"\n")
        content = block.rstrip(b"\r\n")
        if content:
            trailing_breaks = 0
        trailing_breaks += block.count(b"\n", len(content))
    return line_breaks - trailing_breaks + 1 - dialect.header_line


def _parse_with_python(engine: Engine, path: Path, label: str, dialect: Dialect, width: int, bad_rows: BadRows) -> str:
    spool = RowSpool(engine)
    for line, cells in _rows(path, label, dialect, width, bad_rows):
        spool.add(line, cells)
    return spool.query(width)


def _rows(
    path: Path, label: str, dialect: Dialect, width: int, bad_rows: BadRows | None
) -> Iterator[tuple[int, list[str | None]]]:
    """Yield each row with its line. Its width may only differ from the header's if the surplus or all is empty."""
    for line, cells in islice(_records(path, label, dialect), 1, None):
        if len(cells) == width or (len(cells) > width and not "".join(cells[width:]).strip()):
            yield line, [cell or None for cell in cells[:width]]
        elif "".join(cells).strip():
            error = UnreadableFileError(
                f"This row has {pluralize(len(cells), 'cell')}, but the header has {width}.",
                Location(label, line),
                "Mend the row, or if the header or delimiter is mistaken, "
                "set read: {header_line: ..., delimiter: ...}.",
            )
            if bad_rows is None:
                raise error
            bad_rows.add_or_raise(error, dialect.delimiter.join(cells))


def _records(path: Path, label: str, dialect: Dialect) -> Iterator[tuple[int, list[str]]]:
    """Yield the header and each row after it, with the line on which it starts."""
    line = dialect.header_line
    lines: Iterator[str] = islice(_lines(path, label), line - 1, None)
    if dialect.delimiter != " " and dialect.quote == '"':
        lines = _without_padding(lines, dialect.delimiter)
    reader = csv_reader(lines, dialect.delimiter, dialect.quote, skip_spaces=dialect.space_after_delimiter, strict=True)
    try:
        for cells in reader:
            yield line, cells
            line = dialect.header_line + reader.line_num
    except csv.Error as error:
        raise _explain_csv_error(error, Location(label, line)) from None


def _explain_csv_error(error: csv.Error, location: Location) -> ForgeError:
    # The csv module has one class for all of its errors, so only their texts tell them apart.
    if "field limit" in str(error):
        return limits.too_long_error("cell", location)
    is_unclosed = "end of data" in str(error)
    message = "A quote opens here and never closes." if is_unclosed else "Text follows a closing quote."
    hint = "Put the whole cell in quotes and double those inside it, or set read: {quote: none} if none is quoted."
    return UnreadableFileError(message, location, hint)


def _without_padding(lines: Iterator[str], delimiter: str) -> Iterator[str]:
    """Drop the spaces around quoted cells, as in `1, "a, b"`, on lines that hold a whole row."""
    escaped = re.escape(delimiter)
    # The first group is a quoted cell without its padding, and the second any other cell.
    cell = re.compile(rf' *("(?:[^"]|"")*") *(?={escaped}|[\r\n]|$)|([^{escaped}]+)')
    is_inside_quotes = False
    for line in lines:
        if line.count('"') % 2:
            is_inside_quotes = not is_inside_quotes
        elif not is_inside_quotes and (' "' in line or '" ' in line):
            line = cell.sub(lambda match: match[1] or match[2], line)
        yield line
