"""What the function of a route works with."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from starlette.datastructures import Headers
from starlette.responses import Response

from forge_dagster.api.cursors import Moment, PageToken
from forge_dagster.api.inputs import Input, Paged, Times
from forge_dagster.api.problems import UnknownPathError
from forge_dagster.build.workspace import Workspace
from forge_dagster.core.digest import digest
from forge_dagster.core.errors import ErrorCode
from forge_dagster.core.table_names import find_name
from forge_dagster.services.objects.visible import VisibleObjects
from forge_dagster.services.session import Session, open_session

Json = dict[str, Any]


@dataclass(frozen=True)
class Call:
    """One request of a known caller. Its workspace stays at one state of the project."""

    workspace: Workspace
    role: str | None
    #: The path of the request, and the variable parts of it.
    address: str
    path: Mapping[str, str]
    headers: Headers

    def open(self, times: Times | None = None) -> AbstractContextManager[Session]:
        """Open a session in the caller's role."""
        valid_at, known_at = (times.valid_at, times.known_at) if times else (None, None)
        return open_session(self.workspace, self.role, valid_at, known_at)

    @contextmanager
    def open_page(self, given: Paged) -> Iterator["PageRead"]:
        """Open a session for one page of a list. All later pages are read at the times of the first."""
        subject = digest(self.address, given.model_dump(exclude={"page", "limit"}))[:12]
        token = PageToken.decode(given.page, subject) if given.page else None
        with self.open(given if isinstance(given, Times) and not token else None) as session:
            if token is None:
                yield PageRead(session, subject, given.limit)
            elif time := token.moment.to_time(session):
                yield PageRead(session.at(time), subject, given.limit, token.offset, token.after_key)
            else:
                raise PageToken.error()

    def objects(self, session: Session) -> VisibleObjects:
        """Return the objects of the type that the path names, perhaps with a version."""
        name, at_sign, version = self.path["type"].partition("@")
        models = {each.model.name: each.model for each in session.tables.published.values() if not each.model.is_link}
        model = models[named("built object type", name, models)]
        if at_sign:
            readable = [str(each.number) for each in model.versions if each.readable]
            named(f"readable version of {model.name} called", version, readable)
        return VisibleObjects.of(session, model.name + at_sign + version)


def named(kind: str, name: str, known: Iterable[str]) -> str:
    """Return the name that a part of a path means. The error suggests no other, which the caller may not know."""
    if (found := find_name(name, known)) is None:
        raise UnknownPathError(f'There is no {kind} "{name}".', code=ErrorCode.UNKNOWN_NAME)
    return found


@dataclass(frozen=True)
class PageRead:
    """Which part of a list to fetch."""

    session: Session
    subject: str
    size: int
    offset: int = 0
    after_key: str | None = None

    @property
    def limit(self) -> int:
        """How many items to fetch. One more than the page has shows that there is another."""
        return self.size + 1

    @property
    def sql(self) -> str:
        return f"LIMIT {self.limit} OFFSET {self.offset}"

    def answer(self, fetched: Sequence[Json], *, by_key: bool = False) -> Json:
        """Return the page. If the items are in the order of their keys, the next page starts after the last."""
        items = fetched[: self.size]
        if len(fetched) <= self.size:
            return {"items": items, "next_page": None}
        token = PageToken(
            subject=self.subject,
            moment=Moment.of(self.session),
            offset=0 if by_key else self.offset + self.size,
            after_key=items[-1]["key"] if by_key else None,
        )
        return {"items": items, "next_page": token.encode()}


@dataclass(frozen=True)
class Route:
    """An operation of the API."""

    method: Literal["GET", "POST"]
    path: str
    #: Takes a `Call`, and the body of a POST or the query string of a GET in the form of `input`.
    function: Callable[[Call, Any], Json | Response]
    input: type[Input]
    #: Whether it records a decision. Those take turns, and are checked anew if another process decides first.
    decides: bool = False
