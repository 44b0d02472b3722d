"""Finds the table in a delimited file: its delimiter, its header, and the lines of its rows."""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from forge_dagster.core.errors import Location
from forge_dagster.ingest.readers import limits
from forge_dagster.ingest.readers.cells import OpenOptions
from forge_dagster.ingest.readers.compression import BLOCK_SIZE, read_blocks
from forge_dagster.ingest.readers.delimited_records import DelimitedFile, last_line_of, read_lines
from forge_dagster.ingest.readers.dialect import Split, choose_split, split_rows
from forge_dagster.ingest.readers.errors import UnreadableFileError
from forge_dagster.ingest.readers.table import footer as footers
from forge_dagster.ingest.readers.table.footer import MAX_FOOTER_ROWS, Footer
from forge_dagster.ingest.readers.table.header import MAX_SAMPLE_LINES, headings
from forge_dagster.ingest.readers.table.rows import Row, non_blank_rows
from forge_dagster.sql.engine import Engine

#: So many lines are enough for most files.
_FIRST_SAMPLE_LINES = 200
_END_BYTES = 16 << 10


@dataclass(frozen=True)
class DelimitedTable:
    """A table that reaches from `data_line` to the end of `file`, which is a copy if the original has a footer."""

    file: DelimitedFile
    header: list[str]
    header_line: int
    data_line: int
    #: Whether the header comes again further down, as where exports have been joined.
    repeats_header: bool
    detected: dict[str, Any]
    remarks: Sequence[str]


def find_table(engine: Engine, path: Path, options: OpenOptions) -> DelimitedTable | None:
    """Return the table of a file, or None if it is blank. Raise if its header is in doubt."""
    settings, label = options.settings, options.label
    lines, split = _split_sample(path, options)
    if split is None:
        return None
    header_line, delimiter = split.header.row.line, split.delimiter
    limits.validate_column_count(split.header.row.width, Location(label, header_line))
    split.header.require_certain(label)
    header_text = lines[header_line - 1]
    has_spaces = 0 < header_text.count(delimiter) == header_text.count(f"{delimiter} ")
    file = DelimitedFile(path, label, delimiter, settings.quote_character, has_spaces)

    _, cells = next(file.records(header_line))
    data_line = max(settings.data_line or 0, last_line_of(header_line, cells) + 1 if settings.header else header_line)
    sample = [row for row in split.rows if row.line >= data_line]
    if sample and not any(map(str.strip, cells[sample[0].width :])) and not options.keeps_quarantined_rows:
        # A delimiter may end the header alone.
        cells = cells[: sample[0].width]
    header = headings(cells, options, header_line)

    footer = Footer() if options.header_only else _find_footer(file, sample, data_line, len(header), options)
    if footer.first_line is not None:
        file = replace(file, path=_copy_lines(file, footer.first_line - 1, engine.temporary_folder()))
    may_repeat = settings.header and len(header) > 1 and not options.header_only and not options.is_from_first_release
    return DelimitedTable(
        file,
        header,
        header_line,
        data_line,
        repeats_header=may_repeat and _occurs_again(file.path, header_text),
        detected={"delimiter": delimiter, **split.header.detected(settings), **footer.detected},
        remarks=[*split.header.remarks(split.rows, settings), *footer.remarks],
    )


def _split_sample(path: Path, options: OpenOptions) -> tuple[list[str], Split | None]:
    """Return the first lines and their split. More lines are read if those may all be a preamble."""
    settings = options.settings
    count = _FIRST_SAMPLE_LINES + (settings.data_line or settings.first_line)
    lines = _sample_lines(path, options.label, count)
    try:
        split = choose_split(lines, options)
        if len(lines) < count or settings.header_line or (split and split.is_clear_table):
            return lines, split
    except UnreadableFileError:
        # More lines may tell the delimiter.
        pass
    lines = _sample_lines(path, options.label, count + MAX_SAMPLE_LINES)
    return lines, choose_split(lines, options)


