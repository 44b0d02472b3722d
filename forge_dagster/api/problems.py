"""Turns errors into problem details (RFC 9457). They name no file of the project, and no command."""

import logging
from http import HTTPStatus
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from forge_dagster.api.json_values import json_response
from forge_dagster.core.errors import ErrorCode, ForgeError, Problem
from forge_dagster.services.serving.server import BrokenProjectError

logger = logging.getLogger(__name__)

PROBLEM_TYPE = "application/problem+json"
#: Any other code is the request's fault, and so 422.
_STATUS_BY_CODE = {
    ErrorCode.ACCESS_DENIED: 403,
    ErrorCode.NOT_FOUND: 404,
    ErrorCode.NOT_BUILT: 404,
    ErrorCode.DECISION_REFUSED: 409,
    ErrorCode.COMMIT_CONFLICT: 409,
}
_CODE_BY_STATUS = {
    401: "unauthorized",
    403: ErrorCode.ACCESS_DENIED,
    404: ErrorCode.UNKNOWN_NAME,
    413: ErrorCode.LIMIT_EXCEEDED,
    429: ErrorCode.LIMIT_EXCEEDED,
    503: ErrorCode.UNAVAILABLE,
}


class UnknownPathError(ForgeError):
    """A path names a type, a version, a link, a property, an action or a query that does not exist."""


def problem_response(error: HTTPException | ForgeError | OSError) -> Response:
    if isinstance(error, HTTPException):
        response = _response(error.status_code, error.detail, _CODE_BY_STATUS.get(error.status_code, ErrorCode.INVALID))
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, OSError | BrokenProjectError) or error.systemic:
        logger.error("A request could not be served: %s", error)
        return problem_response(HTTPException(503, "This cannot be served now. The server's log says why."))
    problem = error.problems[0]
    status = 404 if isinstance(error, UnknownPathError) else _STATUS_BY_CODE.get(problem.code, 422)
    detail = f"{problem.message} {problem.hint}".strip() if _has_hint_for_caller(problem, status) else problem.message
    return _response(status, detail, problem.code, fields=dict(problem.fields))


def _has_hint_for_caller(problem: Problem, status: int) -> bool:
    """Return whether the hint is about the request. Others are for those who edit the project or run commands."""
    return status == 422 and problem.location is None and "parameter" not in problem.fields


def _response(status: int, detail: str, code: str, **more: Any) -> Response:
    body = {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status, "detail": detail, "code": code}
    return json_response(body | more, status, PROBLEM_TYPE)
