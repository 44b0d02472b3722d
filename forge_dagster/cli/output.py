"""Prints to the terminal. Results go to standard output, and progress, logs and errors to standard error.

Text from users or from the data is never read as markup, and cannot send commands to the terminal. Rich is imported
only when it is used, since that takes a noticeable part of a short command.
"""

import json
import logging
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import TYPE_CHECKING

from forge_dagster.core.errors import ForgeError, Problem
from forge_dagster.core.wording import pluralize

if TYPE_CHECKING:
    from rich.console import Console

# Styles, as Rich names them.
GOOD = "green"
WARN = "yellow"
BAD = "bold red"
BOLD = "bold"

#: All control characters but the newline.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
#: Output that goes to a file or a pipe is not wrapped.
_WIDTH_WITHOUT_TERMINAL = 4000
_FORGE_LOGGER = logging.getLogger("forge_dagster")


def printable(text: str) -> str:
    """Return the text with its control characters escaped, so that data cannot send commands to the terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)


def format_size(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"


def print_line(text: str) -> None:
    """Print a line of the result that may contain text from users or from the data."""
    print(printable(text))


def print_note(text: str) -> None:
    """Print a line that is no part of the result."""
    print(printable(text), file=sys.stderr)


def print_labeled(label: str, style: str, text: str = "", *, to_stderr: bool = False) -> None:
    """Print a label in a style, directly followed by plain text."""
    from rich.text import Text

    _console(to_stderr=to_stderr).print(Text.assemble((printable(label), style), printable(text)), soft_wrap=True)


def print_warning(warning: str) -> None:
    print_labeled("warning: ", WARN, warning, to_stderr=True)


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print_warning(warning)


def print_error(error: ForgeError, *, as_json: bool) -> None:
    """Print each problem of an error to standard error. With `as_json`, they are also the command's result."""
    if as_json:
        print_json({"errors": error.problems})
    for problem in error.problems:
        print_labeled("error: ", BAD, str(problem), to_stderr=True)
    if len(error.problems) > 1:
        print_note(pluralize(len(error.problems), "error"))


def print_json(report: object) -> None:
    """Print a report as JSON. A dataclass becomes an object with its fields, and a problem has one form everywhere."""
    print(json.dumps(report, indent=2, default=_json_object))


def _json_object(value: object) -> dict[str, object]:
    if isinstance(value, Problem):
        return value.to_dict()
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    raise TypeError(f"{type(value).__name__} has no JSON form.")


def print_table(
    header: Sequence[str],
    rows: Iterable[Sequence[str | None]],
    *,
    right: Collection[str] = (),
    styles: Mapping[str, str] | None = None,
    indent: int = 0,
) -> None:
    """Print a table, in which None shows as NULL.

    Args:
        right: The columns to align to the right.
        styles: The style of each cell that has exactly this text.
    """
    from rich import box
    from rich.padding import Padding
    from rich.table import Table
    from rich.text import Text

    def styled(cell: str | None) -> Text:
        if cell is None:
            return Text("NULL", "dim")
        return Text(printable(cell), styles.get(cell, "") if styles else "")

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in header:
        table.add_column(Text(printable(name)), justify="right" if name in right else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(styled, row))
    console = _console()
    with console.capture() as captured:
        console.print(Padding(table, (0, 0, 0, indent), expand=False))
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


@contextmanager
def show_progress() -> Iterator[Callable[[str], None]]:
    """Yield a function that reports what is happening now.

    A terminal shows it beside a spinner. In a log, or between the lines of --verbose, each report is a line.
    """
    if not sys.stderr.isatty() or _FORGE_LOGGER.isEnabledFor(logging.DEBUG):
        yield print_note
        return
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=_console(to_stderr=True), transient=True, redirect_stdout=False) as spinner:
        task = spinner.add_task("")
        yield lambda text: spinner.update(task, description=printable(text))


class _PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record).expandtabs(4))


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """Print all of FORGE's log records, including the SQL that runs. Other libraries' loggers stay as they are."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_PrintableFormatter("%(asctime)s.%(msecs)03d %(name)s: %(message)s", datefmt="%H:%M:%S"))
    level, propagates = _FORGE_LOGGER.level, _FORGE_LOGGER.propagate
    _FORGE_LOGGER.addHandler(handler)
    _FORGE_LOGGER.setLevel(logging.DEBUG)
    # A library or a transform may add a handler to the root logger, which would print each record again.
    _FORGE_LOGGER.propagate = False
    try:
        yield
    finally:
        _FORGE_LOGGER.removeHandler(handler)
        _FORGE_LOGGER.setLevel(level)
        _FORGE_LOGGER.propagate = propagates


def _console(*, to_stderr: bool = False) -> "Console":
    from rich.console import Console

    stream = sys.stderr if to_stderr else sys.stdout
    width = None if stream.isatty() else _WIDTH_WITHOUT_TERMINAL
    return Console(stderr=to_stderr, markup=False, highlight=False, emoji=False, width=width)
