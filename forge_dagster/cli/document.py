"""A report as plain blocks, and its three forms. No text in a block is markup."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from typing import Literal

from forge_dagster.cli.output import print_labeled, print_table, printable

Tone = Literal["", "good", "warn", "bad"]
#: GitHub takes 65,536 characters in a comment.
MOST_MARKDOWN = 60_000
_MOST_CELL = 120


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 2


@dataclass(frozen=True)
class Line:
    """The `label` stands out, in the colour of the `tone`."""

    label: str
    text: str = ""
    tone: Tone = ""


@dataclass(frozen=True)
class Table:
    """A cell that is None is NULL. `right` names the columns of numbers. A `compared` one has a before and an after."""

    header: Sequence[str]
    rows: Sequence[Sequence[str | None]]
    right: Collection[str] = ()
    compared: bool = False

    @property
    def cells(self) -> list[list[str | None]]:
        return [[cell and _clipped(cell) for cell in row] for row in self.rows]


Block = Heading | Line | Table


def _clipped(text: str) -> str:
    text = printable(text).replace("\n", "\\n")
    return text if len(text) <= _MOST_CELL else text[: _MOST_CELL - 1] + "…"


def print_text(blocks: Sequence[Block]) -> None:
    colours = {"": "bold", "good": "green", "warn": "yellow", "bad": "bold red"}
    for before, block in zip([None, *blocks], blocks, strict=False):
        if before and (isinstance(block, Heading) or isinstance(before, Table)):
            print()
        match block:
            case Heading():
                print_labeled(printable(block.text), "bold underline", "")
            case Line():
                gap = " " if block.label and block.text else ""
                print_labeled(printable(block.label), colours[block.tone], gap + block.text)
            case Table():
                print_table(block.header, block.cells, block.right, indent=2)


def _in_markdown(text: str) -> str:
    """Hosts turn more than Markdown into links and mentions, but nothing inside of code."""
    text = printable(text).replace("\n", " ")
    return re.sub(r"\S+", _inert, text)


def _inert(word: re.Match[str]) -> str:
    """An underscore between letters is no markup. A slash may start a command to the host."""
    text = re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", escape(word[0], quote=False))
    is_live = re.search(r"[@#]|://|www\.|[!%&$~]\w|:\w*[A-Za-z]\w*:|^/", word[0], re.IGNORECASE)
    return f"<code>{text}</code>" if is_live else text


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"\n\n{fence}text\n{printable(text)}\n{fence}" if text else ""


def _markdown(block: Block) -> str:
    match block:
        case Heading():
            return f"{'#' * (block.level + 1)} {_in_markdown(block.text)}"
        case Line():
            label = f"**{_in_markdown(block.label)}**" if block.label else ""
            first, _, rest = block.text.partition("\n")
            return f"{label} {_in_markdown(first)}".strip() + _fenced(rest)
    rows = [
        map(_in_markdown, block.header),
        ("--:" if name in block.right else "---" for name in block.header),
        *(("*NULL*" if cell is None else _in_markdown(cell) for cell in row) for row in block.cells),
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def as_markdown(blocks: Sequence[Block]) -> str:
    """Blocks that do not fit a comment are left out, so what matters most must come first."""
    kept, room = [], MOST_MARKDOWN
    for text in map(_markdown, blocks):
        if (size := len(text.encode()) + 2) > room:
            head = text.encode()[:room].decode(errors="ignore").rpartition("\n")[0]
            kept += [head] if head.startswith("|") and head.count("\n") > 1 else []
            kept.append("**The rest does not fit a comment.** The HTML report has all of it.")
            break
        kept.append(text)
        room -= size
    return "\n\n".join(kept) + "\n"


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


def _html(block: Block) -> Iterator[str]:
    match block:
        case Heading():
            yield f"<h{block.level}>{escape(printable(block.text))}</h{block.level}>"
        case Line():
            label = f'<b class="{block.tone}">{escape(printable(block.label))}</b> ' if block.label else ""
            first, _, rest = escape(printable(block.text)).partition("\n")
            yield f"<p>{label}{first}</p>" + (f"<pre>{rest}</pre>" if rest else "")
        case Table():
            sides = {"before", "after"} if block.compared else set()
            kinds = ["right" if name in block.right else name if name in sides else "" for name in block.header]
            names = (f'<th class="{k}">{escape(printable(n))}</th>' for k, n in zip(kinds, block.header, strict=True))
            yield f"<div><table><tr>{''.join(names)}</tr>"
            for row in block.cells:
                texts = ("<i>NULL</i>" if cell is None else escape(cell) for cell in row)
                cells = (f'<td class="{kind}">{text}</td>' for kind, text in zip(kinds, texts, strict=True))
                yield f"<tr>{''.join(cells)}</tr>"
            yield "</table></div>"


def as_html(blocks: Sequence[Block]) -> str:
    """One page that runs no script and loads nothing."""
    title = next(block.text for block in blocks if isinstance(block, Heading))
    head = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(printable(title))}</title><style>{_STYLE}</style></head><body>",
    ]
    return "\n".join([*head, *(line for block in blocks for line in _html(block)), "</body></html>\n"])
