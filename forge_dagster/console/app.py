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

from forge_dagster.console import maps, objects, queues, texts
from forge_dagster.console.deciding import FORMS
from forge_dagster.console.desk import Desk, Row
from forge_dagster.console.guard import HEADERS, Guard, Visitor, vet_form
from forge_dagster.console.journal import notes
from forge_dagster.engine.session import SqlError
from forge_dagster.errors import ForgeError, InvalidError, OvertakenError, RefusedError
from forge_dagster.lineage.markings import MASK
from forge_dagster.plan.pages import asset_path
from forge_dagster.project import Project
from forge_dagster.run.reading import reader

#: A page's template has its function's name.
PAGES: dict[str, Callable[[Desk], Row]] = {
    "/": queues.overview,
    "/reviews": queues.reviews,
    "/conflicts": queues.conflicts,
    "/rejects": queues.rejects,
    "/decisions": queues.decisions,
    "/search": objects.search,
    "/objects/{type}": objects.objects,
    "/object/{type}": objects.one_object,
    "/links/{link}": objects.links,
    "/trace/{type}": objects.trace,
    "/ontology": maps.ontology,
    "/lineage": maps.lineage,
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
    def __init__(self, project: Project, guard: Guard) -> None:
        self._project, self._guard = project, guard
        self._memory: dict[object, Any] = {}
        self._notices: OrderedDict[str, Notice] = OrderedDict()
        self._deciding = threading.Lock()
        self._templates = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True
        )
        self._templates.filters |= {"when": texts.when, "clipped": texts.clipped, "number": "{:,}".format}
        self._templates.globals |= {"address": texts.address, "differing": texts.differing, "MASK": MASK}
        self._templates.globals |= {"for_people": texts.for_people}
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
    def _desk(self, visitor: Visitor, asked: Mapping[str, str]) -> Iterator[Desk]:
        if any("\0" in text for pair in asked.items() for text in pair):
            raise HTTPException(400, "This holds a character that no text can have.")
        project = self.project_for(visitor.user)
        with reader(project._workspace) as engine:
            try:
                yield Desk(project, engine, visitor, asked)
            except SqlError:
                if visitor.roles is None:
                    raise
                # DuckDB quotes the value that it fails on.
                raise ForgeError("These data cannot be read. Someone without a role can see why.") from None

    def _page(self, page: Callable[[Desk], Row], request: Request) -> Response:
        visitor = self._guard.admit(request)
        query = {name: value for name, value in request.query_params.items() if name not in ("token", "notice")}
        notice = self._notices.get(request.query_params.get("notice", ""))
        notice = notice if notice and notice.visitor == visitor else None
        with self._desk(visitor, {**query, **request.path_params}) as desk:
            dagster = desk.plan.config.urls.dagster
            frame = {
                "desk": desk,
                "page": page.__name__,
                "asked": desk.asked,
                "counts": queues.counts(desk),
                "form_key": visitor.form_key,
                "here": lambda **more: texts.address(request.scope["path"], **{**query, **more}),
                "in_dagster": lambda dataset: f"{dagster}/assets/{'/'.join(asset_path(dataset))}",
                "notice": notice,
                "decided": notice and next((note for note in notes(desk) if note.id == notice.decision), None),
            }
            content = page(desk)
            response = self._rendered(page.__name__, frame | content, content.get("status", 200))
        self._guard.remember(request, response)
        return response

    async def _form(self, form: Callable[[Desk], int], request: Request) -> Response:
        visitor, body = self._guard.admit(request), b""
        async for part in request.stream():
            if len(body := body + part) > _LARGEST_FORM:
                raise HTTPException(413, "This form is too large.")
        fields = dict(parse_qsl(body.decode(errors="replace"), keep_blank_values=True))
        vet_form(request, visitor, fields.pop("form_key", None))
        self._notices[name := secrets.token_hex(8)] = await run_in_threadpool(self._decide, form, visitor, fields)
        if len(self._notices) > _KEPT_NOTICES:
            self._notices.popitem(last=False)
        back = fields["back"] if re.fullmatch(r"/(?![/\\])[!-~]*", fields.get("back", "")) else "/"
        return RedirectResponse(f"{back}{'&' if '?' in back else '?'}{urlencode({'notice': name})}", 303, HEADERS)

    def _decide(self, form: Callable[[Desk], int], visitor: Visitor, fields: Mapping[str, str]) -> Notice:
        """One that another has overtaken is judged again, against that one too."""
        try:
            with self._deciding:
                for _ in range(3):
                    with suppress(OvertakenError), self._desk(visitor, fields) as desk:
                        if fields.get("branch", "") != desk.workspace.store.branch:
                            return Notice(visitor, None, "The console shows another branch now. Look again.")
                        return Notice(visitor, form(desk))
            return Notice(visitor, None, "Others are deciding at the same moment. Try again.", fields)
        except RefusedError:
            raise
        except ForgeError as error:
            return Notice(visitor, None, texts.for_people(error.problems[0]), fields)

    def _failure(self, _: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            status, text = error.status_code, "There is no such page." if error.detail == "Not Found" else error.detail
        elif isinstance(error, RefusedError):
            status, text = 403, error.problems[0].what
        else:
            is_systemic = not isinstance(error, ForgeError) or error.systemic
            status, text = 503 if is_systemic else 400 if isinstance(error, InvalidError) else 404, str(error)
        return self._rendered("failure", {"text": text, "status": status}, status)

    def _rendered(self, name: str, values: Mapping[str, Any], status: int) -> Response:
        return HTMLResponse(self._templates.get_template(f"{name}.html").render(values), status, HEADERS)
