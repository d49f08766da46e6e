"""This module plays callers who try to hold up the rest, each against a new server with default settings.

python -m harness.stalls [--only TEXT]

Beside each, a probe and a small request must stay under 0.1 s, and a 2 MB request must be served at its first try.
Once the caller has left, the server must be idle within a second. It needs Linux, for /proc.
"""

import argparse
import contextlib
import http.client
import itertools
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from harness import calls
from harness.probe import memory, probing, seconds_until_idle
from harness.server import Server, running_server
from harness.timing import print_header, table_row, wall_seconds
from opserve_client import Client

MIB = 1 << 20
MOST_PROBE_SECONDS, MOST_STOP_SECONDS = 0.1, 1.0
MOST_RESIDENT_BYTES = 1.25 * 768 * MIB + 200e6  # This is the manual's rule for sizing.
TROUBLE_SECONDS = 4
ANOTHER_CALLER = "X-Forwarded-For: 192.0.2.1\r\n"  # The address is only a label: every connection is on loopback.
TWO_MEGABYTES = calls.pack({"input": calls.sample((2, 512, 512)), "kernel_size": 2})
FIRST_INDEX = np.zeros((1, 1, 1), np.int64)


def repeated(shape: Iterable[int], value: float = 1, dtype: str = "float32") -> dict[str, Any]:
    """Return a tensor of any size, with one element of data."""
    shape = list(shape)
    return calls.header(shape, dtype, strides=[0] * len(shape), data=np.array(value, dtype).tobytes())


class Troublemaker(contextlib.ExitStack):
    """A troublemaker opens connections to a server, and closes them when its context ends."""

    def __init__(self, url: str) -> None:
        super().__init__()
        self.url, self.statuses = url, set[int]()
        # This is set once the requests are built, which would slow the probe's own thread.
        self.may_start = threading.Event()

    def keep_sending(self, route: str, requests: list[dict[str, Any]], connections: int = 2) -> None:
        """Each connection sends its share of the requests over and over."""
        for at in range(connections):
            self.send_in_turn([(route, request) for request in requests[at % len(requests) :: connections]])

    def send_in_turn(self, requests: list[tuple[str, dict[str, Any]]]) -> None:
        messages = [calls.raw_request(route, request, ANOTHER_CALLER) for route, request in requests]

        def send(peer: socket.socket) -> None:
            for message in itertools.cycle(messages):
                peer.sendall(message)
                self.statuses.add(calls.discard_response(peer))

        self._on_new_connection(send)

    def trickle(self, declared_bytes: int) -> None:
        def send(peer: socket.socket) -> None:
            peer.sendall(calls.head("/maxpool2d", declared_bytes))
            while peer.send(b"\0"):
                time.sleep(3)

        self._on_new_connection(send)

    def read_slowly(self, route: str, request: dict[str, Any]) -> None:
        def read(peer: socket.socket) -> None:
            peer.sendall(calls.raw_request(route, request))
            while peer.recv(4096):
                time.sleep(0.5)

        self._on_new_connection(read)

    def _on_new_connection(self, act: Callable[[socket.socket], None]) -> None:
        peer = self.enter_context(calls.connection(self.url))
        self.callback(_hang_up, peer)

        def until_cut_off() -> None:
            self.may_start.wait()
            with contextlib.suppress(OSError, http.client.HTTPException):
                act(peer)

        threading.Thread(target=until_cut_off, daemon=True).start()


def _hang_up(peer: socket.socket) -> None:
    with contextlib.suppress(OSError):
        peer.shutdown(socket.SHUT_RDWR)


def conv_backward(side: int, kernel: int, stride: int, weight: float, planes: int = 1) -> dict[str, Any]:
    out = (side - kernel) // stride + 1
    return {
        "grad_output": repeated((1, planes, out, out)),
        "input": repeated((1, planes, side, side)),
        "weight": repeated((planes, 1, kernel, kernel), weight),
        "stride": stride,
    }


def gathers_from_a_broadcast(caller: Troublemaker) -> None:
    tensors = {"grad_output": repeated((1, 1, 1 << 30), dtype="uint8"), "indices": FIRST_INDEX}
    step = {"op": "maxunpool1d_backward", "grad_output": "grad_output", "indices": "indices"}
    caller.keep_sending("/maxunpool1d_backward", [tensors], 1)
    caller.keep_sending("/pipeline", [calls.pipeline(tensors, [step] * 64, "grad_input")], 1)


def new_pipelines_of_strided_gradients(caller: Troublemaker) -> None:
    step = {"op": "depthwise_conv2d_backward", "grad_output": "grad_output", "input": "input", "weight": "weight"}
    requests = []
    for planes in range(1, 100):  # The shape changes, so that no plan is cached.
        for stride in (16, 4):
            *tensors, window = conv_backward(16, stride, stride, 1, planes).items()
            requests.append(calls.pipeline(dict(tensors), [step | dict([window])] * 64, "grad_input"))
    caller.keep_sending("/pipeline", requests)


def thousands_of_bad_tensors(caller: Troublemaker) -> None:
    steps = [{"op": "maxpool1d", "input": "0", "kernel_size": 1}]
    caller.keep_sending("/pipeline", [calls.pipeline({str(at): {} for at in range(60_000)}, steps, "output")])
    caller.keep_sending("/maxpool2d", [dict.fromkeys(map(str, range(60_000)), 0)], 1)


def huge_gradients_with_infinite_weights(caller: Troublemaker) -> None:
    caller.keep_sending("/depthwise_conv2d_backward", [conv_backward(1040, 63, 1, np.inf)])


def gradients_with_nan_or_a_large_stride(caller: Troublemaker) -> None:
    requests = [conv_backward(512, 7, 1, np.nan, planes=16), conv_backward(510, 17, 17, 1, planes=16)]
    caller.keep_sending("/depthwise_conv2d_backward", requests)


