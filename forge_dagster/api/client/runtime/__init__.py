"""The part of the client that is the same for every project."""

from .connection import Connection, Time
from .errors import (
    AccessDeniedError,
    ApiError,
    ClientError,
    InvalidError,
    NotFoundError,
    RateLimitError,
    RefusedError,
    TransportError,
    UnauthorizedError,
    UnavailableError,
)
from .objects import Objects, ObjectSet
from .operations import ActionOptions, Actions, Client, Queries
from .properties import Filter, Many, Metric, Number, Ordering, Property, Row, Text, Value, count
from .results import ActionResult, Change, Changes, Evidence, Match, Page, Statement, Trace
from .values import Geometry, Key

__all__ = [
    "AccessDeniedError",
    "ActionOptions",
    "ActionResult",
    "Actions",
    "ApiError",
    "Change",
    "Changes",
    "Client",
    "ClientError",
    "Connection",
    "Evidence",
    "Filter",
    "Geometry",
    "InvalidError",
    "Key",
    "Many",
    "Match",
    "Metric",
    "NotFoundError",
    "Number",
    "ObjectSet",
    "Objects",
    "Ordering",
    "Page",
    "Property",
    "Queries",
    "RateLimitError",
    "RefusedError",
    "Row",
    "Statement",
    "Text",
    "Time",
    "Trace",
    "TransportError",
    "UnauthorizedError",
    "UnavailableError",
    "Value",
    "count",
]
