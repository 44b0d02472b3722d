"""Finds out who a request is from: an application with a token, or a person behind the login proxy."""

from collections.abc import Callable
from dataclasses import dataclass

from starlette.exceptions import HTTPException
from starlette.requests import Request

from forge_dagster.services.serving.server import ServedRequest
from forge_dagster.services.tokens import digest_of


@dataclass(frozen=True)
class Caller:
    #: Decisions are credited to this.
    name: str
    #: The first of these that the project declares is the caller's role. None means that no role restricts them.
    roles: tuple[str, ...] | None


#: Returns the person that the login proxy vouches for, or None if the request did not come through it.
ProxyLogin = Callable[[Request], Caller | None]


def identify(request: Request, served: ServedRequest, proxy_login: ProxyLogin) -> Caller:
    """Return who a request is from. A token counts before the proxy's user."""
    scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
    token = served.find_token(digest_of(secret.strip())) if scheme.lower() == "bearer" else None
    if token and token.status == "active":
        return Caller(token.name, (token.role,))
    if token:
        raise _unauthorized(f"This token is {token.status}.")
    if person := proxy_login(request):
        # A browser sends its login along with the requests that other sites make, too.
        if request.method != "GET" and request.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin":
            raise HTTPException(403, "A page of another site cannot act in a visitor's name.")
        return person
    raise _unauthorized("This needs a valid token, as in Authorization: Bearer TOKEN.")


def _unauthorized(detail: str) -> HTTPException:
    return HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
