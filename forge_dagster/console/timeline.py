"""The picture of an object's history: which value holds when, and what was believed before."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import count

from forge_dagster.services.results import ObjectReport

LEFT, WIDTH, LANE = 130, 1000, 28
_MOST_TICKS, _MOST_EARLIER = 8, 30


@dataclass(frozen=True)
class Bar:
    x: float
    y: float
    width: float
    row: dict[str, str | None]
    is_earlier: bool
    shade: int

    @property
    def inside(self) -> str | None:
        """A valid time at which it holds, unless any will do."""
        since, until = self.row["valid_from"], self.row["valid_to"]
        with suppress(ValueError, OverflowError):
            return since or (until and str(datetime.fromisoformat(until) - timedelta(seconds=1)))
        return None


class Timeline:
    """The instants at which something changes are evenly spaced, so that a short stretch can still be read."""

    def __init__(self, report: ObjectReport) -> None:
        earlier = report.superseded[-_MOST_EARLIER:] if report.timeline else []
        texts = {row[end] for row in (*report.timeline, *earlier) for end in ("valid_from", "valid_to") if row[end]}
        bounds = sorted(texts, key=_order)
        self._step = (WIDTH - LEFT) / (len(bounds) + 1)
        self._x = {text: LEFT + self._step * number for number, text in enumerate(bounds, 1)}
        self.ticks = list(self._x.items())[:: len(bounds) // _MOST_TICKS + 1]
        self.marker = LEFT + self._step * (sum(_order(each) <= _order(report.valid_at) for each in bounds) + 0.5)
        self.bars: list[Bar] = []
        self.names: list[tuple[str, float]] = []
        self.height = LANE
        for name in dict.fromkeys(row["property"] for row in (*report.properties, *earlier)):
            own, before = ([row for row in rows if row["property"] == name] for rows in (report.timeline, earlier))
            self.names += [(name, self.height)] if own or before else []
            self._place(own, is_earlier=False)
            self._place(before, is_earlier=True)

    def _place(self, rows: list[dict[str, str | None]], is_earlier: bool) -> None:
        """Each goes into the first lane in which it overlaps no other."""
        ends: dict[int, float] = {}
        spans = [(self._x.get(r["valid_from"] or "", LEFT), self._x.get(r["valid_to"] or "", WIDTH), r) for r in rows]
        for number, (start, end, row) in enumerate(sorted(spans, key=lambda span: span[0])):
            lane = next(lane for lane in count() if ends.get(lane, 0) <= start)
            ends[lane] = end
            self.bars.append(Bar(start, self.height + lane * LANE, end - start, row, is_earlier, number % 2))
        self.height += len(ends) * LANE


def _order(text: str) -> tuple[int, str]:
    """Times are in UTC, and their years may have more than four digits."""
    return len(text.partition("-")[0]), text.removesuffix("+00")
