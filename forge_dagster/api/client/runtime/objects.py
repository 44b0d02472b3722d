"""Reading the objects of one type version."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar

from .connection import Connection, Time, all_items, without_none
from .errors import NotFoundError
from .properties import Comparable, EachValue, Filter, Metric, Ordering, Owner, Property, Row, count
from .results import Change, Changes, Match, Page, Statement, Trace
from .values import Json, Key, read_property, read_record

T = TypeVar("T")
Link = TypeVar("Link")

#: The most that the API gives at once.
_PAGE_SIZE = 1000


@dataclass(frozen=True, repr=False)
class ObjectSet(Generic[Owner]):
    """The objects that meet some conditions. Nothing is asked until it is read, and then page by page.

    All pages of one loop come from one state of the data.
    """

    _connection: Connection
    _class: type[Owner]
    #: With its version, as in Product@1.
    _type: str
    _valid_at: Time | None = None
    _known_at: Time | None = None
    _filter: Filter[Owner] | None = None
    _text: str = ""
    _order: tuple[str, ...] = ()

    def at(self, *, valid_at: Time | None = None, known_at: Time | None = None) -> Self:
        """Read the objects that were valid at one time, as they were known at another. Both default to now."""
        return replace(self, _valid_at=valid_at or self._valid_at, _known_at=known_at or self._known_at)

    def where(self, condition: Filter[Owner]) -> "ObjectSet[Owner]":
        """Keep the objects that meet a condition, such as Customer.props.city == "Bonn"."""
        if not isinstance(condition, Filter):
            raise TypeError(f"where takes a filter, which is made from {self._class.__name__}.props.")
        return replace(self, _filter=condition if self._filter is None else self._filter & condition)

    def search(self, words: str) -> "ObjectSet[Owner]":
        """Keep the objects in whose values each of the words occurs."""
        return replace(self, _text=f"{self._text} {words}".strip())

    def order_by(self, *terms: Comparable[Owner, Any, Any] | Ordering[Owner]) -> "ObjectSet[Owner]":
        """Sort by properties. Missing values come last, and the key settles ties."""
        return replace(self, _order=tuple(each.term if isinstance(each, Ordering) else each.name for each in terms))

    def __iter__(self) -> Iterator[Owner]:
        return (_read_object(self._class, item) for item in self._search())

    def page(self, size: int = 100, next_page: str | None = None) -> Page[Owner]:
        """Return the first page, or the one that the page before has named."""
        body = {**self._selection, "order_by": self._order, "limit": size, "page": next_page}
        answer = self._connection.post(["objects", self._type, "search"], body)
        return Page([_read_object(self._class, item) for item in answer["items"]], answer["next_page"])

    def first(self) -> Owner | None:
        return next(iter(self.page(1).items), None)

    def select(self, *properties: Property[Owner, Any]) -> Iterator[Row[Owner]]:
        """Yield only some values of each object."""
        return (Row(item["properties"]) for item in self._search(select=[each.name for each in properties]))

    def count(self) -> int:
        return self.aggregate(count())[0][count()]

    def aggregate(
        self, *metrics: Metric[Owner, Any], group_by: Sequence[Comparable[Owner, Any, Any] | EachValue[Owner, Any]] = ()
    ) -> list[Row[Owner]]:
        """Return a row for each group, in the order of their values. Without `group_by` there is exactly one."""
        body = {
            **self._selection,
            "group_by": [each.name for each in group_by],
            "metrics": {each.name: each.definition for each in metrics},
        }
        return [Row(item) for item in all_items(self._connection.post, ["objects", self._type, "aggregate"], body)]

    def __repr__(self) -> str:
        return f"<{self._type} objects {without_none(self._selection)}>"

    @property
    def _times(self) -> Json:
        return {"valid_at": self._valid_at, "known_at": self._known_at}

    @property
    def _selection(self) -> Json:
        where = None if self._filter is None else self._filter.where
        return {**self._times, "where": where, "text": self._text or None}

    def _search(self, select: list[str] | None = None) -> Iterator[Json]:
        body = {**self._selection, "order_by": self._order, "select": select, "limit": _PAGE_SIZE}
        return all_items(self._connection.post, ["objects", self._type, "search"], body)


class Objects(ObjectSet[Owner]):
    """All objects of a type whose keys the role may see."""

    def get(self, key: Key) -> Owner:
        """Return an object, or raise NotFoundError."""
        return _read_object(self._class, self._connection.get(["objects", self._type, key], self._times))

    def find(self, key: Key) -> Owner | None:
        """Return an object, or None if there is none with this key."""
        try:
            return self.get(key)
        except NotFoundError as error:
            # An empty key leads to no route. Any other code means that the type or its version is gone.
            if error.code != "not_found" and key != "":
                raise
            return None

    def history(self, key: Key) -> Iterator[Statement]:
        """Yield all that was ever stated about an object. It need not exist any more."""
        for item in self._list([key, "history"]):
            yield read_record(Statement, item, value=read_property(self._class, item["property"], item["value"]))

    def trace(self, key: Key, prop: Property[Owner, Any], *, limit: int | None = None) -> Trace:
        """Follow a value back to its files. `limit` is the most raw rows to list for each source."""
        answer = self._connection.get(["objects", self._type, key, "trace", prop.name], {**self._times, "limit": limit})
        return read_record(Trace, answer, value=read_property(self._class, prop.name, answer["value"]))

    def changes(self, since: str | None = None, *, batch_size: int = _PAGE_SIZE) -> Iterator[Changes[Owner]]:
        """Yield what has changed since a cursor, up to now. Without a cursor, every object is added.

        There is always at least one batch, which may be empty.
        """
        while True:
            answer = self._connection.get(["changes", self._type], {**self._times, "since": since, "limit": batch_size})
            since = answer["cursor"]
            yield Changes([self._read_change(item) for item in answer["items"]], answer["cursor"])
            if not answer["has_more"]:
                return

    def _read_change(self, item: Json) -> Change[Owner]:
        present = _read_object(self._class, item) if "properties" in item else None
        return Change(item["key"], item["change"], present, item.get("into"))

    def _list(self, path: Sequence[object], **query: object) -> Iterator[Json]:
        fields = {**self._times, **query, "limit": _PAGE_SIZE}
        return all_items(self._connection.get, ["objects", self._type, *path], fields)

    def _linked(self, key: Key, link: str, direction: str, other: type[T], version: int) -> Iterator[T]:
        for item in self._list([key, "links", link], direction=direction, version=version):
            yield _read_object(other, item)

    def _linked_with_properties(
        self, key: Key, link: str, direction: str, other: type[T], version: int, properties: type[Link]
    ) -> Iterator[tuple[T, Link]]:
        for item in self._list([key, "links", link], direction=direction, version=version):
            yield _read_object(other, item), read_record(properties, item["link"])

    def _match(self, properties: Json, limit: int) -> list[Match]:
        if self._valid_at or self._known_at:
            raise ValueError("Only the present objects can be matched. Leave out at().")
        answer = self._connection.post(["match", self._type], {"properties": without_none(properties), "limit": limit})
        return [read_record(Match, item) for item in answer["items"]]


def _read_object(class_: type[T], item: Json) -> T:
    # The class of a type whose keys are masked has no field for them.
    key = {"key": item["key"]} if "key" in class_.__annotations__ else {}
    return read_record(class_, item["properties"], **key)
