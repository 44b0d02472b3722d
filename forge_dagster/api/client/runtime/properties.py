"""Properties, and the filters, orderings and metrics that are made from them.

`Owner` is the class of the objects. With it, a type checker refuses a filter on customers in a search for orders.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Generic, NoReturn, TypeVar

from .values import Json, reader

Owner = TypeVar("Owner")
T = TypeVar("T")
Operand = TypeVar("Operand")
Amount = TypeVar("Amount", int, float, Decimal)


@dataclass(frozen=True)
class Filter(Generic[Owner]):
    """A condition on objects. Combine conditions with &, | and ~."""

    where: Json

    def __and__(self, other: "Filter[Owner]") -> "Filter[Owner]":
        return Filter({"and": [*self._parts("and"), *other._parts("and")]})

    def __or__(self, other: "Filter[Owner]") -> "Filter[Owner]":
        return Filter({"or": [*self._parts("or"), *other._parts("or")]})

    def __invert__(self) -> "Filter[Owner]":
        return Filter({"not": self.where})

    def __bool__(self) -> NoReturn:
        raise TypeError("Combine filters with &, | and ~, and put each in brackets: (a > 1) & (a < 5).")

    def _parts(self, operator: str) -> list[Json]:
        """Return what this adds to a combination. A chain stays flat, since the API limits the depth."""
        parts = self.where.get(operator)
        return parts if isinstance(parts, list) else [self.where]


@dataclass(frozen=True)
class Ordering(Generic[Owner]):
    """A property and a direction."""

    term: str


class Column(Generic[Owner, T]):
    """What a `Row` has a value for."""

    def __init__(self, name: str, hint: Any) -> None:
        self.name = name
        self.hint = hint

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


class Metric(Column[Owner, T]):
    """A figure about a group of objects."""

    def __init__(self, function: str, argument: str, hint: Any) -> None:
        super().__init__(f"{function}({argument})", hint)
        self.definition = {function: argument}


def count() -> Metric[Any, int]:
    """The number of objects in a group."""
    return Metric("count", "*", int)


class Property(Column[Owner, T | None]):
    """A property of any type."""

    def is_null(self) -> Filter[Owner]:
        return self._filter("is_null", True)

    def _filter(self, operator: str, operand: object) -> Filter[Owner]:
        return Filter({self.name: {operator: operand}})

    def _one_of(self, values: Iterable[object]) -> Filter[Owner]:
        if isinstance(values, str):
            raise TypeError("This takes several values, such as a list, and not one text.")
        return self._filter("in", list(values))


class Comparable(Property[Owner, T], Generic[Owner, T, Operand]):
    """A property whose values have an order. An object without a value meets only != and is_null."""

    def __eq__(self, value: Operand) -> Filter[Owner]:  # type: ignore[override]
        return self._filter("eq", value)

    def __ne__(self, value: Operand) -> Filter[Owner]:  # type: ignore[override]
        return self._filter("ne", value)

    def __lt__(self, value: Operand) -> Filter[Owner]:
        return self._filter("lt", value)

    def __le__(self, value: Operand) -> Filter[Owner]:
        return self._filter("lte", value)

    def __gt__(self, value: Operand) -> Filter[Owner]:
        return self._filter("gt", value)

    def __ge__(self, value: Operand) -> Filter[Owner]:
        return self._filter("gte", value)

    def is_in(self, values: Iterable[Operand]) -> Filter[Owner]:
        return self._one_of(values)

    def asc(self) -> Ordering[Owner]:
        return Ordering(self.name)

    def desc(self) -> Ordering[Owner]:
        return Ordering(f"-{self.name}")

    def count(self) -> Metric[Owner, int]:
        """The number of objects that have a value."""
        return Metric("count", self.name, int)

    def count_distinct(self) -> Metric[Owner, int]:
        return Metric("count_distinct", self.name, int)

    def min(self) -> Metric[Owner, T | None]:
        return Metric("min", self.name, self.hint)

    def max(self) -> Metric[Owner, T | None]:
        return Metric("max", self.name, self.hint)


class Value(Comparable[Owner, T, T]):
    """A truth value, a date, a time or an enum."""


class Text(Comparable[Owner, str, str]):
    def contains(self, text: str) -> Filter[Owner]:
        """The text occurs in the value, in upper or lower case."""
        return self._filter("contains", text)


class Number(Comparable[Owner, Amount, Amount | int]):
    def sum(self) -> Metric[Owner, Amount | None]:
        return Metric("sum", self.name, self.hint)

    def avg(self) -> Metric[Owner, float | None]:
        return Metric("avg", self.name, float)


class EachValue(Column[Owner, T | None]):
    """Groups by a property with several values. An object counts once for each of them."""


class Many(Property[Owner, list[T]]):
    """A property with several values. It is null if it has none."""

    def __init__(self, name: str, element_hint: Any) -> None:
        super().__init__(name, list[element_hint])
        self.each: EachValue[Owner, T] = EachValue(name, element_hint)

    def has(self, value: T) -> Filter[Owner]:
        """One of the values is this one."""
        return self._filter("eq", value)

    def has_any(self, values: Iterable[T]) -> Filter[Owner]:
        """One of the values is among these."""
        return self._one_of(values)


class Row(Generic[Owner]):
    """Some values about an object or a group. Look one up by its property or metric, as in row[total]."""

    def __init__(self, values: Json) -> None:
        self._values = values

    def __getitem__(self, column: Column[Owner, T]) -> T:
        value: T = reader(column.hint | None)(self._values[column.name])
        return value

    def __repr__(self) -> str:
        return f"Row({self._values!r})"
