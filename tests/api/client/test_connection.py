"""The generated client against servers that are not FORGE's."""

import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest


@contextmanager
def answering(status, body=b"", location=None):
    """Yield the address of a server that always gives one answer, and the paths that it is asked for."""
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            self.send_response(status)
            if location:
                self.send_header("Location", location)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", paths
        finally:
            server.shutdown()
            thread.join()


@pytest.mark.parametrize("status", [301, 302, 307])
def test_no_redirect_is_followed(package, status):
    with answering(status, location="/elsewhere") as (url, paths), pytest.raises(package.ApiError) as raised:
        package.Client(url, "secret").objects.Team.get(1)
    assert (raised.value.status, len(paths)) == (status, 1)


@pytest.mark.parametrize("ending", ["/forge", "/forge/", "/forge/api/v1", "/forge/?token=for-the-console"])
def test_the_address_may_have_a_path(package, ending):
    with answering(200, b'{"key": "1", "properties": {"id": 1, "new": 2}, "newer": 3}') as (url, paths):
        assert package.Client(url + ending, "secret\n").objects.Team.get(1) == package.Team(key="1", id=1, title=None)
    assert paths == ["/forge/api/v1/objects/Team@1/1"]


def test_a_page_of_a_proxy_is_an_error_of_the_client(package):
    with answering(502, b"<html>") as (url, _), pytest.raises(package.ApiError, match="status 502") as raised:
        package.Client(url, "secret").objects.Team.get(1)
    assert raised.value.code is None
    with answering(200, b"<html>\xff") as (url, _), pytest.raises(package.TransportError, match="with JSON"):
        package.Client(url, "secret").objects.Team.get(1)


def test_a_silent_server_is_given_up_on(package):
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(package.TransportError, match="timed out"):
        package.Client(f"http://127.0.0.1:{silent.getsockname()[1]}", "secret", timeout=0.05).objects.Team.get(1)


def test_a_wrong_address_or_token_is_refused_without_showing_it(package):
    with pytest.raises(ValueError, match="server's address"):
        package.Client("127.0.0.1:3001", "secret")
    with pytest.raises(ValueError, match=r"^This is not a token\. forge token create makes one\.$"):
        package.Client("http://127.0.0.1", "sec\nret")
