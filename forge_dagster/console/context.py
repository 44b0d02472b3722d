"""What a page or a form works with: the request's parameters, and a session for its visitor."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from starlette.exceptions import HTTPException

from forge_dagster.build.compiler import CompiledProject
from forge_dagster.console.auth import Visitor
from forge_dagster.core.caching import cached_property
from forge_dagster.core.datatypes import INSTANT
from forge_dagster.core.quoting import ident
from forge_dagster.core.table_names import Namespace
from forge_dagster.ontology.model import TypeModel
from forge_dagster.project import Project
from forge_dagster.services.access.role import first_declared_role
from forge_dagster.services.journal import JournalEntry, journal_entries
from forge_dagster.services.pages import Page, Paging
from forge_dagster.services.review_queue import open_reviews_sql
from forge_dagster.services.session import Session, open_session
from forge_dagster.store.records import now

#: A row of a query, or the values for a template.
Row = dict[str, Any]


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
        #: The fields of the form that led to this page, if they are to be filled in again.
        self.typed: Mapping[str, str] = {}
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

    def paging(self, size: int = 50) -> Paging:
        """Return the page that the request asks for."""
        return Paging(self.number("page", 1), size)

    def page_of(self, query: str, order: str, size: int = 50) -> Page[Row]:
        """Fetch the page of a query's rows that the request asks for."""
        total = self.engine.count(query)
        paging = self.paging(size).within(total)
        return Page(self.rows(f"FROM ({query}) ORDER BY {order} {paging.sql}") if total else [], total, paging)

    @property
    def times(self) -> tuple[str | None, str | None]:
        """The request's valid time and known time. What was known on a day is what was known by its end."""
        valid_at = self.params.get("valid_at", "").strip() or None
        known_at = self.params.get("known_at", "").strip() or None
        if known_at == now().date().isoformat():
            return valid_at, None
        if known_at and re.fullmatch(r"\d{4}-\d\d-\d\d", known_at):
            return valid_at, f"{known_at}T23:59:59.999999"
        return valid_at, known_at

    @cached_property
    def session_then(self) -> Session:
        """The visitor's session at the request's times. `session` is always that of now."""
        return self.session.at(self.session.time_of(*self.times)) if any(self.times) else self.session

    def requested_type(self) -> TypeModel:
        """Return the object type that the address names."""
        name = self.require("type")
        published = self.session.tables.published.get(Namespace.OBJECTS.table(name))
        if published is None:
            raise HTTPException(404, f'There is no object type "{name}". It may not have been built yet.')
        return published.model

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
    def journal(self) -> list[JournalEntry]:
        """The decisions that the visitor may see, the newest first and without their details."""
        return list(journal_entries(self.session))

    @cached_property
    def open_reviews(self) -> str:
        """The query for the pairs that wait for a decision."""
        return open_reviews_sql(self.session)


@contextmanager
def open_context(project: Project, visitor: Visitor, params: Mapping[str, str]) -> Iterator[RequestContext]:
    """Open a session in the visitor's role, for the time of one request."""
    if any("\0" in name or "\0" in value for name, value in params.items()):
        raise HTTPException(400, "This holds a character that no text can have.")
    workspace = project._workspace
    compiled = workspace.compiled()
    role = None if visitor.roles is None else first_declared_role(compiled.access_rules, visitor.roles)
    with open_session(workspace, role) as session:
        yield RequestContext(project, compiled, session, params)
