"""Results go to standard output, progress and errors to standard error. Users' text is never markup."""

import json
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from forge_dagster.core.errors import ForgeError
from forge_dagster.core.wording import pluralize

if TYPE_CHECKING:
    from rich.console import Console

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Data must not be able to send commands to the terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def console(errors: bool = False) -> "Console":
    from rich.console import Console

    terminal = (sys.stderr if errors else sys.stdout).isatty()
    return Console(stderr=errors, markup=False, highlight=False, emoji=False, width=None if terminal else 4000)


def print_labeled(label: str, style: str, text: str, errors: bool = False) -> None:
    from rich.text import Text

    console(errors).print(Text.assemble((label, style), printable(text)), soft_wrap=True)


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2))


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print_labeled("warning: ", "yellow", warning, errors=True)


def print_error(error: ForgeError, as_json: bool) -> None:
    if as_json:
        print_json({"errors": [problem.to_dict() for problem in error.problems]})
    for problem in error.problems:
        print_labeled("error: ", "bold red", str(problem), errors=True)
    if len(error.problems) > 1:
        print(pluralize(len(error.problems), "error"), file=sys.stderr)


def print_table(
    header: Sequence[str],
    rows: Iterable[Sequence[str | None]],
    right: Collection[str] = (),
    styles: Mapping[str, str] | None = None,
    indent: int = 0,
) -> None:
    """`right` names the columns of numbers, and `styles` the colours of cells by their text."""
    from rich import box
    from rich.padding import Padding
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in header:
        table.add_column(Text(printable(name)), justify="right" if name in right else "left", overflow="fold")
    for row in rows:
        table.add_row(
            *(Text("NULL", "dim") if c is None else Text(printable(c), (styles or {}).get(c, "")) for c in row)
        )
    out = console()
    with out.capture() as captured:
        out.print(Padding(table, (0, 0, 0, indent), expand=False))
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_note(text: str) -> None:
    print(printable(text), file=sys.stderr)


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A spinner with the time on a terminal, and a line for each stage in a log."""
    if not sys.stderr.isatty():
        yield print_note
        return
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console(errors=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("")
        yield lambda text: bar.update(task, description=printable(text))
