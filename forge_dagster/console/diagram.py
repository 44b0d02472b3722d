"""Lays out a diagram of boxes and arrows from left to right, for the template to draw as SVG.

This is the usual layered (Sugiyama) layout:

1. Each box gets a layer, to the right of the boxes that point to it.
2. An arrow that spans several layers gets an invisible box in each layer between, so that it goes around real boxes.
3. Sweeping through the layers a few times, each box moves towards the boxes that it is joined to.

All measures are in pixels.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

_TITLE_HEIGHT = 34
_LINE_HEIGHT = 22
_BOTTOM_PADDING = 6
_MARGIN = 16
_MIN_LAYER_GAP = 84
_BOX_GAP = 22
_MIN_BOX_WIDTH = 120
_LETTER_WIDTH = 7.2
_LABEL_LETTER_WIDTH = 6.5
#: An odd number, so that the last sweep goes from left to right.
_SWEEPS = 9


@dataclass(frozen=True)
class Line:
    """One line of a box: a column or a property."""

    name: str
    note: str = ""
    href: str | None = None
    #: A CSS class.
    style: str = ""


@dataclass(eq=False)
class Box:
    """A table or a type. One without a title is invisible, and marks where an arrow passes through a layer."""

    title: str = ""
    lines: Sequence[Line] = ()
    href: str | None = None
    style: str = ""
    #: The layout sets these three.
    x: float = 0
    y: float = 0
    width: float = 0

    @property
    def height(self) -> float:
        if not self.title:
            return 0
        if not self.lines:
            return _TITLE_HEIGHT
        return _TITLE_HEIGHT + _LINE_HEIGHT * len(self.lines) + _BOTTOM_PADDING

    def port(self, line_name: str | None) -> float:
        """Return how far below the box's top an arrow meets a line, or the title if there is no such line."""
        for number, line in enumerate(self.lines):
            if line.name == line_name:
                return _TITLE_HEIGHT + _LINE_HEIGHT * (number + 0.5) + 2
        return min(_TITLE_HEIGHT, self.height) / 2


@dataclass(eq=False)
class Arrow:
    """An arrow between the lines of two boxes. A line of None stands for the box's title."""

    source: Box
    source_line: str | None
    target: Box
    target_line: str | None
    style: str = ""
    label: str = ""
    tooltip: str = ""
    #: The layout sets these two: the SVG path, and where the label goes.
    path: str = ""
    middle: tuple[float, float] = (0, 0)

    @property
    def is_loop(self) -> bool:
        return self.source is self.target


class _Port(NamedTuple):
    """A place at which an arrow touches a box."""

    box: Box
    line: str | None

    @property
    def y(self) -> float:
        return self.box.y + self.box.port(self.line)


class Diagram:
    """Boxes and arrows with their positions, which are worked out on creation."""

    def __init__(self, boxes: list[Box], arrows: list[Arrow]) -> None:
        self.boxes = boxes
        self.arrows = arrows
        ranks = _assign_ranks(boxes, arrows)
        boxes_by_rank: dict[int, list[Box]] = defaultdict(list)
        for box in boxes:
            boxes_by_rank[ranks[box]].append(box)
        routes = _route_arrows(arrows, ranks, boxes_by_rank)
        layers = [boxes_by_rank[rank] for rank in sorted(boxes_by_rank)]

        self.height = _place_vertically(layers, [hop for route in routes.values() for hop in pairwise(route)])
        self.width = _place_horizontally(layers, arrows)
        for arrow in arrows:
            if arrow.is_loop:
                _draw_loop(arrow)
            else:
                _draw_route(arrow, routes[arrow])


def _assign_ranks(boxes: list[Box], arrows: list[Arrow]) -> dict[Box, int]:
    """Return each box's layer. An arrow that closes a cycle is ignored, and so points from right to left."""
    successors: dict[Box, list[Box]] = {box: [] for box in boxes}
    for arrow in arrows:
        successors[arrow.source].append(arrow.target)
    order = _topological_order(boxes, successors)
    position = {box: number for number, box in enumerate(order)}
    later_successors = {box: [other for other in successors[box] if position[other] > position[box]] for box in order}

    ranks = dict.fromkeys(order, 0)
    for box in order:
        for other in later_successors[box]:
            ranks[other] = max(ranks[other], ranks[box] + 1)
    # Then each box moves as far right as its successors allow, which keeps arrows short.
    for box in reversed(order):
        ranks[box] = min((ranks[other] - 1 for other in later_successors[box]), default=ranks[box])
    return ranks


def _topological_order(boxes: list[Box], successors: dict[Box, list[Box]]) -> list[Box]:
    """Return the reverse post-order of a depth-first search, which also exists where there are cycles."""
    finished = []
    seen = set()
    stack = [(box, False) for box in reversed(boxes)]
    while stack:
        box, is_finished = stack.pop()
        if is_finished:
            finished.append(box)
        elif box not in seen:
            seen.add(box)
            stack.append((box, True))
            stack += [(other, False) for other in successors[box]]
    return finished[::-1]


