"""A server that calls should never reach, and that records those which do."""

import http.server
import threading

import pytest


class _Refusing(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.requests.append(self.path)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_error(401)

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


@pytest.fixture
def wrong_server():
    """Give a server with a `url` and a list of `requests`, each of which it answers with a 401."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Refusing) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