def _sample_lines(path: Path, label: str, count: int) -> list[str]:
    """Return the first lines, as far as they are short enough to try each delimiter on."""
    lines = islice(read_lines(path, label), count)
    sample = [line[:BLOCK_SIZE] for line in islice(lines, 1)]
    size = 0
    for line in lines:
        size += len(line)
        if size > BLOCK_SIZE:
            break
        sample.append(line)
    return sample


def _find_footer(file: DelimitedFile, sample: list[Row], data_line: int, width: int, options: OpenOptions) -> Footer:
    """Return the footer that is set, or else look for one. Only an odd last line takes a pass over the whole file."""
    line_count = options.settings.skip_footer
    if line_count is not None:
        return _skipped_footer(file, sample, data_line, line_count) if line_count else Footer()
    last = _last_row(file)
    if not sample or (last and not footers.may_be_footer(sample, last, width)):
        return Footer()

    def to_rows(records: Iterator[tuple[int, list[str]]]) -> Iterator[Row]:
        return non_blank_rows((line, cells, any(cell[:1] == " " for cell in cells[1:])) for line, cells in records)

    # Blank rows are only kept before another one, since a spreadsheet may write any number of them at the end.
    records: deque[tuple[int, list[str]]] = deque(maxlen=MAX_FOOTER_ROWS)
    blank = None
    try:
        for record in file.records(data_line):
            if not "".join(record[1]).strip():
                blank = record
                continue
            records.extend((blank, record) if blank else (record,))
            blank = None
    except UnreadableFileError:
        # Reading the rows reports this, unless an earlier line has a fault.
        return Footer()
    if not records:
        return Footer()
    tail, last_line = list(to_rows(iter(records))), last_line_of(*records[-1])
    return footers.find_footer(sample, tail, last_line, width, lambda: to_rows(file.records(data_line)))


def _skipped_footer(file: DelimitedFile, sample: list[Row], data_line: int, line_count: int) -> Footer:
    """Count lines and not rows, since a footer need not be valid CSV."""
    is_blank = _blank_line_pattern(file).fullmatch
    lines = deque(((n, text) for n, text in enumerate(file.lines(), 1) if not is_blank(text)), MAX_FOOTER_ROWS)
    last_line = lines[-1][0]
    tail = [
        row
        for line, text in lines
        if line > last_line - line_count
        for row in split_rows([text], line, file.delimiter, file.quote)
    ]
    return footers.skipped_footer(sample, tail, last_line, line_count, Location(file.label, data_line))


def _last_row(file: DelimitedFile) -> Row | None:
    """Return the last line that is not blank, if it seems to be a whole row. Its number is not known."""
    with file.path.open("rb") as stream:
        size = stream.seek(0, 2)
        start = stream.seek(max(size - _END_BYTES, 0))
        lines = [line.decode(errors="replace") for line in stream.read().splitlines(keepends=True)[bool(start) :]]
    is_blank = _blank_line_pattern(file).fullmatch
    while lines and is_blank(lines[-1]):
        lines.pop()
    if not lines or any(file.quote and line.count(file.quote) % 2 for line in lines[-2:]):
        return None
    rows = split_rows(lines[-2:], 1, file.delimiter, file.quote)
    return rows[-1] if rows else None


def _blank_line_pattern(file: DelimitedFile) -> re.Pattern[str]:
    return re.compile(rf'(?:[\s{re.escape(file.delimiter)}]|"")*+')


def _copy_lines(file: DelimitedFile, count: int, folder: Path) -> Path:
    target = folder / "without-footer"
    with target.open("w", encoding="utf-8", newline="") as copy:
        copy.writelines(islice(file.lines(), count))
    return target


def _occurs_again(path: Path, header_text: str) -> bool:
    text = header_text.rstrip("\r\n").encode()
    count, end_of_last = 0, b""
    for block in read_blocks(path):
        # One that spans two blocks is found where they meet.
        count += block.count(text) + (end_of_last + block[: len(text) - 1]).count(text)
        end_of_last = block[len(block) - len(text) + 1 :]
    return count > 1