def _route_arrows(
    arrows: list[Arrow], ranks: dict[Box, int], boxes_by_rank: dict[int, list[Box]]
) -> dict[Arrow, list[_Port]]:
    """Return the ports that each arrow touches from left to right, and add the invisible boxes to their layers.

    Arrows that leave the same port share their invisible boxes, so they run together until they part.
    """
    routes = {}
    waypoints: dict[tuple[_Port, int], Box] = {}
    for arrow in arrows:
        if arrow.is_loop:
            continue
        ends = _Port(arrow.source, arrow.source_line), _Port(arrow.target, arrow.target_line)
        left, right = sorted(ends, key=lambda port: ranks[port.box])
        route = [left]
        for rank in range(ranks[left.box] + 1, ranks[right.box]):
            if (left, rank) not in waypoints:
                waypoints[left, rank] = Box()
                boxes_by_rank[rank].append(waypoints[left, rank])
            route.append(_Port(waypoints[left, rank], None))
        routes[arrow] = [*route, right]
    return routes


def _place_vertically(layers: list[list[Box]], hops: list[tuple[_Port, _Port]]) -> float:
    """Set each box's `y`, and return the diagram's height. A hop is the piece of an arrow between two layers."""
    # For each box, its own lines with the ports that they are joined to.
    left_neighbours: dict[Box, list[tuple[str | None, _Port]]] = defaultdict(list)
    right_neighbours: dict[Box, list[tuple[str | None, _Port]]] = defaultdict(list)
    for left, right in hops:
        left_neighbours[right.box].append((right.line, left))
        right_neighbours[left.box].append((left.line, right))

    for sweep in range(_SWEEPS):
        goes_right = sweep % 2 == 0
        neighbours = left_neighbours if goes_right else right_neighbours
        for layer in layers if goes_right else layers[::-1]:
            for box in layer:
                if neighbours[box]:
                    box.y = fmean(port.y - box.port(line) for line, port in neighbours[box])
            _move_apart(layer)

    boxes = [box for layer in layers for box in layer]
    top = min((box.y for box in boxes), default=0) - _MARGIN
    for box in boxes:
        box.y -= top
    return max((box.y + box.height for box in boxes), default=0) + _MARGIN


def _move_apart(layer: list[Box]) -> None:
    """Separate the overlapping boxes of a layer, and keep their mean position where it was."""
    layer.sort(key=lambda box: box.y + box.height / 2)
    mean_before = fmean(box.y for box in layer)
    for above, box in pairwise(layer):
        gap = _BOX_GAP if above.title and box.title else _BOX_GAP / 2
        box.y = max(box.y, above.y + above.height + gap)
    shift = fmean(box.y for box in layer) - mean_before
    for box in layer:
        box.y -= shift


def _place_horizontally(layers: list[list[Box]], arrows: list[Arrow]) -> float:
    """Set each box's `x` and `width`, and return the diagram's width."""
    gap = max([_MIN_LAYER_GAP, *(len(arrow.label) * _LABEL_LETTER_WIDTH + 50 for arrow in arrows)])
    x = float(_MARGIN)
    for layer in layers:
        width = max(map(_needed_width, layer))
        for box in layer:
            box.x = x
            box.width = width
        x += width + gap
    # A loop is drawn to the right of its box, so it may need the gap after the last layer.
    if not any(arrow.is_loop for arrow in arrows):
        x -= gap
    return x + _MARGIN


def _needed_width(box: Box) -> float:
    texts = [f"{box.title}  ", *(f"{line.name}  {line.note}" if line.note else line.name for line in box.lines)]
    return max(_MIN_BOX_WIDTH, max(map(len, texts)) * _LETTER_WIDTH + 24)


def _draw_loop(arrow: Arrow) -> None:
    box = arrow.source
    x = box.x + box.width
    start = _Port(box, arrow.source_line).y
    end = _Port(box, arrow.target_line).y
    arrow.path = f"M{x},{start} C{x + 50},{start + 4} {x + 50},{end - 4} {x},{end}"
    arrow.middle = x + 44 + len(arrow.label) * 3.2, (start + end) / 2 + 10


def _draw_route(arrow: Arrow, route: list[_Port]) -> None:
    """Draw a smooth curve from the edge of the first box, through the invisible ones, to the edge of the last."""
    both_edges = [(x, port.y) for port in route for x in (port.box.x, port.box.x + port.box.width)]
    points = both_edges[1:-1]
    if route[0].box is not arrow.source:
        points.reverse()
    (start_x, start_y), (next_x, next_y) = points[:2]
    commands = [f"M{start_x:.0f},{start_y:.0f}"]
    for (x1, y1), (x2, y2) in pairwise(points):
        halfway = (x1 + x2) / 2
        commands.append(f"C{halfway:.0f},{y1:.0f} {halfway:.0f},{y2:.0f} {x2:.0f},{y2:.0f}")
    arrow.path = " ".join(commands)
    arrow.middle = (start_x + next_x) / 2, (start_y + next_y) / 2
