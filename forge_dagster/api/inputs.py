"""The forms of request bodies and query strings. The docstrings of fields appear in the OpenAPI document."""

import json
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from forge_dagster.api.limits import DEFAULT_PAGE_SIZE, MAX_BODY_DEPTH, MAX_NAMES, MAX_PAGE_SIZE
from forge_dagster.core.errors import ErrorCode, InvalidError
from forge_dagster.core.wording import suggest

PageSize = Annotated[int, Field(ge=1, le=MAX_PAGE_SIZE)]
Names = Annotated[list[str], Field(max_length=MAX_NAMES)]
Values = Annotated[dict[str, Any], Field(max_length=MAX_NAMES)]

#: JSON and addresses can spell these, and no stored text has them: NUL, and half of a character.
_NO_CHARACTER = re.compile("[\0\ud800-\udfff]")


class Input(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    @classmethod
    def from_query(cls, query: Mapping[str, str]) -> Self:
        return cls._of(dict(query), strict=False)

    @classmethod
    def from_body(cls, body: bytes, query: Mapping[str, str]) -> Self:
        """Read the body of a POST. The times may stand in the query string too, as they do for a GET."""
        if other := query.keys() - Times.model_fields.keys():
            raise InvalidError(f'"{min(other)}" cannot be in the address of a POST.', hint="Put it in the body.")
        try:
            # As a float, 0.1 would no longer be exact.
            content = json.loads(body or b"{}", parse_float=Decimal, parse_constant=_refuse_constant)
        except (ValueError, RecursionError, ArithmeticError) as error:
            cause = f": {error}" if isinstance(error, json.JSONDecodeError) else ""
            raise InvalidError(f"The body is not valid JSON{cause}.", code=ErrorCode.SYNTAX) from None
        if not isinstance(content, dict):
            raise InvalidError("The body has to be a JSON object.")
        return cls._of({**query, **content}, strict=True)

    @classmethod
    def _of(cls, content: dict[str, Any], *, strict: bool) -> Self:
        validate_texts(content)
        try:
            return cls.model_validate(content, strict=strict)
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            if first["type"] == "extra_forbidden":
                hint = suggest(name, cls.model_fields)
                raise InvalidError(f'There is no field "{name}".', hint=hint, fields={"field": name}) from None
            raise InvalidError(f"{name}: {first['msg']}.", fields={"field": name}) from None


def _refuse_constant(name: str) -> None:
    raise ValueError(name)


def validate_texts(content: object, depth: int = 0) -> None:
    """Raise if any text in nested data has a character that no text can have, or if the data is nested too deeply."""
    if depth > MAX_BODY_DEPTH:
        raise InvalidError(f"A body is nested at most {MAX_BODY_DEPTH} deep.", code=ErrorCode.LIMIT_EXCEEDED)
    if isinstance(content, str) and _NO_CHARACTER.search(content):
        raise InvalidError("This holds a character that no text can have.")
    if isinstance(content, dict | list):
        for part in [*content, *content.values()] if isinstance(content, dict) else content:
            validate_texts(part, depth + 1)


def as_text(value: object) -> str | None:
    """Return a given value as the text that services convert. An object, such as GeoJSON, stays JSON."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, list):
        return json.dumps(list(map(as_text, value)), ensure_ascii=False)
    return str(value) if isinstance(value, Decimal) else json.dumps(value, default=float)


class Times(Input):
    valid_at: str | None = None
    """The time at which objects and links must hold, in ISO 8601. By default known_at, else now."""
    known_at: str | None = None
    """A time, or the id of a run. Everything is read as it was known then."""


class Paged(Input):
    limit: PageSize = DEFAULT_PAGE_SIZE
    """The most items on a page."""
    page: str | None = None
    """The next_page of the answer before, to the same request."""


class PagedRead(Times, Paged):
    pass


class Selection(PagedRead):
    where: dict[str, Any] = {}
    """A filter."""
    text: str = ""
    """Words, each of which has to occur in one of an object's values."""


class Search(Selection):
    order_by: Names = []
    """Properties to sort by. A minus in front of one means descending. The key decides last."""
    select: Names | None = None
    """The properties to give. By default all that the caller may see."""


class Aggregation(Selection):
    limit: PageSize = MAX_PAGE_SIZE
    """The most groups on a page."""
    group_by: Names = []
    """Properties. Without any, all objects are one group."""
    metrics: Annotated[dict[str, dict[str, str]], Field(max_length=MAX_NAMES)] = {}
    """By name, a function and its property, as in {"total": {"sum": "amount"}}. By default, count."""


class LinkRead(PagedRead):
    direction: Literal["to", "from"] | None = None
    """For a link within one type: "to" follows it forwards, which is the default, and "from" backwards."""
    version: Annotated[int, Field(ge=1)] | None = None
    """The version in which to read the other type. By default the newest that the caller may read."""


class TraceRead(Times):
    limit: PageSize = 20
    """The most raw rows to list for each source."""


class ChangeRead(Times):
    since: str | None = None
    """The cursor of the answer before. Without one, every object is added."""
    limit: PageSize = MAX_PAGE_SIZE
    """The most changes in the answer."""


class MatchRequest(Input):
    properties: Values
    """What is known about the object that is looked for."""
    limit: Annotated[int, Field(ge=1, le=100)] = 10
    """The most objects to give."""


class QueryRun(Times):
    parameters: Values = {}


class Reasoned(Input):
    reason: str = ""
    """Why, for whoever reads the decision later."""


class ActionRequest(Reasoned):
    key: str | int | list[str | int] | None = None
    """The object's key, or the keys at the two ends of a link."""
    parameters: Values = {}
    valid_from: str | None = None
    """The valid time at which the change begins. By default now."""
    dry_run: bool = False
    """Check everything and tell the outcome, but record nothing."""


class QueueRead(Paged):
    type: str | None = None
    """List only those about this object type."""


class ReviewRead(QueueRead):
    order: Literal["likeliest", "teaching"] = "likeliest"
    """What comes first: the likeliest pairs, or those that would teach the match model most."""


class PairDecision(Reasoned):
    type: str
    left_record: str
    right_record: str
    verdict: Literal["confirm", "reject"]
    """Whether the two records are one object."""


class ConflictDecision(Reasoned):
    reason: str
    """Why, for whoever reads the decision later."""
    choose: str
    """The value of one of the candidates."""
