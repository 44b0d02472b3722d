"""Reads CSV and TSV as text cells.

DuckDB parses a file that has one row on each line, since a row's number then gives its line. Any other file goes
through Python's parser, which is slower, but knows the line on which a row starts and names what is wrong.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress, islice
from pathlib import Path

from forge_dagster.core.errors import ForgeError, Location
from forge_dagster.core.quoting import literal
from forge_dagster.core.wording import pluralize
from forge_dagster.ingest.readers.cells import (
    LINE,
    MAX_BYTES_FOR_BATCH,
    BadRows,
    FileColumn,
    OpenOptions,
    ParsedFile,
    RowSpool,
    UnnumberedRows,
    has_value_sql,
)
from forge_dagster.ingest.readers.compression import read_blocks
from forge_dagster.ingest.readers.delimited_table import DelimitedTable, find_table
from forge_dagster.ingest.readers.errors import NoShortcutError, UnreadableFileError
from forge_dagster.ingest.readers.names import clean_column_names
from forge_dagster.ingest.readers.table.header import repeated_header_remark
from forge_dagster.sql.engine import Engine, SqlError, path_list_sql


def read_delimited(engine: Engine, path: Path, options: OpenOptions) -> ParsedFile:
    """Split a file into cells. Rows without any value are dropped, and so are columns with neither name nor value."""
    table = find_table(engine, path, options)
    if table is None:
        return ParsedFile.empty()
    names = clean_column_names(table.header, Location(options.label, table.header_line))
    columns = [FileColumn(name, f"c{index}") for index, name in enumerate(names)]
    if options.header_only:
        return ParsedFile("", columns)

    unnamed = [column for column, name in zip(columns, table.header, strict=True) if not name.strip()]
    if options.for_shortcut:
        return replace(_parse_for_shortcut(table, columns, unnamed), detected=table.detected, remarks=table.remarks)

    bad_rows = BadRows(engine, options)
    repeated_headers: list[int] = []
    rows = _parse_with_duckdb(engine, table) or _parse_with_python(engine, table, bad_rows, repeated_headers)
    rows = f"FROM ({rows}) WHERE {has_value_sql(columns)}"
    unused = _columns_without_values(engine, rows, unnamed)
    used = [column for column in columns if column not in unused]
    remarks = [*table.remarks, *repeated_header_remark(repeated_headers)]
    return ParsedFile(rows, used, detected=table.detected, remarks=remarks, bad_rows_sql=bad_rows.query())


def _parse_for_shortcut(table: DelimitedTable, columns: list[FileColumn], unnamed: Sequence[FileColumn]) -> ParsedFile:
    """Return a small file with its `rows`, and a large one with `unnumbered`.

    An unnamed column is kept if its first cell has a letter or digit. Otherwise all of its cells must be empty.
    """
    rows = _rows(table, bad_rows=None)
    first_row = next(rows, None)
    if first_row is None or table.repeats_header:
        raise NoShortcutError
    is_used = [
        column not in unnamed or any(map(str.isalnum, cell or ""))
        for column, cell in zip(columns, first_row[1], strict=True)
    ]
    used, is_unused = list(compress(columns, is_used)), [not each for each in is_used]
    if not used:
        raise NoShortcutError

    if table.file.path.stat().st_size <= MAX_BYTES_FOR_BATCH:
        all_rows = [first_row, *rows]
        if any(any(compress(cells, is_unused)) for _, cells in all_rows):
            raise NoShortcutError
        return ParsedFile("", used, rows=[[line, *compress(cells, is_used)] for line, cells in all_rows])

    if not _suits_duckdb(table):
        raise NoShortcutError
    # A row that is left out here is missed when the lines are counted.
    is_usual = " AND ".join([has_value_sql(used), *(f"{each.cell} IS NULL" for each in compress(columns, is_unused))])
    unnumbered = UnnumberedRows(
        f"SELECT *, NULL AS {LINE} FROM {_read_csv_sql(table)} WHERE {is_usual}",
        table.data_line,
        partial(_count_simple_lines, table),
    )
    return ParsedFile(f"FROM ({_numbered_rows_sql(table)}) WHERE {is_usual}", used, unnumbered=unnumbered)


def _columns_without_values(engine: Engine, rows: str, columns: Sequence[FileColumn]) -> set[FileColumn]:
    if not columns:
        return set()
    checks = ", ".join(f"bool_or({has_value_sql([column])})" for column in columns)
    [has_values] = engine.rows(f"SELECT {checks} FROM ({rows})")
    return {column for column, has_value in zip(columns, has_values, strict=True) if not has_value}


def _parse_with_duckdb(engine: Engine, table: DelimitedTable) -> str | None:
    """Return a query that reads the file directly, or None unless that gives exactly one row for each line."""
    line_count = _count_simple_lines(table) if _suits_duckdb(table) else None
    if line_count is None:
        return None
    query = _numbered_rows_sql(table)
    try:
        row_count = engine.count(query)
    except SqlError:
        return None
    return query if row_count == line_count else None


def _numbered_rows_sql(table: DelimitedTable) -> str:
    line = f"ordinality + {table.data_line - 1} AS {LINE}"
    return f"SELECT * EXCLUDE (ordinality), {line} FROM {_read_csv_sql(table)} WITH ORDINALITY"


def _read_csv_sql(table: DelimitedTable) -> str:
    file = table.file
    columns = literal({f"c{index}": "VARCHAR" for index in range(len(table.header))})
    return (
        f"read_csv({path_list_sql([file.path])}, auto_detect = false, header = false, skip = {table.data_line - 1}, "
        f"columns = {columns}, delim = {literal(file.delimiter)}, quote = '\"', escape = '\"', "
        "compression = 'none', strict_mode = true, hive_partitioning = false)"
    )


def _suits_duckdb(table: DelimitedTable) -> bool:
    """Return whether DuckDB knows the dialect, and no line break lies inside the header or a title."""
    file = table.file
    if file.space_after_delimiter or file.quote != '"' or table.repeats_header:
        return False
    return not any(line.count('"') % 2 for line in islice(file.lines(), table.data_line - 1))


def _count_simple_lines(table: DelimitedTable) -> int | None:
    """Return the number of lines after the header up to the last that is not empty.

    Return None if the two parsers might disagree: for spaces around a quoted cell, or for a lone carriage return.
    """
    boundary = b"[\r\n " + re.escape(table.file.delimiter.encode()) + b"]"
    # A pattern that starts with the quote is searched for many times faster.
    padded_quote = re.compile(b'"(?: ' + boundary + b"|(?<=" + boundary + b' "))')
    line_breaks = 0
    trailing_breaks = 0
    overlap = b""
    for block in read_blocks(table.file.path):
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
    return line_breaks - trailing_breaks + 2 - table.data_line


def _parse_with_python(engine: Engine, table: DelimitedTable, bad_rows: BadRows, repeated_headers: list[int]) -> str:
    """Return the query for the rows, and add the lines that repeat the header to `repeated_headers`."""
    spool = RowSpool(engine)
    header = [cell or None for cell in table.header]
    for line, cells in _rows(table, bad_rows):
        if table.repeats_header and cells == header:
            repeated_headers.append(line)
        else:
            spool.add(line, cells)
    return spool.query(len(header))


def _rows(table: DelimitedTable, bad_rows: BadRows | None) -> Iterator[tuple[int, list[str | None]]]:
    """Yield each row with its line. Its width may only differ from the header's if the surplus or all is empty."""
    width = len(table.header)
    for line, cells in table.file.records(table.data_line):
        if len(cells) == width or (len(cells) > width and not "".join(cells[width:]).strip()):
            yield line, [cell or None for cell in cells[:width]]
        elif "".join(cells).strip():
            if bad_rows is None:
                raise _width_error(table, line, len(cells))
            bad_rows.add_or_raise(_width_error(table, line, len(cells)), table.file.delimiter.join(cells))


def _width_error(table: DelimitedTable, line: int, cell_count: int) -> ForgeError:
    model = "the header" if table.header_line < table.data_line else "the first row"
    return UnreadableFileError(
        f"This row has {pluralize(cell_count, 'cell')}, but {model} has {len(table.header)}.",
        Location(table.file.label, line),
        "Mend the row. If it is a note below the table, set read: {skip_footer: ...} to the number of such lines. "
        "If the header or delimiter is mistaken, set read: {header_line: ..., delimiter: ...}.",
    )
