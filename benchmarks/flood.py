"""This benchmark overloads the service. Many clients send large requests, while one sends probes and small requests.

The large ones are 51 MB of tensor as msgpack, JSON and .npy, and pictures of 12 million pixels as PNG and JPEG.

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
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlencode

import numpy as np

from harness.calls import JPEG, NPY, PNG, array_in, assert_serves, http_client, npy_file, picture_file
from harness.probe import memory
from harness.server import Server, running_server
from opserve_core import wire

MOST_RESIDENT_BYTES = 1.5e9
MOST_SMALL_SECONDS = 0.5


class LargeRequest:
    """A large request is sent again and again. Its first reply is checked, and later ones must be the same."""

    def __init__(self, server: Server, path: str, media_type: str, body: bytes, check: Callable[[bytes], None]) -> None:
        self.address = server.url.removeprefix("http://")
        self.path, self.media_type, self.body = path, media_type, body
        check(reply := b"".join(self._pieces(self._send())))
        self.reply_bytes, self._checksum = len(reply), zlib.crc32(reply)

    def _send(self) -> http.client.HTTPResponse:
        # Like most clients, this one uploads all of its body before it looks for a reply.
        connection = http.client.HTTPConnection(self.address, timeout=120)
        connection.request("POST", self.path, self.body, {"Content-Type": self.media_type, "Connection": "close"})
        return connection.getresponse()

    def _pieces(self, response: http.client.HTTPResponse) -> Iterator[bytes]:
        with response:
            yield from iter(lambda: response.read(1 << 20), b"")

    def outcome(self) -> str:
        """Send the request, and return its status or what went wrong."""
        try:
            response, checksum = self._send(), 0
            for piece in self._pieces(response):
                checksum = zlib.crc32(piece, checksum)
        except (OSError, http.client.HTTPException) as error:
            return type(error).__name__
        return "wrong answer" if response.status == 200 and checksum != self._checksum else str(response.status)


def pooling(server: Server, batch: int, media_type: str) -> LargeRequest:
    """Return the pooling of ResNet's stem."""
    x = np.random.default_rng(0).random((batch, 64, 112, 112), np.float32)
    fields = {"kernel_size": 3, "stride": 2, "padding": 1, "device": "cpu"}

    def check(reply: bytes) -> None:
        if media_type == NPY:
            output = array_in(reply, NPY)
        else:
            message = wire.decode(reply, media_type)
            output, indices = (wire.to_array(message[name]) for name in ("output", "indices"))
            picked = np.take_along_axis(x.reshape(batch, 64, -1), indices.reshape(batch, 64, -1), 2)
            assert np.array_equal(output, picked.reshape(output.shape))
        padded = np.pad(x, [(0, 0), (0, 0), (1, 0), (1, 0)])
        taps = [padded[..., row : row + 111 : 2, col : col + 111 : 2] for row, col in np.ndindex(3, 3)]
        assert np.array_equal(output, np.max(taps, 0))

    if media_type == NPY:
        return LargeRequest(server, f"/maxpool2d?{urlencode(fields)}", NPY, npy_file(x), check)
    return LargeRequest(server, "/maxpool2d", media_type, bytes(wire.encode({"input": x, **fields}, media_type)), check)


def shrinking(server: Server, media_type: str) -> LargeRequest:
    """Return the pooling of a picture that is small to send, and 36 MB once it is decoded."""
    blocks = np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8)
    body = picture_file(blocks.repeat(50, 0).repeat(50, 1), media_type)

    def check(reply: bytes) -> None:
        pixels = array_in(body, media_type)
        want = np.max([pixels[row::2, col::2] for row, col in np.ndindex(2, 2)], 0)
        assert np.array_equal(array_in(reply, PNG), want)

    return LargeRequest(server, "/maxpool2d?kernel_size=2&device=cpu", media_type, body, check)


def flood(clients: int, seconds: float) -> bool:
    with running_server() as server, ThreadPoolExecutor(clients) as pool:
        requests = [pooling(server, 16, media_type) for media_type in (wire.MSGPACK, wire.JSON, NPY)]
        requests += [shrinking(server, media_type) for media_type in (PNG, JPEG)]
        end = time.monotonic() + seconds

        def keep_sending(request: LargeRequest) -> list[str]:
            outcomes = []
            while time.monotonic() < end:
                outcomes.append(request.outcome())
            return outcomes

        senders = [pool.submit(keep_sending, requests[at % len(requests)]) for at in range(clients)]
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
            Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # This forgets the peak that compiling made.
            idle, request, times = memory(server, "VmRSS"), pooling(server, batch, media_type), []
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
