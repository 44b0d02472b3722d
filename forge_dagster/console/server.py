"""Runs the console until it is stopped."""

import socket
from contextlib import suppress
from urllib.parse import urlencode

import uvicorn

from forge_dagster.console.app import Console
from forge_dagster.console.auth import TOKEN_HEADER, Authenticator
from forge_dagster.core.errors import InvalidError
from forge_dagster.core.table_names import find_name
from forge_dagster.core.wording import suggest
from forge_dagster.project import Project

PORT = 3001


def serve(project: Project, guard: Authenticator, host: str, port: int | None) -> None:
    console = Console(project, guard)
    workspace = console.project_for(None)._workspace
    workspace.require_branch()
    roles = workspace.compiled().consumers.roles
    if guard.role is not None and not find_name(guard.role, roles):
        hint = suggest(guard.role, roles) or "Declare it under ontology/."
        raise InvalidError(f'There is no role "{guard.role}".', hint=hint)
    with _listening(host, port) as listener, suppress(KeyboardInterrupt):
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/"
        if guard.user_header:
            print(f"{address} takes requests with the header {TOKEN_HEADER}: {guard.token}", flush=True)
        else:
            print(f"{address}?{urlencode({'token': guard.token})}", flush=True)
        # A log of requests would hold the token, and the keys that people look up.
        config = uvicorn.Config(console.app, log_level="warning", access_log=False, proxy_headers=False, ws="none")
        uvicorn.Server(config).run([listener])


def _listening(host: str, port: int | None) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, PORT if port is None else port), family=family)
    except OSError as error:
        if port is None:
            return _listening(host, 0)
        message = f"The console cannot listen on {host}:{port}: {str(error.strerror or error).partition(' (')[0]}."
        raise InvalidError(message, hint="Name another with --port or --host.") from None
