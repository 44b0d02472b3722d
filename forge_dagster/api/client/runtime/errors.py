"""The ways in which a request fails."""

from collections.abc import Mapping
from typing import Any


class ClientError(Exception):
    """A request has failed."""


class TransportError(ClientError):
    """No answer of the API has arrived. An action may still have run, so repeat it only with its idempotency key."""


class ApiError(ClientError):
    """The server has answered with an error."""

    def __init__(self, status: int, detail: str, code: str | None, fields: Mapping[str, Any]) -> None:
        super().__init__(status, detail, code, fields)
        #: The HTTP status.
        self.status = status
        #: What is wrong, for people.
        self.detail = detail
        #: What is wrong, for programs. It is None if the answer is not the API's own, but for example a proxy's.
        self.code = code
        #: The names that the problem is about.
        self.fields = fields

    def __str__(self) -> str:
        return self.detail


class UnauthorizedError(ApiError):
    """The token is unknown, expired or revoked."""


class AccessDeniedError(ApiError):
    """The token's role may not do this."""


class NotFoundError(ApiError):
    """There is no such object, or the project no longer has this version, link, action or query."""


class RefusedError(ApiError):
    """The action is refused, and nothing has changed."""


class InvalidError(ApiError):
    """The request is invalid, or asks for too much."""


class RateLimitError(ApiError):
    """The token makes too many requests, and waiting for a few seconds has not helped."""


class UnavailableError(ApiError):
    """The server cannot read its data at the moment."""


ERRORS_BY_STATUS: Mapping[int, type[ApiError]] = {
    401: UnauthorizedError,
    403: AccessDeniedError,
    404: NotFoundError,
    409: RefusedError,
    413: InvalidError,
    422: InvalidError,
    429: RateLimitError,
    503: UnavailableError,
}
