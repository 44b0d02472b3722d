"""The boxes and arrows of a diagram. The template draws them as SVG, and `static/diagram.js` lays them out."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Line:
    """One line of a box: a column or a property."""

    name: str
    note: str = ""
    href: str | None = None
    #: A CSS class.
    style: str = ""


@dataclass(frozen=True)
class Box:
    """A table or a type. Its title is unique in the diagram."""

    title: str
    lines: Sequence[Line] = ()
    href: str | None = None
    style: str = ""


@dataclass(frozen=True)
class Arrow:
    """An arrow between the lines of two boxes, which it names by their titles. A line of None stands for the title."""

    source: str
    source_line: str | None
    target: str
    target_line: str | None
    style: str = ""
    label: str = ""
    tooltip: str = ""


@dataclass(frozen=True)
class Diagram:
    boxes: Sequence[Box]
    arrows: Sequence[Arrow]