def uploads_that_trickle(caller: Troublemaker) -> None:
    for mebibytes in (256, 128, *[1] * 48):
        caller.trickle(mebibytes * MIB)


def many_small_requests_beside_stalled_large_ones(caller: Troublemaker) -> None:
    for mebibytes in (256, 128):
        caller.trickle(mebibytes * MIB)
    request = {"input": calls.sample((1, 128, 128)), "kernel_size": 3, "stride": 1, "return_indices": False}
    caller.keep_sending("/maxpool2d", [request], 24)


def slow_readers(caller: Troublemaker) -> None:
    for mebibytes in (*[8] * 13, *[200] * 3):
        request = {"input": repeated((1, 1, 1)), "indices": FIRST_INDEX, "output_size": [mebibytes * MIB // 4]}
        caller.read_slowly("/maxunpool1d", request)


def pipelines_of_odd_windows(caller: Troublemaker) -> None:
    steps = [
        {"op": "maxpool2d", "input": "x", "kernel_size": [rows, columns], "stride": [1, stride]}
        for rows in range(1, 5)
        for columns in range(2, 10)
        for stride in range(1, 5)
    ]
    tensors = {"x": repeated((1, 4, 128, 128)) | {"strides": [0, 0, 0, 1], "data": bytes(512)}}
    caller.keep_sending("/pipeline", [calls.pipeline(tensors, steps[half::2], "output") for half in (0, 1)])


def a_huge_result_then_huge_scratch(caller: Troublemaker) -> None:
    result = {"input": repeated((1, 1, 1)), "indices": FIRST_INDEX, "output_size": [700 * MIB // 4]}
    # Each of 44 copies of the one channel has its own share of the gradient, before they are summed.
    shapes = {"grad_output": (1, 44, 1 << 21), "input": (1, 1, 1 << 21), "weight": (44, 1, 1)}
    scratch = {name: repeated(shape) for name, shape in shapes.items()}
    caller.send_in_turn([("/maxunpool1d", result), ("/depthwise_conv1d_backward", scratch)])


def many_new_windows(caller: Troublemaker) -> None:
    windows = itertools.product(range(2, 10), range(5, 10))
    image = calls.sample((1, 80, 80), "uint8")
    caller.keep_sending("/maxpool2d", [{"input": image, "kernel_size": size, "stride": 1} for size in windows], 40)


def long_convolutions(caller: Troublemaker) -> None:
    request = {"input": repeated((1, 1, 1400, 1400)), "weight": repeated((1, 1, 61, 61))}
    caller.keep_sending("/depthwise_conv2d", [request], 4)


TROUBLES = [
    gathers_from_a_broadcast,
    new_pipelines_of_strided_gradients,
    thousands_of_bad_tensors,
    huge_gradients_with_infinite_weights,
    gradients_with_nan_or_a_large_stride,
    uploads_that_trickle,
    many_small_requests_beside_stalled_large_ones,
    slow_readers,
    pipelines_of_odd_windows,
    a_huge_result_then_huge_scratch,
    many_new_windows,
    long_convolutions,
]


def withstands(server: Server, trouble: Callable[[Troublemaker], None]) -> bool:
    new_window = {"input": calls.sample((1, 32, 56, 56)), "weight": calls.sample((32, 1, 7, 7)), "padding": 3}
    replies = []
    with Troublemaker(server.url) as caller:
        trouble(caller)
        with probing(server.url) as waits:
            caller.may_start.set()
            time.sleep(0.5)
            large = wall_seconds(
                lambda: replies.append(calls.send(f"{server.url}/maxpool2d", TWO_MEGABYTES, calls.MSGPACK))
            )
            compiling = wall_seconds(lambda: replies.append(calls.post(f"{server.url}/depthwise_conv2d", new_window)))
            time.sleep(TROUBLE_SECONDS)
    stopping, peak = seconds_until_idle(server), memory(server, "VmHWM")
    served = [reply.status_code for reply in replies] == [200, 200]
    seconds = [f"{figure:.3f}" for figure in (max(waits.health), max(waits.small), large, compiling, stopping)]
    name, statuses = trouble.__name__.replace("_", " "), ", ".join(map(str, sorted(caller.statuses)))
    print(table_row([name, statuses, *seconds, f"{peak / 1e6:.0f}", *([] if served else ["NOT SERVED"])]), flush=True)
    return served and waits.worst < MOST_PROBE_SECONDS and stopping < MOST_STOP_SECONDS and peak < MOST_RESIDENT_BYTES


def serves_beside_idle_shared_memory() -> bool:
    """Between them, the clients want more regions than the server allows."""
    image = calls.sample((1, 64, 64))
    with running_server("--allow-shared-memory") as server, contextlib.ExitStack() as stack:
        clients = [stack.enter_context(Client(server.url, shared_memory=True)) for _ in range(70)]
        served = sum(np.array_equal(client.max_pool2d(image, 1), image) for client in clients)
    print(f"\nShared-memory clients served, each beside all those before it: {served} of {len(clients)}")
    return served == len(clients)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", help="troubles whose name holds this text")
    options = parser.parse_args()
    columns = ["worst probe", "worst small request", "2 MB request", "a new window", "idle after leaving"]
    print_header("Seconds, beside one caller", ["that caller sends", "and gets", *columns, "peak MB"])
    passed = []
    for trouble in TROUBLES:
        if options.only in trouble.__name__:
            with running_server() as server:
                passed.append(withstands(server, trouble))
    if options.only in serves_beside_idle_shared_memory.__name__:
        passed.append(serves_beside_idle_shared_memory())
    sys.exit(not (passed and all(passed)))
