"""Stores a reader's state as JSON, in such a way that it comes back with the same types.

{"since": datetime(2025, 5, 3, 10, 15)}   <->   {"since": {"$datetime": "2025-05-03T10:15:00"}}
"""

from collections.abc import Callable, Mapping
from datetime import date, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

from forge_dagster.ingest.fetching.reader import FetchError

#: By tag: a type, and the functions that turn its values into text and back. A datetime is a date, so it comes first.
_SCALARS: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "$datetime": (datetime, datetime.isoformat, datetime.fromisoformat),
    "$date": (date, date.isoformat, date.fromisoformat),
    "$decimal": (Decimal, str, Decimal),
    "$uuid": (UUID, str, UUID),
    "$bytes": (bytes, bytes.hex, bytes.fromhex),
}


def to_json(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [to_json(item) for item in value]
    if isinstance(value, tuple):
        return {"$tuple": [to_json(item) for item in value]}
    if isinstance(value, set | frozenset):
        return {"$set": sorted(map(to_json, value), key=repr)}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: to_json(item) for key, item in value.items()}
        return {"$pairs": [[to_json(key), to_json(item)] for key, item in value.items()]}
    for tag, (type_, to_text, _) in _SCALARS.items():
        if isinstance(value, type_):
            return {tag: to_text(value)}
    raise FetchError(
        f"The state holds a {type(value).__name__}, which cannot be stored.",
        hint="Keep text, numbers, dates and times in it, and lists, sets and dicts of those.",
    )


def from_json(stored: Any) -> Any:
    match stored:
        case list():
            return [from_json(item) for item in stored]
        case {"$tuple": items}:
            return tuple(from_json(items))
        case {"$set": items}:
            return set(from_json(items))
        case {"$pairs": pairs}:
            return dict(from_json(pairs))
        case dict():
            for tag, (_, _, from_text) in _SCALARS.items():
                if tag in stored:
                    return from_text(stored[tag])
            return {key: from_json(item) for key, item in stored.items()}
    return stored
