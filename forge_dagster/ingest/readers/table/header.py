"""Finds the header among the first rows of a file.

The search starts at the first *full* row, which fills all columns that the body uses. There are three cases:

- It reads like the body. The header is then above it and leaves columns unnamed, or is missing.
- Rows of several cells are above it. They are a preamble only if it stands out from the body or is set apart.
- Only titles and comments are above it. It is the header.

A *rival* is another full row of headings a little further down. It puts the header in doubt.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Literal

from forge_dagster.config.read_settings import ReadSettings
from forge_dagster.core.errors import ForgeError, Location
from forge_dagster.core.wording import format_list
from forge_dagster.ingest.readers.cells import OpenOptions
from forge_dagster.ingest.readers.errors import NoHeaderError, UnreadableFileError
from forge_dagster.ingest.readers.names import loose_name
from forge_dagster.ingest.readers.table.body import Body
from forge_dagster.ingest.readers.table.rows import Kind, Row

#: A table has to start well within this many lines.
MAX_SAMPLE_LINES = 2000
#: How many rows are searched for expected names, and below a header for another one.
_REACH = 50
#: So many rows of several cells above a header are a table of their own, and no preamble.
_MIN_TABLE_ROWS = 3
_MAX_SHOWN_LENGTH = 50


@dataclass(frozen=True)
class Header:
    """The row at which a table starts. If there is a `doubt`, that is only the first candidate."""

    row: Row
    #: "missing": the row reads like data. "rivals": one of the `rivals` may be the header as well.
    doubt: Literal["missing", "rivals"] | None = None
    #: Without a doubt, these are worth a remark.
    rivals: Sequence[Row] = ()
    #: The first line below all rivals.
    data_line: int | None = None

    def require_certain(self, label: str) -> None:
        if self.doubt == "missing":
            raise _missing_header_error(self, label)
        if self.doubt == "rivals":
            raise _rivals_error(self, label)

    def detected(self, settings: ReadSettings) -> dict[str, int]:
        """Return the setting that finds the same row."""
        return {"header_line" if settings.header else "data_line": self.row.line}

    def remarks(self, sample: Sequence[Row], settings: ReadSettings) -> list[str]:
        """Return what the build says of the lines that no setting accounts for."""
        remarks = []
        line = self.row.line
        if sample[0] is not self.row and settings.first_line == 1:
            [setting] = self.detected(settings)
            remarks.append(
                f"The table starts on line {line}, and the lines above it are left out. "
                f"Set read: {{{setting}: {line}}} to confirm that."
            )
        if self.rivals:
            rival = self.rivals[0].line
            remarks.append(
                f"Line {rival} is read as a row, although it has text above values. Set read: {{header_line: {line}}} "
                f"to confirm that, {{data_line: {self.data_line}}} to leave it out, or {{header_line: {rival}}}."
            )
        return remarks


def find_header(
    sample: Sequence[Row], hints: Collection[str], settings: ReadSettings, earlier_line: int | None = None
) -> Header:
    """Return the header among some rows, or with `header: false` the first row of the body.

    `hints` holds the names of the expected columns. `earlier_line` is the header of an earlier reading under settings
    that may have changed since. It stays the header as long as it is a candidate.
    """
    if settings.header_line:
        return Header(sample[0])
    if not settings.header:
        return Header(sample[0] if settings.data_line else _first_data_row(sample))
    if hints and sample[0].count_hints(hints) == len(hints) > 1:
        return Header(sample[0])

    header = _by_shape(sample, settings.data_line)
    header = _by_hints(sample, hints, header) or header
    earlier = next((row for row in sample if row.line == earlier_line), None)
    if earlier and (header.doubt or earlier is _first_wide_row(sample)):
        return Header(earlier)
    return header


def headings(cells: Sequence[str], options: OpenOptions, line: int) -> list[str]:
    """Return the heading of each cell of the row that `find_header` gave. Without a header, those are declared."""
    if options.settings.header:
        return list(cells)
    declared = list(options.declared_types)[: len(cells)]
    if len(declared) > 1 and list(map(loose_name, declared)) == [loose_name(cell) for cell in cells[: len(declared)]]:
        message = "This line is a header, but the source says that its files have none."
        hint = "Remove header: false from read, or mend the file."
        raise UnreadableFileError(message, Location(options.label, line), hint, fields={"setting": "header"})
    return declared + [""] * (len(cells) - len(declared))


def _first_data_row(sample: Sequence[Row]) -> Row:
    has_several_columns = len(Body.of(sample).used) > 1
    for row in sample:
        is_title = has_several_columns and row.filled_count == 1 and Kind.TEXT in row.kinds
        if not is_title and not row.is_comment:
            return row
    return sample[0]


def _by_hints(sample: Sequence[Row], hints: Collection[str], by_shape: Header) -> Header | None:
    """Return the row with the most expected names, unless those may be there by chance."""
    candidates = [by_shape.row, *by_shape.rivals, *sample[:_REACH]]
    best = max(candidates, key=lambda row: row.count_hints(hints))
    count = best.count_hints(hints)
    # One name alone could also be a label in the preamble, or a value.
    if count > 1 or (count == 1 and (best is by_shape.row or not best.has_values)):
        return Header(best)
    return None


def _by_shape(sample: Sequence[Row], data_line: int | None) -> Header:
    comments = list(takewhile(lambda row: row.is_comment, sample))
    rows = sample[len(comments) :] or sample
    body = Body.of(rows)
    if not body.rows:
        # A heading may start like a comment, as in `# of visits`.
        header = _of_single_column(rows)
        if len(comments) == 1 < len(sample) and not rows[0].after_gap:
            return Header(comments[0]) if header.doubt == "missing" else Header(comments[0], "rivals", rows[:1])
        return header

    first = _first_wide_row(rows)
    wide = [row for row in rows if row is first or row.filled_count > 1]
    full = next((row for row in wide if _fills(row, body)), first)
    above = wide[: wide.index(full)]
    # The last comment may be the header, as in `# year,level`.
    commented = [row for row in comments[-1:] if row.width == body.width and _fills(row, body)]
    if body.below(full).continues(full):
        header = _above_row_labels(full, rows, body) or _above_data(full, [*commented, *above], body)
    elif above:
        header = _below_wide_rows(full, above, rows, body)
    elif commented and commented[0].looks_like_prose == full.looks_like_prose and not body.below(full).contrasts(full):
        header = Header(commented[0], "rivals", [full]) if comments[1:] else Header(commented[0])
    else:
        header = _below_titles(full, rows[: rows.index(full)], body)
    if header.doubt == "rivals" or (data_line and not header.doubt):
        return header
    header = _with_rivals(header, [row for row in wide if row.line > header.row.line], body)
    return header if header.doubt or header.rivals else _with_odd_first_row(header, rows, body)


def _first_wide_row(rows: Sequence[Row]) -> Row:
    """Return the first row that fills several cells. A title fills one, even if a spreadsheet pads it."""
    if rows[0].width == 2 and not rows[0].cells[0]:
        # A header may leave its first cell empty, as above an index column.
        return rows[0]
    return next((row for row in rows if row.filled_count > 1), rows[0])


def _fills(row: Row, body: Body) -> bool:
    """Return whether a row has a cell for each column that the body uses, and hardly any beyond."""
    return not body.unnamed_by(row) and max(row.filled) < body.width


def _is_label(row: Row) -> bool:
    """Return whether a row reads like `Account: Club` or `Balance 1200.00`."""
    return row.first_text.endswith(":") or row.first_text.startswith("#") or row.has_values


def _of_single_column(rows: Sequence[Row]) -> Header:
    first, *rest = rows
    if rest and Body(rest[:_REACH] if all(row.width == first.width for row in rest) else []).continues(first):
        return Header(first, "missing") if first.has_values else Header(first)
    if rest and " " in first.first_text and rest[0].after_gap and not rest[0].has_values:
        return Header(first, "rivals", rest[:1])
    return Header(first)


def _above_row_labels(data: Row, rows: Sequence[Row], body: Body) -> Header | None:
    """Return the header of two columns of which the first has no name. It fills one cell, as a title does."""
    upwards = reversed(rows[: rows.index(data)])
    names = list(takewhile(lambda row: row.filled == {1} and Kind.TEXT in row.kinds, upwards))[::-1]
    if body.used != {0, 1} or data.after_gap or not names:
        return None
    return Header(names[0], "rivals", names[1:], data.line) if names[1:] else Header(names[0])


def _above_data(data: Row, above: Sequence[Row], body: Body) -> Header:
    """The first full row is data. The header is then one above it that leaves some columns unnamed, or missing."""
    candidates = [row for row in above if not body.below(row).continues(row) and not row.first_text.endswith(":")]
    best = min(candidates, key=lambda row: len(body.unnamed_by(row)), default=None)
    if best is not None:
        unnamed = len(body.unnamed_by(best))
        if 2 * unnamed <= len(body.used) and (unnamed < 2 or not data.after_gap):
            return Header(best)
        # A header of another width, with data directly below it, means damaged rows. Reading those reports them.
        below = next(row for row in (*above, data) if row.line > best.line)
        if best.width != body.width and not best.has_values and below.has_values and not below.after_gap:
            return Header(best)
    return Header(data, "missing", above[-1:])


def _below_wide_rows(full: Row, above: Sequence[Row], rows: Sequence[Row], body: Body) -> Header:
    """The first full row could be the header. But so could a row above it that has several cells."""
    first, below = above[0], body.below(full)
    between = [row for row in rows if above[-1].line < row.line <= full.line]
    is_set_apart = any(row.after_gap for row in between) and not (below.rows and _is_double_spaced(rows))
    has_other_width = first.width != body.width
    # One row below is little to go by, unless the widths agree with it.
    has_evidence = len(below.rows) > 1 or has_other_width
    stands_out = has_evidence and bool(below.rows and (below.contrasts(full) or below.is_headed_by_scale(full)))
    lacks_names = len(body.unnamed_by(first)) > 1
    is_unfit = lacks_names or has_other_width or (first.looks_like_prose and not full.looks_like_prose)
    is_label = first.first_text.endswith(":") or (_is_label(first) and is_unfit)

    if not (is_set_apart or stands_out or is_label):
        if lacks_names and has_evidence and not has_other_width:
            return Header(first, "rivals", [full])
        return Header(first, None, [full], full.line + 1) if below.contrasts(full) else Header(first)
    # A row that names all columns but one could well be the header, so it takes two signs to pass over it.
    is_preamble = is_unfit or is_label or sum([is_set_apart, stands_out, _is_label(first)]) > 1
    is_other_table = sum(row.filled_count > 2 and row.has_values for row in above) >= _MIN_TABLE_ROWS
    return Header(full) if is_preamble and not is_other_table else Header(first, "rivals", [full])


def _below_titles(full: Row, titles: Sequence[Row], body: Body) -> Header:
    """Only rows of one cell are above. The last may still be the header, if nothing but text follows it directly."""
    if not titles or full.after_gap or any(row.has_values for row in body.below(full).rows):
        return Header(full)
    are_single_words = all(" " not in title.first_text for title in titles)
    if are_single_words or (full.looks_like_prose and body.below(full).rows):
        return Header(titles[0], "rivals", [full])
    return Header(full)


def _is_double_spaced(rows: Sequence[Row]) -> bool:
    """Return whether a blank line follows every row, so that a gap means nothing."""
    return len(rows) > 2 and all(row.after_gap for row in rows[1:])


def _with_rivals(header: Header, later: Sequence[Row], body: Body) -> Header:
    """Look for full rows of headings further down: directly below the header, or after a gap."""
    gaps_count = not _is_double_spaced([header.row, *later])
    is_preamble = header.doubt == "missing" or _is_label(header.row)
    is_preamble = is_preamble and not body.below(header.row).is_headed_by_scale(header.row)
    # A rival is clear if it has two signs: each heading above a column of values is one, and a gap is another.
    rivals, strengths = [], []
    is_directly_below = True
    for row in later[:_REACH]:
        is_set_apart = row.after_gap and gaps_count
        if is_directly_below or is_set_apart or is_preamble:
            strength = _heading_count(row, body, is_preamble or is_set_apart) if row.cells != header.row.cells else 0
            if strength and (is_directly_below or is_set_apart or strength > 1):
                rivals.append(row)
                strengths.append(strength + is_set_apart)
            is_directly_below = is_directly_below and not body.below(row).continues(row)
    if not rivals:
        return _with_labels(header, later, body)
    clear = [row for row, strength in zip(rivals, strengths, strict=True) if strength > 1]
    data_rows = (row for row in later if row.line > rivals[-1].line and body.matches(row))
    data_line = next((row.line for row in data_rows), rivals[-1].line + 1)
    if not clear and not header.doubt:
        return replace(header, rivals=rivals, data_line=data_line)
    # In a table of two columns, labels with their values fill the rows, and so have been taken for its start.
    if is_preamble and clear and (len(clear) == 1 or clear[-1].after_gap):
        skipped = [header.row, *(row for row in later if row.line < clear[-1].line)]
        if all(row.filled_count <= 2 and row.kinds[min(row.filled)] is Kind.TEXT for row in skipped):
            return Header(clear[-1])
    return Header(header.row, "rivals", rivals, data_line)


def _with_labels(header: Header, later: Sequence[Row], body: Body) -> Header:
    """Doubt a header of two cells that may be a label and its value, which have the same shape as two columns."""
    row = header.row
    if header.doubt or row.filled_count != 2 or not later:
        return header
    if row.first_text.endswith(":") and not row.cells[max(row.filled)].endswith(":"):
        return Header(row, "rivals", [other for other in later[:3] if not other.has_values] or later[:1])
    block = list(takewhile(lambda other: not other.after_gap, later[:_REACH]))
    after_block = later[len(block) : len(block) + 1]
    for rival in after_block:
        below = body.below(rival)
        has_odd_values = any(other.has_values and not below.matches(other) for other in block)
        if rival.after_gap and not rival.has_values and has_odd_values and below.rows:
            return Header(row, "rivals", [rival])
    return header


def _with_odd_first_row(header: Header, rows: Sequence[Row], body: Body) -> Header:
    """Note a row directly below the header that has text in place of every value, as a line of units has."""
    later = (row for row in rows if row.line > header.row.line)
    odd = list(takewhile(lambda row: len(body.below(row).rows) > 2 and body.below(row).contrasts(row), later))
    if not odd or body.matches(odd[0]):
        return header
    return replace(header, rivals=odd[:1], data_line=odd[-1].line + 1)


def _heading_count(row: Row, body: Body, may_be_numbers: bool) -> int:
    """Return how many different headings a full row has above columns of values. A row with a value there has none."""
    below = body.below(row)
    if len(below.rows) < 2 or not _fills(row, body):
        return 0
    if may_be_numbers and below.is_headed_by_years(row):
        return len(below.matches(row))
    if below.matches(row):
        return 0
    return len({row.cells[column] for column in below.contrasts(row) if row.cells[column] not in below.column(column)})


def _preview(row: Row) -> str:
    text = " ".join(" | ".join(filter(None, row.cells)).split())
    return text if len(text) <= _MAX_SHOWN_LENGTH else f"{text[: _MAX_SHOWN_LENGTH - 3]}..."


def repeated_header_remark(lines: Sequence[int]) -> list[str]:
    return [f"The header comes again on line {format_list(map(str, lines))}, which is left out."] if lines else []


def _missing_header_error(header: Header, label: str) -> ForgeError:
    line = header.row.line
    lines = " or ".join(f"{{header_line: {row.line}}}" for row in (*header.rivals, header.row))
    error = NoHeaderError(
        f'The table seems to have no header: line {line} ("{_preview(header.row)}") reads like a row of data.',
        Location(label, line),
        f"If so, set read: {{header: false}} and name the cells under columns. Otherwise set read: {lines}.",
        fields={"setting": "header"},
    )
    error.redacted = f"The table seems to have no header: line {line} reads like a row of data."
    return error


def _rivals_error(header: Header, label: str) -> ForgeError:
    rows = [header.row, *header.rivals[:1], *header.rivals[1:][-1:]]
    shown = " or ".join(f'line {row.line} ("{_preview(row)}")' for row in rows)
    hint = f"Say which with read: {' or '.join(f'{{header_line: {row.line}}}' for row in rows)}."
    if header.data_line:
        hint += f" Add data_line: {header.data_line} if the rows only start there."
    error = UnreadableFileError(
        f"The header may be {shown}.", Location(label, rows[1].line), hint, fields={"setting": "header_line"}
    )
    error.redacted = f"The header may be any of the lines {format_list((str(row.line) for row in rows), len(rows))}."
    return error
