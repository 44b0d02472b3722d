"""Requests over HTTP."""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date, datetime
from http import HTTPStatus
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, urlencode, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from .errors import ERRORS_BY_STATUS, ApiError, RateLimitError, TransportError
from .values import Json, to_json

#: A datetime needs a zone, and a date means its start in UTC. A text is in ISO 8601, or for known_at the id of a run.
Time = datetime | date | str

_PREFIX = "/api/v1"
#: The seconds to wait before each repetition of a request that was over the rate limit.
_PAUSES = (1, 1, 2)


class _NoRedirects(HTTPRedirectHandler):
    """Makes a redirect an error. Following it would hand the token to whichever address it names."""

    def redirect_request(self, *arguments: object, **options: object) -> None:
        return None


class Connection:
    """Sends requests with one token. Threads may share it."""

    def __init__(self, url: str, token: str, timeout: float) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
            raise ValueError("The URL has to be the server's address, such as https://forge.example.org.")
        token = token.strip()
        if not (token and token.isascii() and token.isprintable()):
            raise ValueError("This is not a token. forge token create makes one.")
        # The address that the server prints has a query, which is for the console.
        self._url = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix(_PREFIX)}{_PREFIX}"
        self._headers = {"Authorization": f"Bearer {token}", "Accept": "application/json"}
        self._timeout = timeout
        self._opener = build_opener(_NoRedirects)

    def get(self, path: Sequence[object], query: Json) -> Json:
        """Send a GET. Here and in `post`, a field whose value is None is left out."""
        address = f"{self._address(path)}?{urlencode(to_json(without_none(query)))}".removesuffix("?")
        return self._send(Request(address, headers=self._headers))

    def post(self, path: Sequence[object], body: Json, headers: Mapping[str, str] | None = None) -> Json:
        content = json.dumps(to_json(without_none(body))).encode()
        all_headers = {**self._headers, "Content-Type": "application/json", **(headers or {})}
        return self._send(Request(self._address(path), content, all_headers))

    def _address(self, path: Sequence[object]) -> str:
        # Dots are escaped too, so that a key such as ".." is no step upwards.
        return "/".join([self._url, *(quote(str(part), safe="@").replace(".", "%2E") for part in path)])

    def _send(self, request: Request) -> Json:
        for pause in _PAUSES:
            try:
                return self._send_once(request)
            except RateLimitError:
                time.sleep(pause)
        return self._send_once(request)

    def _send_once(self, request: Request) -> Json:
        try:
            status, content = self._exchange(request)
        except (OSError, HTTPException) as error:
            raise TransportError(f"{self._url} does not answer: {getattr(error, 'reason', error)}") from error
        answer = _parse_object(content)
        if status != HTTPStatus.OK:
            problem = answer or {}
            detail = problem.get("detail", f"{self._url} answers with the status {status}.")
            raise ERRORS_BY_STATUS.get(status, ApiError)(status, detail, problem.get("code"), problem.get("fields", {}))
        if answer is None:
            raise TransportError(f"{self._url} does not answer with JSON. Is it the address of forge serve?")
        return answer

    def _exchange(self, request: Request) -> tuple[int, bytes]:
        try:
            response = self._opener.open(request, timeout=self._timeout)
        except HTTPError as error:
            response = error
        with response:
            return response.status, response.read()


def _parse_object(content: bytes) -> Json | None:
    try:
        parsed = json.loads(content)
    except ValueError:
        return None
    return parsed if isinstance(parsed, dict) else None


def without_none(fields: Mapping[str, Any]) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def all_items(send: Callable[[Sequence[object], Json], Json], path: Sequence[object], fields: Json) -> Iterator[Json]:
    """Yield the items of all pages. Each page is asked for only when it is needed."""
    page = None
    while True:
        answer = send(path, {**fields, "page": page})
        yield from answer["items"]
        if (page := answer["next_page"]) is None:
            return
