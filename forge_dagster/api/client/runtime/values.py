"""Converts between Python's values and the API's JSON. The type hints of a dataclass say how to read it."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cache
from types import UnionType
from typing import Annotated, Any, NamedTuple, TypeVar, Union, cast, get_args, get_origin, get_type_hints
from uuid import UUID

T = TypeVar("T")

Json = dict[str, Any]
#: GeoJSON, in longitude and latitude.
Geometry = dict[str, Any]
#: An object's key, or one that it had before a merge.
Key = str | int


def _parse_duration(text: str) -> timedelta:
    """Read a duration as the API writes it, such as -PT1.5S."""
    return timedelta(microseconds=int(Decimal(text.replace("PT", "").removesuffix("S")).scaleb(6)))


_PARSERS: Mapping[object, Callable[[Any], object]] = {
    Decimal: Decimal,
    # NaN and the infinities come as text.
    float: float,
    date: date.fromisoformat,
    datetime: datetime.fromisoformat,
    time: time.fromisoformat,
    timedelta: _parse_duration,
    UUID: UUID,
}


def to_json(value: object) -> Any:
    match value:
        case Decimal():
            return format(value, "f")
        case float() if not math.isfinite(value):
            return str(value)
        case datetime() if value.utcoffset() is None:
            raise ValueError(f"{value} has no time zone. Give it one, as in tzinfo=datetime.UTC.")
        case date():
            return value.isoformat()
        case Mapping():
            return {name: to_json(item) for name, item in value.items()}
        case list() | tuple():
            return [to_json(item) for item in value]
    return value


@cache
def reader(hint: Any) -> Callable[[Any], Any]:
    """Return the function that turns JSON into a value of a type."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        read = reader(arguments[0])
        return lambda value: None if value is None else read(value)
    if origin is list:
        read = reader(arguments[0])
        return lambda values: [read(value) for value in values or ()]
    if origin is dict:
        read = reader(arguments[1])
        return lambda values: {name: read(value) for name, value in values.items()}
    if isinstance(hint, type) and is_dataclass(hint):
        return lambda values: read_record(hint, values)
    return _PARSERS.get(hint, lambda value: value)


class _Field(NamedTuple):
    attribute: str
    #: What the API calls it. Where that is not the attribute's name, the hint has it, as in Annotated[str, "class"].
    name: str
    hint: Any
    read: Callable[[Any], Any]


@cache
def _fields(record: type) -> list[_Field]:
    fields = []
    for attribute, annotation in get_type_hints(record, include_extras=True).items():
        hint, name = get_args(annotation) if get_origin(annotation) is Annotated else (annotation, attribute)
        fields.append(_Field(attribute, name, hint, reader(hint)))
    return fields


def read_record(record: type[T], values: Mapping[str, Any], **given: object) -> T:
    """Return a dataclass. Values that it has no field for are ignored, and missing ones are None."""
    fields = _fields(cast(type, record))
    read = {each.attribute: each.read(values.get(each.name)) for each in fields if each.attribute not in given}
    return record(**read, **given)


def read_property(record: type | None, name: str, value: object) -> Any:
    """Return a value in the type of a dataclass's field. It stays JSON if it does not fit."""
    for field in _fields(record) if record else ():
        if field.name == name and field.attribute != "key" and value is not None:
            is_element = get_origin(field.hint) is list and not isinstance(value, list)
            with suppress(ValueError, TypeError, ArithmeticError):
                return field.read([value])[0] if is_element else field.read(value)
    return value
