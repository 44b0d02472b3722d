"""Lays out the picture of an object's history: which value holds when, and what was believed before.

The axis is not to scale. The instants at which anything changes are evenly spaced, so a short period can still be read.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import count

from forge_dagster.pipeline.masking import MASK
from forge_dagster.services.results import ObjectReport, TextValues

#: In pixels: where the axis begins and ends, and the height of one row of bars.
_LEFT = 130
_RIGHT = 1000
_LANE_HEIGHT = 28
_MAX_TICKS = 8
_MAX_SUPERSEDED = 30


@dataclass(frozen=True)
class Bar:
    """One value over the period in which it holds."""

    x: float
    y: float
    width: float
    row: TextValues
    is_superseded: bool
    #: 0 and 1 in turns, so that neighbouring bars can be told apart.
    shade: int


def time_within(row: TextValues) -> str | None:
    """Return a valid time at which a row's value holds, for a link to it. None if any time will do."""
    since, until = (None if row[end] == MASK else row[end] for end in ("valid_from", "valid_to"))
    if since or not until:
        return since
    try:
        return str(datetime.fromisoformat(until) - timedelta(seconds=1))
    except (ValueError, OverflowError):
        return None


class Timeline:
    """The bars, labels and ticks of one object's history."""

    def __init__(self, report: ObjectReport) -> None:
        superseded = [
            row for row in report.superseded[-_MAX_SUPERSEDED:] if MASK not in (row["valid_from"], row["valid_to"])
        ]
        rows = [*report.timeline, *superseded]
        bounds = sorted({row[end] for row in rows for end in ("valid_from", "valid_to") if row[end]}, key=_time_order)
        spacing = (_RIGHT - _LEFT) / (len(bounds) + 1)
        self._x_of = {time: _LEFT + spacing * number for number, time in enumerate(bounds, 1)}
        bounds_passed = sum(_time_order(time) <= _time_order(report.valid_at) for time in bounds)

        #: The labelled times, each with its x.
        self.ticks = list(self._x_of.items())[:: len(bounds) // _MAX_TICKS + 1]
        #: The x of the valid time that the page shows.
        self.marker = _LEFT + spacing * (bounds_passed + 0.5)
        self.bars: list[Bar] = []
        #: The properties, each with the y of its first lane.
        self.names: list[tuple[str, float]] = []
        self.height = _LANE_HEIGHT

        for name in dict.fromkeys(row["property"] for row in (*report.properties, *rows)):
            current = [row for row in report.timeline if row["property"] == name]
            earlier = [row for row in superseded if row["property"] == name]
            if current or earlier:
                self.names.append((name, self.height))
                self._add_bars(current, is_superseded=False)
                self._add_bars(earlier, is_superseded=True)

    def _add_bars(self, rows: list[TextValues], *, is_superseded: bool) -> None:
        """Add new lanes at the bottom, and put each row into the first one in which it overlaps no other."""
        lane_ends: dict[int, float] = {}
        for number, row in enumerate(sorted(rows, key=self._start_of)):
            start = self._start_of(row)
            end = self._x_of.get(row["valid_to"] or "", _RIGHT)
            lane = next(lane for lane in count() if lane_ends.get(lane, 0) <= start)
            lane_ends[lane] = end
            self.bars.append(Bar(start, self.height + lane * _LANE_HEIGHT, end - start, row, is_superseded, number % 2))
        self.height += len(lane_ends) * _LANE_HEIGHT

    def _start_of(self, row: TextValues) -> float:
        return self._x_of.get(row["valid_from"] or "", _LEFT)


def _time_order(time: str) -> tuple[int, str]:
    """Return a sort key for a time as text. All are in UTC, but their years may have more than four digits."""
    year = time.partition("-")[0]
    return len(year), time.removesuffix("+00")
