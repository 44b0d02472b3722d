"""Who may come in, as whom, and whether a form is one of the console's own."""

import hmac
import os
import secrets
from dataclasses import dataclass
from typing import Self

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from forge_dagster.core.errors import InvalidError

TOKEN_VARIABLE, TOKEN_HEADER = "FORGE_CONSOLE_TOKEN", "X-Forge-Token"
_SHORTEST = 16
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
    "form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


@dataclass(frozen=True)
class Visitor:
    """Without a `user` it is whoever started the console. Of the `roles`, the first that the project has counts."""

    user: str | None
    roles: tuple[str, ...] | None
    form_key: str


@dataclass(frozen=True)
class Authenticator:
    token: str
    role: str | None = None
    user_header: str | None = None
    role_header: str | None = None

    @classmethod
    def of(cls, role: str | None, user_header: str | None, role_header: str | None) -> Self:
        token = os.environ.get(TOKEN_VARIABLE, "").strip()
        if token and len(token) < _SHORTEST:
            raise InvalidError(f"{TOKEN_VARIABLE} is too short.", hint=f"Give it {_SHORTEST} characters or more.")
        if role_header and (role or not user_header):
            raise InvalidError("--role-header needs --user-header, and takes the place of --role.")
        return cls(token or secrets.token_urlsafe(24), role, user_header, role_header)

    def authenticate(self, request: Request) -> Visitor:
        """A proxy shows the token itself. Whoever had it in a browser could claim to be anyone."""
        shown = [request.headers.get(TOKEN_HEADER)]
        shown += [] if self.user_header else [request.query_params.get("token"), request.cookies.get(_cookie(request))]
        if not any(_same(each, self.token) for each in shown):
            way = (
                f"Its proxy must send it as {TOKEN_HEADER}."
                if self.user_header
                else "Open the address that it printed."
            )
            raise HTTPException(401, f"The console needs its token. {way}")
        user = _told(request, self.user_header) if self.user_header else None
        roles = [self.role] if self.role else None
        roles = _told(request, self.role_header).split(",") if self.role_header else roles
        form_key = hmac.new(self.token.encode(), f"form {user}".encode(), "sha256").hexdigest()
        return Visitor(user, None if roles is None else tuple(each.strip() for each in roles), form_key)

    def set_token_cookie(self, request: Request, response: Response) -> None:
        if not self.user_header and _same(request.query_params.get("token"), self.token):
            response.set_cookie(_cookie(request), self.token, httponly=True, samesite="lax")


def validate_form_origin(request: Request, visitor: Visitor, key: str | None) -> None:
    if request.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin" or not _same(key, visitor.form_key):
        raise HTTPException(403, "This form is not from the console as it runs now. Load its page again.")


def _cookie(request: Request) -> str:
    """Cookies do not tell ports apart, and several consoles may run."""
    return f"forge-{request.scope['server'][1]}"


def _same(given: str | None, secret: str) -> bool:
    return hmac.compare_digest((given or "").encode(), secret.encode())


def _told(request: Request, header: str) -> str:
    """A second one may be the browser's own, which the proxy has passed on."""
    values = request.headers.getlist(header)
    if len(values) != 1 or not values[0].strip():
        raise HTTPException(403, f"The login proxy must send the header {header}, once.")
    return values[0].encode("latin-1").decode(errors="replace").strip()
