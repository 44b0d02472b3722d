"""The console's web application. It authenticates each request, and routes it to a page or a form.

A form is never answered with a page. Its outcome is kept as a `Notice`, and the browser is redirected to the page that
it came from, which shows that notice. So reloading a page never decides anything twice.
"""

import json
import re
import secrets
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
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
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from forge_dagster.build.page_paths import asset_path
from forge_dagster.console import (
    diagram_pages,
    formatting,
    list_pages,
    object_pages,
    queue_pages,
    reject_pages,
    review_pages,
)
from forge_dagster.console.auth import SECURITY_HEADERS, Authenticator, Visitor, validate_form_origin
from forge_dagster.console.context import RequestContext, Row, open_context
from forge_dagster.console.forms import FORMS, Form
from forge_dagster.console.notices import Notice, notice_values
from forge_dagster.console.timeline import time_within
from forge_dagster.core.errors import AccessDeniedError, ForgeError, InvalidError, Problem
from forge_dagster.pipeline.masking import MASK
from forge_dagster.project import Project
from forge_dagster.services.serving.server import ServedRequest, Server

#: Returns a response, or the values for the template that has the function's name. A value for `status` sets the HTTP
#: status.
Page = Callable[[RequestContext], Row | Response]

PAGES: dict[str, Page] = {
    "/": queue_pages.overview,
    "/reviews": review_pages.reviews,
    "/quality/{type}": review_pages.quality,
    "/conflicts": queue_pages.conflicts,
    "/rejects": reject_pages.rejects,
    "/rejects/{type}": reject_pages.rejected_row,
    "/decisions": queue_pages.decisions,
    "/search": list_pages.search,
    "/objects/{type}": list_pages.objects,
    "/download/{type}": list_pages.download,
    "/object/{type}": object_pages.one_object,
    "/erase/{type}": object_pages.erase,
    "/links/{link}": object_pages.links,
    "/trace/{type}": object_pages.trace,
    "/ontology": diagram_pages.ontology,
    "/lineage": diagram_pages.lineage,
}
_MAX_FORM_BYTES = 1 << 20
_MAX_NOTICES = 1000
#: A path on this host. Browsers take one that starts with two slashes, or a slash and a backslash, for another host.
_LOCAL_PATH = re.compile(r"/(?![/\\])[!-~]*")


