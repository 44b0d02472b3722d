"""The API's web application. It finds out who asks, applies the limits, and calls the function of the route."""

import time
from collections import defaultdict
from dataclasses import replace
from functools import partial
from urllib.parse import unquote

from starlette import routing
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from forge_dagster.api import decision_routes, object_routes, openapi, query_routes
from forge_dagster.api.call import Call, Route
from forge_dagster.api.callers import Caller, ProxyLogin, identify
from forge_dagster.api.inputs import validate_texts
from forge_dagster.api.json_values import json_response
from forge_dagster.api.limits import MAX_BODY_BYTES, Limits, RateLimiter
from forge_dagster.api.problems import problem_response
from forge_dagster.core.errors import ForgeError
from forge_dagster.services.access.role import first_declared_role
from forge_dagster.services.serving.server import ServedRequest, Server

ROUTES = [*object_routes.ROUTES, *decision_routes.ROUTES, *query_routes.ROUTES, *openapi.ROUTES]


class Api:
    """The ASGI application for all paths that start with `openapi.PREFIX`."""

    def __init__(self, server: Server, limits: Limits, proxy_login: ProxyLogin) -> None:
        self._server = server
        self._limits = limits
        self._rate_limiter = RateLimiter(limits.requests_per_second)
        self._proxy_login = proxy_login
        by_path: dict[str, dict[str, Route]] = defaultdict(dict)
        for route in ROUTES:
            by_path[openapi.PREFIX + route.path][route.method] = route
        routes = [routing.Route(path, partial(self._serve, own), methods=list(own)) for path, own in by_path.items()]
        self._router = routing.Router(routes, redirect_slashes=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A key may hold a slash, which is only told from the path's own while it is still written %2F.
        scope.update(path=scope["raw_path"].decode("latin-1"), app=self)
        try:
            await self._router(scope, receive, send)
        except (HTTPException, ForgeError, OSError) as error:
            await problem_response(error)(scope, receive, send)
        except ClientDisconnect:
            pass

    async def _serve(self, routes: dict[str, Route], request: Request) -> Response:
        route = routes["POST" if request.method == "POST" else "GET"]
        body = await _read_body(request) if route.method == "POST" else b""
        return await run_in_threadpool(self._answer, route, request, body)

    def _answer(self, route: Route, request: Request, body: bytes) -> Response:
        served = self._server.begin()
        caller = identify(request, served, self._proxy_login)
        if not self._rate_limiter.admits(caller.name):
            detail = f"A caller may make {self._limits.requests_per_second:,} requests a second."
            raise HTTPException(429, detail, {"Retry-After": "1"})
        if route.method == "GET":
            given = route.input.from_query(request.query_params)
        else:
            given = route.input.from_body(body, request.query_params)

        def run(current: ServedRequest) -> Response:
            current.deadline = time.monotonic() + self._limits.seconds
            result = route.function(_call_of(request, current, caller), given)
            return result if isinstance(result, Response) else json_response(result)

        return self._server.decide(run) if route.decides else run(served)


def _call_of(request: Request, served: ServedRequest, caller: Caller) -> Call:
    path = {name: unquote(value) for name, value in request.path_params.items()}
    validate_texts(path)
    role = None if caller.roles is None else first_declared_role(served.compiled().access_rules, caller.roles)
    return Call(replace(served.workspace, user=caller.name), role, request.scope["path"], path, request.headers)


async def _read_body(request: Request) -> bytes:
    too_large = HTTPException(413, f"A body has at most {MAX_BODY_BYTES:,} bytes.")
    if int(request.headers.get("Content-Length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return body
