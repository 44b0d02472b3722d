"""A report as a list of plain blocks, which can be written as terminal text, Markdown or HTML.

The text in a block may come from the data or from an untrusted branch, so each format escapes all of it.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from typing import Literal

from forge_dagster.cli.output import BAD, BOLD, GOOD, WARN, print_labeled, print_table, printable

Tone = Literal["", "good", "warn", "bad"]
#: GitHub takes 65,536 characters in a comment.
MAX_MARKDOWN_BYTES = 60_000
_MAX_CELL_LENGTH = 120


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 2


@dataclass(frozen=True)
class Line:
    """A paragraph whose `label` stands out in the colour of its `tone`. Further lines of `text` are shown as code."""

    label: str
    text: str = ""
    tone: Tone = ""


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    #: A cell that is None shows as NULL.
    rows: Sequence[Sequence[str | None]]
    #: The columns to align to the right.
    right: Collection[str] = ()
    #: Whether its columns "before" and "after" are coloured as such.
    is_comparison: bool = False

    @property
    def cells(self) -> list[list[str | None]]:
        """The rows, with each value shortened to one line."""
        return [[cell and _shorten(cell) for cell in row] for row in self.rows]


Block = Heading | Line | Table


def _shorten(text: str) -> str:
    text = printable(text).replace("\n", "\\n")
    return text if len(text) <= _MAX_CELL_LENGTH else text[: _MAX_CELL_LENGTH - 1] + "…"


# Terminal text

_TONE_STYLES = {"": BOLD, "good": GOOD, "warn": WARN, "bad": BAD}


def print_text(blocks: Sequence[Block]) -> None:
    previous = None
    for block in blocks:
        if previous and (isinstance(block, Heading) or isinstance(previous, Table)):
            print()
        match block:
            case Heading():
                print_labeled(block.text, "bold underline")
            case Line():
                gap = " " if block.label and block.text else ""
                print_labeled(block.label, _TONE_STYLES[block.tone], gap + block.text)
            case Table():
                print_table(block.header, block.cells, right=block.right, indent=2)
        previous = block


# Markdown

#: The characters that Markdown reads as markup. An underscore between two letters or digits is none.
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])")
#: What GitHub or GitLab would act on: mentions and issues, addresses, other references, emoji and slash commands.
_ACTIVE_ON_HOST = re.compile(r"[@#]|://|www\.|[!%&$~]\w|:\w*[A-Za-z]\w*:|^/", re.IGNORECASE)


def as_markdown(blocks: Sequence[Block]) -> str:
    """Return the document as a comment for a pull request. Whatever does not fit is left out from the end."""
    parts = []
    room = MAX_MARKDOWN_BYTES
    for block in blocks:
        text = _markdown_block(block)
        size = len(text.encode()) + len("\n\n")
        if size > room:
            whole_lines = text.encode()[:room].decode(errors="ignore").rpartition("\n")[0]
            # A table is kept in part if its two header lines and at least one row fit.
            if isinstance(block, Table) and whole_lines.count("\n") >= 2:
                parts.append(whole_lines)
            parts.append("**The rest does not fit a comment.** The HTML report has all of it.")
            break
        parts.append(text)
        room -= size
    return "\n\n".join(parts) + "\n"


def _markdown_block(block: Block) -> str:
    match block:
        case Heading():
            return f"{'#' * (block.level + 1)} {_markdown_text(block.text)}"
        case Line():
            label = f"**{_markdown_text(block.label)}**" if block.label else ""
            first_line, _, rest = block.text.partition("\n")
            paragraph = f"{label} {_markdown_text(first_line)}".strip()
            return f"{paragraph}\n\n{_code_block(rest)}" if rest else paragraph
        case Table():
            rows = [
                [_markdown_text(name) for name in block.header],
                ["--:" if name in block.right else "---" for name in block.header],
            ]
            rows += [["*NULL*" if cell is None else _markdown_text(cell) for cell in row] for row in block.cells]
            return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _markdown_text(text: str) -> str:
    """Return Markdown that shows exactly this text, on one line."""
    return re.sub(r"\S+", lambda word: _markdown_word(word[0]), printable(text).replace("\n", " "))


def _markdown_word(word: str) -> str:
    """Escape a word. Git hosts make links and mentions even from escaped text, but never from text inside <code>."""
    escaped = _MARKUP.sub(r"\\\g<0>", escape(word, quote=False))
    return f"<code>{escaped}</code>" if _ACTIVE_ON_HOST.search(word) else escaped


def _code_block(text: str) -> str:
    """Return a fenced block, whose fence is longer than any run of backticks in the text."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}text\n{printable(text)}\n{fence}"


# HTML

_STYLE = """
:root { color-scheme: light dark; --line: #8884; --dim: #7a8290; --good: #1a8a45; --warn: #b26a00; --bad: #d92f2f }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1.5rem }
h1 { font-size: 1.6rem; margin: 0 0 .4rem }
h2 { font-size: 1.15rem; margin: 1.8rem 0 .5rem; padding-bottom: .25rem; border-bottom: 1px solid var(--line) }
p { margin: .3rem 0; overflow-wrap: anywhere }
div, pre { overflow-x: auto; margin: .5rem 0 .9rem }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums }
th, td { padding: .22rem .8rem; text-align: left; vertical-align: top; border-bottom: 1px solid var(--line) }
th { color: var(--dim); font-weight: 600 }
td { white-space: pre-wrap }
i { color: var(--dim) }
.right { text-align: right }
.before { background: #f0404018 } .after { background: #20c0601c }
.good { color: var(--good) } .warn { color: var(--warn) } .bad { color: var(--bad) }
"""


def as_html(blocks: Sequence[Block]) -> str:
    """Return the document as one page, which runs no script and loads nothing."""
    title = next(block.text for block in blocks if isinstance(block, Heading))
    head = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{_html_text(title)}</title><style>{_STYLE}</style></head><body>",
    ]
    body = [line for block in blocks for line in _html_lines(block)]
    return "\n".join([*head, *body, "</body></html>\n"])


def _html_lines(block: Block) -> Iterator[str]:
    match block:
        case Heading():
            yield f"<h{block.level}>{_html_text(block.text)}</h{block.level}>"
        case Line():
            label = f'<b class="{block.tone}">{_html_text(block.label)}</b> ' if block.label else ""
            first_line, _, rest = _html_text(block.text).partition("\n")
            code = f"<pre>{rest}</pre>" if rest else ""
            yield f"<p>{label}{first_line}</p>{code}"
        case Table():
            classes = [_column_class(block, name) for name in block.header]
            yield f"<div><table>{_html_row('th', classes, block.header)}"
            for row in block.cells:
                yield _html_row("td", classes, row)
            yield "</table></div>"


def _column_class(table: Table, name: str) -> str:
    if name in table.right:
        return "right"
    if table.is_comparison and name in ("before", "after"):
        return name
    return ""


def _html_row(tag: str, classes: Sequence[str], cells: Sequence[str | None]) -> str:
    elements = []
    for css_class, cell in zip(classes, cells, strict=True):
        content = "<i>NULL</i>" if cell is None else _html_text(cell)
        elements.append(f'<{tag} class="{css_class}">{content}</{tag}>')
    return f"<tr>{''.join(elements)}</tr>"


def _html_text(text: str) -> str:
    return escape(printable(text))
