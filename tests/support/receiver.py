"""A web server on loopback that keeps what is posted to it."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def receiver():
    """`statuses` lists the answers to come, after which it is 200. While `ready` is clear, it does not answer.

    With `trickles`, it sends an answer's headers byte by byte without end, and sets `hung_up` when the sender leaves.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.posts.append((dict(self.headers), json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            server.ready.wait()
            if server.trickles:
                return self.trickle()
            self.send_response(server.statuses.pop(0) if server.statuses else 200)
            self.send_header("Content-Length", "0")
            return self.end_headers()

        def trickle(self):
            try:
                self.wfile.write(b"HTTP/1.1 200 OK\r\nX-Slow: ")
                while server.trickles:
                    self.wfile.write(b"x")
                    time.sleep(0.01)
            except OSError:
                server.hung_up.set()

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.posts, server.statuses, server.ready = [], [], threading.Event()
    server.trickles, server.hung_up = False, threading.Event()
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.ready.set()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.trickles = False
        server.ready.set()
        server.shutdown()
        server.server_close()
