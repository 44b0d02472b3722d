"""An HTTP server on loopback that a test scripts. It can pass requests on to a real server."""

import json
import threading
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPMessage
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Request:
    method: str
    path: str
    headers: HTTPMessage
    body: bytes

    def forward(self, url):
        """Without its Authorization header."""
        connection = HTTPConnection(url.removeprefix("http://"))
        headers = {name: value for name, value in self.headers.items() if name in ("Content-type", "Content-Type")}
        connection.request(self.method, self.path, self.body, headers)
        with connection.getresponse() as response:
            return Reply(response.read(), response.status)


@dataclass
class Reply:
    """A body that is no bytes is sent as JSON. With `cut_at`, the connection ends after so many of its bytes."""

    body: object = b""
    status: int = 200
    headers: dict = field(default_factory=dict)
    cut_at: int | None = None


class StandIn(ThreadingHTTPServer):
    """`answer` makes a Reply from a Request. If it returns None, the client gets no reply."""

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.requests, self.closing = answer, [], threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def handle_any(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, self.headers, body)
        self.server.requests.append(request)
        if (reply := self.server.answer(request)) is None:
            self.server.closing.wait()
            return
        content = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        self.send_response(reply.status)
        for name, value in {"Content-Length": len(content), **reply.headers}.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[: reply.cut_at])

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = handle_any

    def log_message(self, *_):
        pass
