"""Finds out who a request is from, and whether a form is one of the console's own.

Every request must carry the console's token. Without a login proxy, whoever has it acts as the person who started the
console. Behind a proxy, only the proxy has it, and headers name the user and the roles.
"""

import hmac
import os
import secrets
from dataclasses import dataclass
from typing import Self

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from forge_dagster.core.errors import InvalidError

TOKEN_VARIABLE = "FORGE_CONSOLE_TOKEN"
TOKEN_HEADER = "X-Forge-Token"
_MIN_TOKEN_LENGTH = 16
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
    "form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


@dataclass(frozen=True)
class Visitor:
    """The person behind a request."""

    #: None stands for whoever started the console.
    user: str | None
    #: The first of these that the project declares is the visitor's role. None means that no role restricts them.
    roles: tuple[str, ...] | None
    #: The value that the visitor's forms must carry. It prevents cross-site request forgery.
    form_key: str


@dataclass(frozen=True)
class Authenticator:
    """The console's token, and the command's options that say who its visitors are."""

    token: str
    role: str | None = None
    user_header: str | None = None
    role_header: str | None = None

    @classmethod
    def of(cls, role: str | None, user_header: str | None, role_header: str | None) -> Self:
        """Check the options, and take the token from the environment or else make a new one."""
        token = os.environ.get(TOKEN_VARIABLE, "").strip()
        if token and len(token) < _MIN_TOKEN_LENGTH:
            hint = f"Give it {_MIN_TOKEN_LENGTH} characters or more."
            raise InvalidError(f"{TOKEN_VARIABLE} is too short.", hint=hint)
        if role_header and (role or not user_header):
            raise InvalidError("--role-header needs --user-header, and takes the place of --role.")
        return cls(token or secrets.token_urlsafe(24), role, user_header, role_header)

    def authenticate(self, request: Request) -> Visitor:
        """Return who a request is from, and raise unless it carries the token."""
        self._require_token(request)
        user = _proxy_header(request, self.user_header) if self.user_header else None
        roles = None
        if self.role_header:
            roles = tuple(name.strip() for name in _proxy_header(request, self.role_header).split(","))
        elif self.role:
            roles = (self.role.strip(),)
        form_key = hmac.new(self.token.encode(), f"form {user}".encode(), "sha256").hexdigest()
        return Visitor(user, roles, form_key)

    def _require_token(self, request: Request) -> None:
        offered = [request.headers.get(TOKEN_HEADER)]
        if self.user_header:
            # Only the proxy may send it. Whoever had it in a browser could claim to be anyone.
            hint = f"Its proxy must send it as {TOKEN_HEADER}."
        else:
            offered += [request.query_params.get("token"), request.cookies.get(_cookie_name(request))]
            hint = "Open the address that it printed."
        if not any(_matches_secret(token, self.token) for token in offered):
            raise HTTPException(401, f"The console needs its token. {hint}")

    def set_token_cookie(self, request: Request, response: Response) -> None:
        """Keep a token that came in the address as a cookie, so that links need not carry it."""
        if not self.user_header and _matches_secret(request.query_params.get("token"), self.token):
            response.set_cookie(_cookie_name(request), self.token, httponly=True, samesite="lax")


def validate_form_origin(request: Request, visitor: Visitor, form_key: str | None) -> None:
    """Raise unless a form was sent from a page that this console gave to this visitor."""
    is_same_origin = request.headers.get("Sec-Fetch-Site", "same-origin") == "same-origin"
    if not is_same_origin or not _matches_secret(form_key, visitor.form_key):
        raise HTTPException(403, "This form is not from the console as it runs now. Load its page again.")


def _cookie_name(request: Request) -> str:
    """Return a name with the port in it. Browsers share cookies between ports, and several consoles may run."""
    return f"forge-{request.scope['server'][1]}"


def _matches_secret(given: str | None, secret: str) -> bool:
    return hmac.compare_digest((given or "").encode(), secret.encode())


def _proxy_header(request: Request, header: str) -> str:
    """Return a header that the login proxy sets. Two are refused, since one may be the browser's own, passed on."""
    values = request.headers.getlist(header)
    if len(values) != 1 or not values[0].strip():
        raise HTTPException(403, f"The login proxy must send the header {header}, once.")
    # Starlette reads headers as Latin-1, and proxies write names in UTF-8.
    return values[0].encode("latin-1").decode(errors="replace").strip()
