"""Runs the web server for the console and the API until it is stopped."""

import gc
import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from urllib.parse import urlencode

import uvicorn
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from forge_dagster.api.app import Api
from forge_dagster.api.callers import Caller
from forge_dagster.api.limits import Limits
from forge_dagster.api.openapi import PREFIX
from forge_dagster.console.app import Console
from forge_dagster.console.auth import TOKEN_HEADER, Authenticator
from forge_dagster.core.errors import InvalidError
from forge_dagster.project import Project
from forge_dagster.services.access.role import find_role
from forge_dagster.services.serving.server import Server

DEFAULT_PORT = 3001


def serve(project: Project, authenticator: Authenticator, host: str, port: int | None, api: Limits | None) -> None:
    """Print the console's address and serve it, and with `api` the API too."""
    with open_app(project, authenticator, api) as app, listen(host, port) as listener, suppress(KeyboardInterrupt):
        url_host = f"[{host}]" if listener.family == socket.AF_INET6 else host
        url = f"http://{url_host}:{listener.getsockname()[1]}"
        if authenticator.user_header:
            print(f"{url}/ takes requests with the header {TOKEN_HEADER}: {authenticator.token}", flush=True)
        else:
            print(f"{url}/?{urlencode({'token': authenticator.token})}", flush=True)
        if api:
            print(f"The API is at {url}{PREFIX}, for the tokens of forge token create.", flush=True)
        # The command line collects garbage rarely, and a server would then pause for long.
        gc.freeze()
        gc.set_threshold(50_000)
        uvicorn.Server(server_config(app)).run([listener])


def server_config(app: ASGIApp) -> uvicorn.Config:
    # A log of requests would hold the token, and the keys that people look up.
    return uvicorn.Config(app, log_level="warning", access_log=False, proxy_headers=False, ws="none", lifespan="off")


@contextmanager
def open_app(project: Project, authenticator: Authenticator, api: Limits | None) -> Iterator[ASGIApp]:
    """Yield the web application. An invalid project, branch or role is refused at once."""
    with closing(Server(lambda: project._workspace)) as server:
        compiled = server.begin().compiled()
        if authenticator.role is not None:
            find_role(compiled.access_rules, authenticator.role)
        console = Console(project, server, authenticator).app
        if api is None:
            yield console
            return
        api_app = Api(server, api, partial(_person_behind_proxy, authenticator))

        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            await (api_app if scope["path"].startswith("/api/") else console)(scope, receive, send)

        yield app


def _person_behind_proxy(authenticator: Authenticator, request: Request) -> Caller | None:
    if not authenticator.user_header or TOKEN_HEADER not in request.headers:
        return None
    visitor = authenticator.authenticate(request)
    assert visitor.user is not None
    return Caller(visitor.user, visitor.roles)


def listen(host: str, port: int | None) -> socket.socket:
    """Listen on the given port. Without one, take the default port if it is free, and otherwise any."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, DEFAULT_PORT if port is None else port), family=family)
    except OSError as error:
        if port is None:
            return listen(host, 0)
        cause = str(error.strerror or error).partition(" (")[0]
        message = f"The console cannot listen on {host}:{port}: {cause}."
        raise InvalidError(message, hint="Name another with --port or --host.") from None
    # Its connections inherit this. Without it, the body of each answer waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
