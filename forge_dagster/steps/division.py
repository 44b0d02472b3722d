"""A full build that is too large for one task, as its step hands it to a cluster."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from forge_dagster.tables import TableState

if TYPE_CHECKING:
    from forge_dagster.steps.work import Staged, Work

States = Mapping[str, TableState]
Finish = Callable[["Work", States], "Staged"]
MOST_TASKS = 2000


@dataclass(frozen=True)
class Cut:
    """A table to deal out: as its rows lie, or `by` the hash of some SQL, which keeps equal ones together.

    `prepared` turns the query for some of the rows into the one for what is dealt out in their place.
    """

    state: TableState
    by: str = ""
    prepared: Callable[["Work", str], str] = lambda _, rows: rows


@dataclass(frozen=True)
class Division:
    """Each of the `tasks` runs `part` with a share of each cut, under its name. One then runs `finish` on the union.

    A part finds its step's own tables without rows, and so keeps their field ids. It may return no table.
    """

    tasks: int
    cuts: Mapping[str, Cut]
    part: Callable[["Work"], States]
    finish: Finish


class DividedError(Exception):
    """Ends a step's work in this task. `cause` is as in `Staged`."""

    def __init__(self, division: Division, cause: str = "") -> None:
        super().__init__(division, cause)
        self.division, self.cause = division, cause
