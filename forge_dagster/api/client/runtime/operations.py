"""The base classes of the generated client, and of its actions and named queries."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, TypedDict, TypeVar, cast
from urllib.parse import quote

from .connection import Connection, Time, without_none
from .results import ActionResult
from .values import Json, Key, read_property, read_record, reader

T = TypeVar("T")


class Client:
    def __init__(self, url: str, token: str, timeout: float) -> None:
        self._connection = Connection(url, token, timeout)

    def undo(self, decision: int, *, reason: str = "") -> str | None:
        """Take an action back. Return a warning if that changes nothing."""
        warning: str | None = self._connection.post(["decisions", decision, "undo"], {"reason": reason}).get("warning")
        return warning


class ActionOptions(TypedDict, total=False):
    """The keyword arguments that every action takes."""

    #: Why, for whoever reads the decision later.
    reason: str
    #: The valid time at which the change begins. By default now.
    valid_from: Time | None
    #: Check everything and tell the outcome, but record nothing.
    dry_run: bool
    #: A call that repeats it acts only once, and gets the first result again.
    idempotency_key: str | None


@dataclass(frozen=True)
class Actions:
    _connection: Connection

    def _run(
        self, name: str, key: Key | Sequence[Key] | None, parameters: Json, subject: type | None, options: ActionOptions
    ) -> ActionResult:
        """Run an action. `subject` is the class that has the types of the properties that it sets."""
        if unknown := options.keys() - ActionOptions.__optional_keys__:
            raise TypeError(f"{name} takes no argument {min(unknown)}.")
        body = {"key": key, "parameters": without_none(parameters), **options, "idempotency_key": None}
        # A header cannot hold every character.
        repeat = options.get("idempotency_key")
        headers = {"Idempotency-Key": quote(repeat, safe=":/@")} if repeat else {}
        answer = self._connection.post(["actions", name], body, headers)
        values = {each: read_property(subject, each, value) for each, value in answer["set"].items()}
        return read_record(ActionResult, answer, set=values)


@dataclass(frozen=True)
class Queries:
    _connection: Connection
    _valid_at: Time | None = None
    _known_at: Time | None = None

    def at(self, *, valid_at: Time | None = None, known_at: Time | None = None) -> Self:
        """Query what was valid at one time, as it was known at another. Both default to now."""
        return replace(self, _valid_at=valid_at or self._valid_at, _known_at=known_at or self._known_at)

    def _run(self, name: str, parameters: Json, row: type[T]) -> list[T]:
        body = {"parameters": without_none(parameters), "valid_at": self._valid_at, "known_at": self._known_at}
        read = reader(cast(type, row))
        return [read(item) for item in self._connection.post(["queries", name], body)["items"]]