class Console:
    """Holds what requests share. `app` is the ASGI application."""

    def __init__(self, project: Project, server: Server, authenticator: Authenticator) -> None:
        self._project = project
        self._authenticator = authenticator
        self._server = server
        self._notices: OrderedDict[str, Notice] = OrderedDict()
        self._templates = _template_environment()

        routes: list[BaseRoute] = [Route(path, partial(self._serve_page, page)) for path, page in PAGES.items()]
        submits = {name: partial(self._submit, form) for name, form in FORMS.items()} | {"erase": self._erase}
        for name, submit in submits.items():
            routes.append(Route(f"/decide/{name}", partial(self._serve_form, submit), methods=["POST"]))
        routes.append(Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))))
        handlers: dict[Any, Any] = dict.fromkeys((HTTPException, ForgeError, OSError), self._serve_failure)
        self.app = Starlette(routes=routes, exception_handlers=handlers)

    def _open_context(
        self, served: ServedRequest, visitor: Visitor, params: Mapping[str, str]
    ) -> AbstractContextManager[RequestContext]:
        return open_context(self._project._for_request(served.workspace, visitor.user), visitor, params)

    def _serve_page(self, page: Page, request: Request) -> Response:
        visitor = self._authenticator.authenticate(request)
        query = {name: value for name, value in request.query_params.items() if name not in ("token", "notice")}
        notice = self._notices.get(request.query_params.get("notice", ""))
        if notice and notice.visitor != visitor:
            notice = None

        def here(**changes: object) -> str:
            return formatting.address(request.scope["path"], **{**query, **changes})

        with self._open_context(
            self._server.begin(check_files=True), visitor, {**query, **request.path_params}
        ) as context:
            context.typed = notice.typed if notice else {}
            result = page(context)
            if isinstance(result, Response):
                response = result
                response.headers.update(SECURITY_HEADERS)
            else:
                own: Row = {"page": page.__name__, "form_key": visitor.form_key, "here": here, "query": query}
                values = _frame_values(context, notice) | own | result
                response = self._render(page.__name__, values, values.get("status", 200))
        self._authenticator.set_token_cookie(request, response)
        return response

    async def _serve_form(self, submit: Callable[[Visitor, Mapping[str, str]], Notice], request: Request) -> Response:
        visitor = self._authenticator.authenticate(request)
        fields = await _read_form(request)
        validate_form_origin(request, visitor, fields.pop("form_key", None))
        notice_id = secrets.token_hex(8)
        self._notices[notice_id] = await run_in_threadpool(submit, visitor, fields)
        if len(self._notices) > _MAX_NOTICES:
            self._notices.popitem(last=False)
        back = fields["back"] if _LOCAL_PATH.fullmatch(fields.get("back", "")) else "/"
        separator = "&" if "?" in back else "?"
        return RedirectResponse(back + separator + urlencode({"notice": notice_id}), 303, SECURITY_HEADERS)

    def _submit(self, form: Form, visitor: Visitor, fields: Mapping[str, str]) -> Notice:
        """Make a form's decision. If another process decides first, check it again against that decision too."""

        def decide(served: ServedRequest) -> Notice:
            with self._open_context(served, visitor, fields) as context:
                if fields.get("branch", "") != context.workspace.store.branch:
                    return Notice(visitor, refusal=Problem("The console shows another branch now. Look again."))
                # Whoever undoes another's decision to make their own finds the pair and their reason again.
                return Notice(visitor, form(context), typed=fields if "again" in fields else {})

        try:
            return self._server.decide(decide, check_files=True)
        except AccessDeniedError:
            raise
        except ForgeError as error:
            return Notice(visitor, refusal=error.problems[0], typed=fields)

    def _erase(self, visitor: Visitor, fields: Mapping[str, str]) -> Notice:
        """An erasure is no decision. It waits for builds, and changes all that a request has read of the ledger."""
        if "understood" not in fields:
            return Notice(visitor, refusal=Problem("Confirm that the erasure cannot be undone."))
        with self._open_context(self._server.begin(check_files=True), visitor, fields) as context:
            role, type_, key = context.role, context.require("type"), context.require("key")
        project = Project(self._project.root, user=visitor.user)
        try:
            report = project.erase(type_, key, reason=fields.get("reason", "").strip(), role=role)
        except AccessDeniedError:
            raise
        except ForgeError as error:
            return Notice(visitor, refusal=error.problems[0])
        return Notice(visitor, erasure=report)

    def _serve_failure(self, _: Request, error: Exception) -> Response:
        status, text = _status_and_text(error)
        return self._render("failure", {"text": text, "status": status}, status)

    def _render(self, template: str, values: Mapping[str, Any], status: int) -> Response:
        return HTMLResponse(self._templates.get_template(f"{template}.html").render(values), status, SECURITY_HEADERS)


def _template_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "short_time": formatting.short_time,
        "clip": formatting.clip,
        "number": "{:,}".format,
        "percent": formatting.percent,
        "json": json.dumps,
    }
    environment.globals |= {
        "address": formatting.address,
        "highlight_differences": formatting.highlight_differences,
        "problem_text": formatting.problem_text,
        "time_within": time_within,
        "MASK": MASK,
    }
    return environment


def _frame_values(context: RequestContext, notice: Notice | None) -> Row:
    """Return the values that every page needs, for its menu and for the notice at its top."""
    dagster_url = context.compiled.config.urls.dagster
    return {
        "context": context,
        "params": context.params,
        "counts": queue_pages.menu_counts(context),
        "in_dagster": lambda dataset: f"{dagster_url}/assets/{'/'.join(asset_path(dataset))}",
        **notice_values(context, notice),
    }


async def _read_form(request: Request) -> dict[str, str]:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MAX_FORM_BYTES:
            raise HTTPException(413, "This form is too large.")
    return dict(parse_qsl(body.decode(errors="replace"), keep_blank_values=True))


def _status_and_text(error: Exception) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        # Starlette raises this one itself, with no text but the name of the status.
        is_unknown_path = error.status_code == 404 and error.detail == HTTPException(404).detail
        return error.status_code, "There is no such page." if is_unknown_path else error.detail
    if isinstance(error, AccessDeniedError):
        # The location and the hint are for those who edit the project.
        return 403, error.problems[0].message
    if not isinstance(error, ForgeError) or error.systemic:
        return 503, str(error)
    return 400 if isinstance(error, InvalidError) else 404, str(error)
