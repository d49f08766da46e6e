"""Overload: many clients send 51 MB requests without a pause, while one sends probes and small requests.

python -m benchmarks.flood [--clients 32] [--seconds 30]
python -m benchmarks.flood --scaling      one request at a time, at 25 and 250 MB

It starts its own server with default settings, and fails if a bound is broken. It needs Linux, for /proc.
"""

import argparse
import collections
import http.client
import statistics
import sys
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from harness.calls import assert_serves, http_client
from harness.probe import memory
from harness.server import Server, running_server
from opserve_core import wire

MOST_RESIDENT_BYTES = 1.5e9
MOST_SMALL_SECONDS = 0.5


class Pooling:
    """One large request, ResNet's stem pooling, and its reply once that has been checked."""

    def __init__(self, server: Server, batch: int, media_type: str) -> None:
        self.address, self.media_type = server.url.removeprefix("http://"), media_type
        x = np.random.default_rng(0).random((batch, 64, 112, 112), np.float32)
        request = {"input": x, "kernel_size": 3, "stride": 2, "padding": 1, "device": "cpu"}
        self.body = bytes(wire.encode(request, media_type))
        reply = b"".join(self._pieces(self._send()))
        self.reply_bytes, self._checksum = len(reply), zlib.crc32(reply)
        message = wire.decode(reply, media_type)
        output, indices = (wire.to_array(message[name]).reshape(batch, 64, -1) for name in ("output", "indices"))
        padded = np.pad(x, [(0, 0), (0, 0), (1, 0), (1, 0)])
        want = np.max([padded[..., row : row + 111 : 2, col : col + 111 : 2] for row, col in np.ndindex(3, 3)], 0)
        assert np.array_equal(output, want.reshape(output.shape))
        assert np.array_equal(output, np.take_along_axis(x.reshape(batch, 64, -1), indices, 2))

    def _send(self) -> http.client.HTTPResponse:
        # Like most clients, this one uploads all of its body before it looks for a reply.
        connection = http.client.HTTPConnection(self.address, timeout=120)
        connection.request("POST", "/maxpool2d", self.body, {"Content-Type": self.media_type, "Connection": "close"})
        return connection.getresponse()

    def _pieces(self, response: http.client.HTTPResponse) -> Iterator[bytes]:
        with response:
            yield from iter(lambda: response.read(1 << 20), b"")

    def outcome(self) -> str:
        """The status, or what went wrong."""
        try:
            response, checksum = self._send(), 0
            for piece in self._pieces(response):
                checksum = zlib.crc32(piece, checksum)
        except (OSError, http.client.HTTPException) as error:
            return type(error).__name__
        return "wrong answer" if response.status == 200 and checksum != self._checksum else str(response.status)


def flood(clients: int, seconds: float) -> bool:
    with running_server() as server, ThreadPoolExecutor(clients) as pool:
        requests = [Pooling(server, 16, media_type) for media_type in (wire.MSGPACK, wire.JSON)]
        end = time.monotonic() + seconds

        def keep_sending(request: Pooling) -> list[str]:
            outcomes = []
            while time.monotonic() < end:
                outcomes.append(request.outcome())
            return outcomes

        senders = [pool.submit(keep_sending, requests[at % 2]) for at in range(clients)]
        waits = []
        while not all(sender.done() for sender in senders):
            started = time.perf_counter()
            http_client.get(f"{server.url}/health", headers={"connection": "close"}).raise_for_status()
            assert_serves(server.url)
            waits.append(time.perf_counter() - started)
            time.sleep(0.05)
        replies = collections.Counter(outcome for sender in senders for outcome in sender.result())
        peak = memory(server, "VmHWM")
    print(f"replies: {dict(replies)}")
    print(f"peak resident memory: {peak / 1e6:.0f} MB")
    print(f"a probe plus a small request: median {statistics.median(waits):.3f} s, worst {max(waits):.3f} s")
    return set(replies) <= {"200", "429"} and peak < MOST_RESIDENT_BYTES and max(waits) < MOST_SMALL_SECONDS


def scaling() -> bool:
    print("| format | body, MB | round trip, ms | ms per MB | memory over idle, MB | of request + reply |")
    print("|---|---|---|---|---|---|")
    right = True
    # The largest JSON body under the default limit holds fewer elements, as base64 is a third longer.
    for media_type, batch in ((wire.MSGPACK, 8), (wire.MSGPACK, 78), (wire.JSON, 6), (wire.JSON, 58)):
        with running_server() as server:
            assert_serves(server.url)
            Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # forget the peak that compiling made
            idle, request, times = memory(server, "VmRSS"), Pooling(server, batch, media_type), []
            for _ in range(7):
                started = time.perf_counter()
                right &= request.outcome() == "200"
                times.append(time.perf_counter() - started)
            used = memory(server, "VmHWM") - idle
        size, ms, ratio = (
            len(request.body) / 1e6,
            statistics.median(times) * 1e3,
            used / (len(request.body) + request.reply_bytes),
        )
        print(f"| {media_type} | {size:.0f} | {ms:.0f} | {ms / size:.2f} | {used / 1e6:.0f} | {ratio:.2f}x |")
    return right


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--scaling", action="store_true")
    options = parser.parse_args()
    sys.exit(not (scaling() if options.scaling else flood(options.clients, options.seconds)))
