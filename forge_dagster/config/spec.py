"""The base class of specs. A spec is a frozen Pydantic model of something that users declare in YAML."""

import re
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from forge_dagster.core import datatypes
from forge_dagster.core.errors import Diagnostics, ErrorCode, ForgeError, Location
from forge_dagster.core.wording import closest_match, suggest


class Located:
    """A mapping or list that was read from a file. It knows its own location and that of each entry."""

    location: Location
    locations: dict[str | int, Location]


class LocatedDict(dict[str, Any], Located):
    pass


class LocatedList(list[Any], Located):
    pass


def location_of(value: Any, path: Iterable[str | int]) -> Location:
    """Return the location of the deepest part of `path` that exists in a located value."""
    location: Location = value.location
    for key in path:
        if isinstance(value, Located) and key in value.locations:
            location, value = value.locations[key], value[key]  # type: ignore[index]
    return location


class Spec(BaseModel):
    """Something that users declare. It reports unknown keys, and can tell where each value was written.

    The docstrings of its fields become the descriptions in `forge schemas`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, coerce_numbers_to_str=True)

    _written: LocatedDict | None = PrivateAttr(None)

    def at(self, *path: str | int) -> Location:
        """Return where this spec, or the value at a path inside it, was written."""
        return Location("forge.yaml") if self._written is None else location_of(self._written, path)

    @property
    def written(self) -> dict[str, Any]:
        """The spec exactly as the user wrote it, without defaults."""
        return self._written or {}

    @classmethod
    def parse(cls, document: Any, location: Location, diagnostics: Diagnostics) -> Self | None:
        """Return the spec that a YAML document declares. If it is invalid, report why and return None."""
        if not isinstance(document, LocatedDict):
            diagnostics.error(
                "Expected keys with values here.",
                location,
                suggest("", cls.model_fields),
                code=ErrorCode.INVALID_SETTING,
            )
            return None
        # A key that was misspelt is reported once, as unknown. It is not reported again as missing, by the
        # type or by a rule about several keys.
        misspelt: set[tuple[int, str | None]] = set()
        try:
            return cls.model_validate(document, context=(diagnostics, misspelt))
        except ValidationError as invalid:
            for error in invalid.errors():
                key = error["loc"][-1] if error["type"] == "missing" else None
                if (id(error["input"]), key) not in misspelt:
                    diagnostics.error(
                        _explain(error), location_of(document, error["loc"]), code=ErrorCode.INVALID_SETTING
                    )
            return None

    @model_validator(mode="wrap")
    @classmethod
    def _remember_location(cls, value: Any, handler: Callable[[Any], Self], info: ValidationInfo) -> Self:
        """Report unknown keys, validate the others, and keep the located document for `at`."""
        if not isinstance(value, LocatedDict) or info.context is None:
            return handler(value)
        diagnostics, misspelt = info.context
        known = {key: item for key, item in value.items() if key in cls.model_fields}
        for key in value.keys() - known.keys():
            diagnostics.error(
                f'Unknown key "{key}".',
                value.locations[key],
                suggest(key, cls.model_fields),
                code=ErrorCode.UNKNOWN_NAME,
                fields={"setting": key},
            )
            if (meant := closest_match(key, cls.model_fields)) and meant not in value:
                misspelt.update([(id(known), meant), (id(value), None)])
        spec = handler(known)
        spec._written = value
        return spec


def _explain(error: Any) -> str:
    """Turn one of Pydantic's errors into a sentence about YAML."""
    key = next((part for part in reversed(error["loc"]) if isinstance(part, str) and "[" not in part), "")
    given = error["input"]
    if error["type"] == "missing":
        return f'The key "{key}" is missing. Add it.'
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    if error["type"] == "literal_error":
        choices = re.findall(r"'([^']*)'", error["ctx"]["expected"])
        return f'"{given}" is not a valid {key}. {suggest(str(given), choices)}'
    expected = {
        "model_type": "expected keys with values",
        "dict_type": "expected keys with values",
        "tuple_type": "expected a list, as in [a, b]",
        "too_short": "expected at least one entry",
    }.get(error["type"], error["msg"].replace("Input should be", "expected"))
    if isinstance(given, dict | list):
        return f"{key}: {expected}."
    found = "nothing" if given is None else f'"{given}"'
    return f"{key}: {expected}, but found {found}."


def _column_type(text: str) -> str:
    try:
        return datatypes.parse_declared_type(text)
    except ForgeError as error:
        quoting = " Inside {...}, put a type with a comma in quotes." if text.count("(") > text.count(")") else ""
        raise ValueError(f"{error}{quoting}") from None


_UNITS = {"s": "seconds", "m": "minutes", "min": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def parse_duration(text: str) -> timedelta:
    """Parse a duration such as 36h."""
    match = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([a-z]+)", text)
    if not match or match[2] not in _UNITS:
        raise ValueError(f'"{text}" is not a duration. Write a number and s, m, h, d or w, as in 36h.')
    return timedelta(**{_UNITS[match[2]]: float(match[1])})


def _duration_text(text: str) -> str:
    parse_duration(text)
    return text


def _one_or_many(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _marking(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.-]{1,63}", name):
        raise ValueError(f'"{name}" cannot be a marking. Use ASCII letters, digits, _, . and -, as Dagster\'s tags do.')
    return name


# Types for the fields of specs. Where a list is expected, one name alone is fine too.
Markings = Annotated[
    tuple[Annotated[str, AfterValidator(_marking)], ...],
    BeforeValidator(_one_or_many, json_schema_input_type=str | list[str]),
]
ColumnType = Annotated[str, AfterValidator(_column_type)]
Duration = Annotated[str, AfterValidator(_duration_text)]
Names = Annotated[
    tuple[str, ...], Field(min_length=1), BeforeValidator(_one_or_many, json_schema_input_type=str | list[str])
]
