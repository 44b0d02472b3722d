"""Posts one message to a webhook, within a time limit on the whole exchange."""

import os
import socket
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import requests
from requests.adapters import HTTPAdapter

from forge_dagster.ontology.consumer_spec import is_web_address
from forge_dagster.version import __version__


def post(webhook: Mapping[str, str], body: Mapping[str, Any], seconds: float) -> str | None:
    """Post a message, and return None if it was accepted, or else what went wrong. A redirect is not followed.

    The returned text is stored, so it never quotes the URL or the token, which may be secrets.

    Raises:
        TimeoutError: The answer's headers were not complete after this many seconds.
    """
    for setting in ("url_env", "token_env"):
        if setting in webhook and not os.environ.get(webhook[setting]):
            return f"The environment variable {webhook[setting]} is not set."
    url = webhook.get("url") or os.environ[webhook["url_env"]]
    if not is_web_address(url):
        return f"The environment variable {webhook['url_env']} holds no web address."
    headers = {"Idempotency-Key": body["id"], "User-Agent": f"forge/{__version__}"}
    if "token_env" in webhook:
        headers["Authorization"] = f"Bearer {os.environ[webhook['token_env']].strip()}"
    try:
        status = _status_within(seconds, url, body, headers)
    except requests.Timeout:
        raise TimeoutError from None
    except (requests.RequestException, ValueError) as error:
        return f"The receiver could not be reached ({type(error).__name__})."
    return None if 200 <= status < 300 else f"The receiver answered {status}."


def _status_within(seconds: float, url: str, body: Mapping[str, Any], headers: Mapping[str, str]) -> int:
    """Return the HTTP status of a request, which runs in a thread so that it can be cut off when the time is over.

    The timeout of requests applies to each read and not to the name lookup, so a receiver that sends its answer byte
    by byte would never meet it.
    """
    adapter = _InterruptibleAdapter()
    status: Future[int] = Future()

    def request() -> None:
        try:
            with requests.Session() as session:
                session.mount("http://", adapter)
                session.mount("https://", adapter)
                with session.post(
                    url, json=body, headers=headers, timeout=seconds, allow_redirects=False, stream=True
                ) as answer:
                    status.set_result(answer.status_code)
        except Exception as error:
            status.set_exception(error)

    threading.Thread(target=request, daemon=True).start()
    try:
        return status.result(seconds)
    finally:
        adapter.hang_up()


class _InterruptibleAdapter(HTTPAdapter):
    """Keeps the connections that it opens, so that another thread can end them."""

    def __init__(self) -> None:
        super().__init__()
        self._connections: list[Any] = []

    def get_connection_with_tls_context(self, *arguments: Any, **options: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*arguments, **options)
        connection_class = pool.ConnectionCls

        def connect(**settings: Any) -> Any:
            self._connections.append(connection_class(**settings))
            return self._connections[-1]

        pool.ConnectionCls = connect
        return pool

    def hang_up(self) -> None:
        for connection in self._connections:
            if isinstance(opened := connection.sock, socket.socket):
                with suppress(OSError):
                    opened.shutdown(socket.SHUT_RDWR)
