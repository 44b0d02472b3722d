"""Routes each request past the guard to its page or form."""

import re
import secrets
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode

import jinja2
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from forge_dagster.build.page_paths import asset_path
from forge_dagster.console import diagram_pages, formatting, object_pages, queue_pages
from forge_dagster.console.auth import SECURITY_HEADERS, Authenticator, Visitor, validate_form_origin
from forge_dagster.console.context import RequestContext, Row
from forge_dagster.console.forms import FORMS
from forge_dagster.console.journal import notes
from forge_dagster.core.errors import AccessDeniedError, CommitConflictError, ForgeError, InvalidError
from forge_dagster.pipeline.masking import MASK
from forge_dagster.project import Project
from forge_dagster.services.query import open_read_engine
from forge_dagster.sql.engine import SqlError

#: A page's template has its function's name.
PAGES: dict[str, Callable[[RequestContext], Row]] = {
    "/": queue_pages.overview,
    "/reviews": queue_pages.reviews,
    "/conflicts": queue_pages.conflicts,
    "/rejects": queue_pages.rejects,
    "/decisions": queue_pages.decisions,
    "/search": object_pages.search,
    "/objects/{type}": object_pages.objects,
    "/object/{type}": object_pages.one_object,
    "/links/{link}": object_pages.links,
    "/trace/{type}": object_pages.trace,
    "/ontology": diagram_pages.ontology,
    "/lineage": diagram_pages.lineage,
}
_LARGEST_FORM, _KEPT_NOTICES = 1 << 20, 1000


@dataclass(frozen=True)
class Notice:
    """What became of a form, for the page that follows it. A refused one keeps what was `typed`."""

    visitor: Visitor
    decision: int | None = None
    refusal: str = ""
    typed: Mapping[str, str] = field(default_factory=dict)


class Console:
    def __init__(self, project: Project, guard: Authenticator) -> None:
        self._project, self._guard = project, guard
        self._memory: dict[object, Any] = {}
        self._notices: OrderedDict[str, Notice] = OrderedDict()
        self._deciding = threading.Lock()
        self._templates = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True
        )
        self._templates.filters |= {"when": formatting.when, "clipped": formatting.clipped, "number": "{:,}".format}
        self._templates.globals |= {
            "address": formatting.address,
            "differing": formatting.highlight_differences,
            "MASK": MASK,
        }
        self._templates.globals |= {"for_people": formatting.for_people}
        routes = [Route(path, partial(self._page, page)) for path, page in PAGES.items()]
        routes += [
            Route(f"/decide/{name}", partial(self._form, form), methods=["POST"]) for name, form in FORMS.items()
        ]
        self.app = Starlette(
            routes=[*routes, Mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))],
            exception_handlers={HTTPException: self._failure, ForgeError: self._failure, OSError: self._failure},
        )

    def project_for(self, user: str | None) -> Project:
        project = Project(self._project.root, self._project._branch, user)
        project._memory = self._memory
        return project

    @contextmanager
    def _context(self, visitor: Visitor, asked: Mapping[str, str]) -> Iterator[RequestContext]:
        if any("\0" in text for pair in asked.items() for text in pair):
            raise HTTPException(400, "This holds a character that no text can have.")
        project = self.project_for(visitor.user)
        with open_read_engine(project._workspace) as engine:
            try:
                yield RequestContext(project, engine, visitor, asked)
            except SqlError:
                if visitor.roles is None:
                    raise
                # DuckDB quotes the value that it fails on.
                raise ForgeError("These data cannot be read. Someone without a role can see why.") from None

    def _page(self, page: Callable[[RequestContext], Row], request: Request) -> Response:
        visitor = self._guard.authenticate(request)
        query = {name: value for name, value in request.query_params.items() if name not in ("token", "notice")}
        notice = self._notices.get(request.query_params.get("notice", ""))
        notice = notice if notice and notice.visitor == visitor else None
        with self._context(visitor, {**query, **request.path_params}) as context:
            dagster = context.compiled.config.urls.dagster
            frame = {
                "desk": context,
                "page": page.__name__,
                "asked": context.asked,
                "counts": queue_pages.counts(context),
                "form_key": visitor.form_key,
                "here": lambda **more: formatting.address(request.scope["path"], **{**query, **more}),
                "in_dagster": lambda dataset: f"{dagster}/assets/{'/'.join(asset_path(dataset))}",
                "notice": notice,
                "decided": notice and next((note for note in notes(context) if note.id == notice.decision), None),
            }
            content = page(context)
            response = self._rendered(page.__name__, frame | content, content.get("status", 200))
        self._guard.set_token_cookie(request, response)
        return response

    async def _form(self, form: Callable[[RequestContext], int], request: Request) -> Response:
        visitor, body = self._guard.authenticate(request), b""
        async for part in request.stream():
            if len(body := body + part) > _LARGEST_FORM:
                raise HTTPException(413, "This form is too large.")
        fields = dict(parse_qsl(body.decode(errors="replace"), keep_blank_values=True))
        validate_form_origin(request, visitor, fields.pop("form_key", None))
        self._notices[name := secrets.token_hex(8)] = await run_in_threadpool(self._decide, form, visitor, fields)
        if len(self._notices) > _KEPT_NOTICES:
            self._notices.popitem(last=False)
        back = fields["back"] if re.fullmatch(r"/(?![/\\])[!-~]*", fields.get("back", "")) else "/"
        return RedirectResponse(
            f"{back}{'&' if '?' in back else '?'}{urlencode({'notice': name})}", 303, SECURITY_HEADERS
        )

    def _decide(self, form: Callable[[RequestContext], int], visitor: Visitor, fields: Mapping[str, str]) -> Notice:
        """One that another has overtaken is judged again, against that one too."""
        try:
            with self._deciding:
                for _ in range(3):
                    with suppress(CommitConflictError), self._context(visitor, fields) as context:
                        if fields.get("branch", "") != context.workspace.store.branch:
                            return Notice(visitor, None, "The console shows another branch now. Look again.")
                        return Notice(visitor, form(context))
            return Notice(visitor, None, "Others are deciding at the same moment. Try again.", fields)
        except AccessDeniedError:
            raise
        except ForgeError as error:
            return Notice(visitor, None, formatting.for_people(error.problems[0]), fields)

    def _failure(self, _: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            status, text = error.status_code, "There is no such page." if error.detail == "Not Found" else error.detail
        elif isinstance(error, AccessDeniedError):
            status, text = 403, error.problems[0].message
        else:
            is_systemic = not isinstance(error, ForgeError) or error.systemic
            status, text = 503 if is_systemic else 400 if isinstance(error, InvalidError) else 404, str(error)
        return self._rendered("failure", {"text": text, "status": status}, status)

    def _rendered(self, name: str, values: Mapping[str, Any], status: int) -> Response:
        return HTMLResponse(self._templates.get_template(f"{name}.html").render(values), status, SECURITY_HEADERS)
