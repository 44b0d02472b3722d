"""What a page or a form works with: the request's parameters, and a session for its visitor."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from math import ceil
from typing import Any

from starlette.exceptions import HTTPException

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.console.auth import Visitor
from forge_dagster.core.caching import cached_property
from forge_dagster.core.datatypes import INSTANT
from forge_dagster.core.errors import AccessDeniedError
from forge_dagster.core.quoting import ident
from forge_dagster.core.table_names import Namespace, find_name
from forge_dagster.ontology.model import TypeModel
from forge_dagster.project import Project
from forge_dagster.services.session import Session, open_session
from forge_dagster.store.records import Decision

PAGE_SIZE = 50
#: A row of a query, or the values for a template.
Row = dict[str, Any]


@dataclass(frozen=True)
class Paged:
    """One page of a long list."""

    rows: list[Row]
    #: The number of rows on all pages.
    total: int
    #: Counts from 1.
    number: int
    size: int

    @property
    def last(self) -> int:
        return _page_count(self.total, self.size)


def _page_count(total: int, size: int) -> int:
    return max(ceil(total / size), 1)


class RequestContext:
    """The project as one visitor sees it now. `params` holds the query of the address, or the fields of a form."""

    def __init__(
        self, project: Project, compiled: CompiledProject, session: Session, params: Mapping[str, str]
    ) -> None:
        self.project = project
        self.compiled = compiled
        self.session = session
        self.params = params
        self.engine = session.engine
        self.policy = session.policy
        self.workspace = session.workspace
        #: To pass to every method of `project`.
        self.role = session.policy.role

    def require(self, name: str) -> str:
        """Return a parameter that the request must have."""
        if name not in self.params:
            raise HTTPException(400, f'This needs "{name}".')
        return self.params[name]

    def number(self, name: str, default: int) -> int:
        """Return a parameter as a whole number, or the default if it is missing or is not one."""
        text = self.params.get(name, "")
        return int(text) if text.isascii() and text.isdigit() and len(text) < 15 else default

    def system_table(self, name: str) -> str:
        """Return the query for the masked rows of `forge.<name>`."""
        return self.session.table_sql(Namespace.FORGE.table(name))

    def rows(self, query: str) -> list[Row]:
        """Fetch a query's rows. Times come as text, since Python cannot hold those beyond the year 9999."""
        columns = [
            f"{ident(name)}::TEXT AS {ident(name)}" if type_ == INSTANT else ident(name)
            for name, type_ in self.engine.describe(query)
        ]
        rows: list[Row] = self.engine.arrow(f"SELECT {', '.join(columns)} FROM ({query})").to_pylist()
        return rows

    def page_number(self, total: int, size: int) -> int:
        """Return the page that the request asks for, or the nearest one that exists."""
        return min(max(self.number("page", 1), 1), _page_count(total, size))

    def paged(self, query: str, order: str, columns: str = "*", size: int = PAGE_SIZE) -> Paged:
        """Fetch the page of a query's rows that the request asks for."""
        total = self.engine.count(query)
        number = self.page_number(total, size)
        page = f"FROM ({query}) ORDER BY {order} LIMIT {size} OFFSET {(number - 1) * size}"
        rows = self.rows(f"SELECT {columns} FROM ({page})") if total else []
        return Paged(rows, total, number, size)

    @cached_property
    def models(self) -> dict[str, TypeModel]:
        """The published object types and many-to-many links that the visitor may read, by table."""
        published = self.session.tables.published
        return {table: published[table].model for table in sorted(published) if self.policy.can_read(table)}

    @property
    def types(self) -> list[TypeModel]:
        """The published object types that the visitor may read."""
        return [model for model in self.models.values() if not model.is_link]

    @cached_property
    def decisions(self) -> list[Decision]:
        """All decisions, unmasked. Pages show them through `journal.py`."""
        return self.session.ledger.decisions()


@contextmanager
def open_context(project: Project, visitor: Visitor, params: Mapping[str, str]) -> Iterator[RequestContext]:
    """Open a session in the visitor's role, for the time of one request."""
    if any("\0" in name or "\0" in value for name, value in params.items()):
        raise HTTPException(400, "This holds a character that no text can have.")
    workspace = project._workspace
    compiled = workspace.compiled()
    with open_session(workspace, _role_of(visitor, compiled)) as session:
        yield RequestContext(project, compiled, session, params)


def _role_of(visitor: Visitor, compiled: CompiledProject) -> str | None:
    """Return the first of the visitor's roles that the project declares. A proxy may also send unrelated groups."""
    if visitor.roles is None:
        return None
    for name in visitor.roles:
        if role := find_name(name, compiled.consumers.roles):
            return role
    raise AccessDeniedError("You have no role in this project.", hint="Ask those who run it for one.")
