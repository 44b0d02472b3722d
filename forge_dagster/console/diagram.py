"""Lays out boxes of rows from left to right, with the edges between their rows routed around other boxes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean

HEAD, ROW, MARGIN = 34, 22, 16
_GAP, _BETWEEN, _LETTER, _SWEEPS = 84, 22, 7.2, 4


@dataclass(frozen=True)
class Line:
    name: str
    note: str = ""
    href: str | None = None
    style: str = ""


@dataclass(eq=False)
class Box:
    """One without a title is a place at which an edge passes a layer."""

    title: str = ""
    lines: Sequence[Line] = ()
    href: str | None = None
    style: str = ""
    x: float = 0
    y: float = 0
    width: float = 0

    @property
    def height(self) -> float:
        return HEAD + ROW * len(self.lines) + 6 * bool(self.lines) if self.title else 0

    def port(self, name: str | None) -> float:
        """How far below its top an edge meets a row, or else the title."""
        number = next((number for number, line in enumerate(self.lines) if line.name == name), None)
        return min(HEAD, self.height) / 2 if number is None else HEAD + ROW * (number + 0.5) + 2


@dataclass(eq=False)
class Arrow:
    source: Box
    source_row: str | None
    target: Box
    target_row: str | None
    style: str = ""
    label: str = ""
    says: str = ""
    path: str = ""
    middle: tuple[float, float] = (0, 0)


Port = tuple[Box, str | None]


@dataclass
class Diagram:
    boxes: list[Box]
    arrows: list[Arrow]
    width: float = 0
    height: float = 0
    _layers: dict[int, list[Box]] = field(default_factory=lambda: defaultdict(list))

    def __post_init__(self) -> None:
        ranks = self._ranks()
        for box in self.boxes:
            self._layers[ranks[box]].append(box)
        routes = self._routes(ranks)
        self._arrange([pair for route in routes.values() for pair in pairwise(route)])
        for arrow in self.arrows:
            self._draw(arrow, routes.get(arrow))

    def _ranks(self) -> dict[Box, int]:
        """Each box is right of those that lead to it, as far as no cycle prevents that."""
        after: dict[Box, list[Box]] = {box: [] for box in self.boxes}
        for arrow in self.arrows:
            after[arrow.source].append(arrow.target)
        done: dict[Box, None] = {}
        seen: set[Box] = set()
        waiting = [(box, False) for box in reversed(self.boxes)]
        while waiting:
            box, is_left = waiting.pop()
            if is_left:
                done[box] = None
            elif box not in seen:
                seen.add(box)
                waiting += [(box, True), *((other, False) for other in after[box])]
        order = {box: place for place, box in enumerate(reversed(done))}
        ranks = dict.fromkeys(order, 0)
        for box in order:
            for other in (other for other in after[box] if order[other] > order[box]):
                ranks[other] = max(ranks[other], ranks[box] + 1)
        for box in reversed(order):
            ranks[box] = min(
                (ranks[other] - 1 for other in after[box] if order[other] > order[box]), default=ranks[box]
            )
        return ranks

    def _routes(self, ranks: dict[Box, int]) -> dict[Arrow, list[Port]]:
        """From left to right. The edges that leave one row pass each layer together."""
        routes, passes = {}, {}
        for arrow in (each for each in self.arrows if each.source is not each.target):
            ends = sorted(
                [(arrow.source, arrow.source_row), (arrow.target, arrow.target_row)], key=lambda e: ranks[e[0]]
            )
            between = range(ranks[ends[0][0]] + 1, ranks[ends[1][0]])
            for rank in (rank for rank in between if (ends[0], rank) not in passes):
                passes[ends[0], rank] = Box()
                self._layers[rank].append(passes[ends[0], rank])
            routes[arrow] = [ends[0], *((passes[ends[0], rank], None) for rank in between), ends[1]]
        return routes

    def _arrange(self, steps: list[tuple[Port, Port]]) -> None:
        """Layer by layer and back again, each box moves towards those that it is joined to."""
        layers = [self._layers[rank] for rank in sorted(self._layers)]
        pulls: dict[tuple[Box, bool], list[tuple[str | None, Port]]] = defaultdict(list)
        for left, right in steps:
            pulls[right[0], True].append((right[1], left))
            pulls[left[0], False].append((left[1], right))
        for sweep in range(2 * _SWEEPS + 1):
            forwards = sweep % 2 == 0
            for layer in layers if forwards else reversed(layers):
                for box in (box for box in layer if pulls[box, forwards]):
                    box.y = fmean(
                        other.y + other.port(row) - box.port(own) for own, (other, row) in pulls[box, forwards]
                    )
                _stack(layer)
        every, x = [box for layer in layers for box in layer], float(MARGIN)
        top = min((box.y for box in every), default=0) - MARGIN
        gap = max([_GAP, *(len(arrow.label) * 6.5 + 50 for arrow in self.arrows)])
        for layer in layers:
            width = max(map(_width, layer))
            for box in layer:
                box.x, box.y, box.width = x, box.y - top, width
            x += width + gap
        self.width = x - gap * (not any(arrow.source is arrow.target for arrow in self.arrows)) + MARGIN
        self.height = max((box.y + box.height for box in every), default=0) + MARGIN

    @staticmethod
    def _draw(arrow: Arrow, route: list[Port] | None) -> None:
        if route is None:
            box = arrow.source
            x, start, end = box.x + box.width, box.y + box.port(arrow.source_row), box.y + box.port(arrow.target_row)
            arrow.path = f"M{x},{start} C{x + 50},{start + 4} {x + 50},{end - 4} {x},{end}"
            arrow.middle = x + 44 + len(arrow.label) * 3.2, (start + end) / 2 + 10
            return
        points = [(x, box.y + box.port(row)) for box, row in route for x in (box.x, box.x + box.width)][1:-1]
        points = points if route[0][0] is arrow.source else points[::-1]
        curves = (
            f"C{(a + c) / 2:.0f},{b:.0f} {(a + c) / 2:.0f},{d:.0f} {c:.0f},{d:.0f}"
            for (a, b), (c, d) in pairwise(points)
        )
        arrow.path = f"M{points[0][0]:.0f},{points[0][1]:.0f} {' '.join(curves)}"
        arrow.middle = (points[0][0] + points[1][0]) / 2, (points[0][1] + points[1][1]) / 2


def _width(box: Box) -> float:
    texts = [len(box.title) + 2, *(len(line.name) + len(line.note) + 2 * bool(line.note) for line in box.lines)]
    return max(120, max(texts) * _LETTER + 24)


def _stack(layer: list[Box]) -> None:
    """Moves overlapping boxes apart, and keeps their mean where it was."""
    layer.sort(key=lambda box: box.y + box.height / 2)
    wanted = fmean(box.y for box in layer)
    for above, box in pairwise(layer):
        box.y = max(box.y, above.y + above.height + (_BETWEEN if above.title and box.title else _BETWEEN / 2))
    shift = fmean(box.y for box in layer) - wanted
    for box in layer:
        box.y -= shift
