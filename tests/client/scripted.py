"""A server on loopback that misbehaves to order, and both clients behind one blocking face."""

import asyncio
import contextlib
import inspect
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import numpy as np

from opserve_core import wire

OUTPUT = np.arange(60_000, dtype="float32").reshape(1, 200, 300)
OUTPUT_BODY = bytes(wire.encode({"output": OUTPUT, "device": "cpu"}, wire.MSGPACK))


class Seen(NamedTuple):
    path: str
    headers: dict
    body: bytes


def reply(status=200, body=OUTPUT_BODY, **headers):
    def answer(handler):
        handler.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            handler.send_header(name.replace("_", "-"), value)
        handler.end_headers()
        handler.wfile.write(body)

    return answer


def refuse(status, code, **headers):
    return reply(status, json.dumps({"error": f"it is {code}", "code": code, "field": None}).encode(), **headers)


def hang_up(handler):
    handler.close_connection = True


def cut_short(handler):
    reply(body=OUTPUT_BODY[:1000], Content_Length=len(OUTPUT_BODY))(handler)
    hang_up(handler)


def stay_silent(handler):
    handler.rfile.read(1)  # until the client gives up
    hang_up(handler)


def in_chunks(handler):
    handler.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
    for piece in [OUTPUT_BODY[:7], OUTPUT_BODY[7:50_001], OUTPUT_BODY[50_001:], b""]:
        handler.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))


@contextlib.contextmanager
def scripted_server():
    """Answers each request with the next of its `script`, the last one for ever, and keeps them all in `seen`."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.seen.append(Seen(self.path, dict(self.headers), body))
            server.ports.add(self.client_address[1])
            server.script[min(len(server.seen), len(server.script)) - 1](self)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.script = f"http://127.0.0.1:{server.server_port}", [reply()]
        server.seen, server.ports = [], set()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class Blocking:
    """An AsyncClient (or a part of one) whose calls are awaited at once, so that one test serves both clients."""

    def __init__(self, wrapped, runner: asyncio.Runner):
        self._wrapped, self._runner = wrapped, runner

    def __getattr__(self, name):
        value = getattr(self._wrapped, name)
        return value if isinstance(value, str) else Blocking(value, self._runner)

    def __call__(self, *args, **kwargs):
        result = self._wrapped(*args, **kwargs)
        if inspect.iscoroutine(result):
            return self._runner.run(result)
        return Blocking(result, self._runner) if hasattr(result, "run") else result
