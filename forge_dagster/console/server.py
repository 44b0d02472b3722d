"""Runs the console's web server until it is stopped."""

import socket
from contextlib import suppress
from urllib.parse import urlencode

import uvicorn

from forge_dagster.console.app import Console
from forge_dagster.console.auth import TOKEN_HEADER, Authenticator
from forge_dagster.core.errors import InvalidError
from forge_dagster.project import Project
from forge_dagster.services.access.role import find_role

DEFAULT_PORT = 3001


def serve(project: Project, authenticator: Authenticator, host: str, port: int | None) -> None:
    """Print the console's address and serve it. An invalid project, branch or role is refused at once."""
    console = Console(project, authenticator)
    workspace = console.project_for(None)._workspace
    workspace.require_branch()
    compiled = workspace.compiled()
    if authenticator.role is not None:
        find_role(compiled.access_rules, authenticator.role)

    with _listen(host, port) as listener, suppress(KeyboardInterrupt):
        url_host = f"[{host}]" if listener.family == socket.AF_INET6 else host
        url = f"http://{url_host}:{listener.getsockname()[1]}/"
        if authenticator.user_header:
            print(f"{url} takes requests with the header {TOKEN_HEADER}: {authenticator.token}", flush=True)
        else:
            print(f"{url}?{urlencode({'token': authenticator.token})}", flush=True)
        # A log of requests would hold the token, and the keys that people look up.
        config = uvicorn.Config(console.app, log_level="warning", access_log=False, proxy_headers=False, ws="none")
        uvicorn.Server(config).run([listener])


def _listen(host: str, port: int | None) -> socket.socket:
    """Listen on the given port. Without one, take the default port if it is free, and otherwise any."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, DEFAULT_PORT if port is None else port), family=family)
    except OSError as error:
        if port is None:
            return _listen(host, 0)
        cause = str(error.strerror or error).partition(" (")[0]
        message = f"The console cannot listen on {host}:{port}: {cause}."
        raise InvalidError(message, hint="Name another with --port or --host.") from None
