"""This benchmark sends mixed requests for a long time, checks every reply, and watches the server's memory.

python -m benchmarks.soak [--minutes 10] [--clients 6] [flags of `opserve serve`]

It starts its own server, and fails on a wrong reply, on memory that grows, or if it has missed a route of the OpenAPI
document. It needs Linux, for /proc.
"""

import argparse
import collections
import itertools
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.flood import LargeRequest, pooling, shrinking
from harness import calls, oracle
from harness.cases import CASES, DTYPES
from harness.probe import memory
from harness.server import running_server, wait_until
from opserve_core import wire

MOST_GROWTH = 1.1
# This gives, for each route that takes no body, something that its reply must hold.
STATUS_ROUTES = {
    "/health": '"ok"',
    "/health/live": '"ok"',
    "/health/ready": '"ok"',
    "/devices": '"cpu"',
    "/limits": '"max_body_bytes"',
    "/operators": '"maxpool2d"',
    "/metrics": "opserve_inflight_bytes",
}


class Client:
    """Each method sends one kind of request in its turn, and raises if the reply is wrong."""

    def __init__(self, url: str, large: list[LargeRequest], seed: int) -> None:
        self._url, self._large, self._random = url, large, random.Random(seed)
        self.used_routes: set[tuple[str, str]] = set()
        # The operators are taken in turn, so that even a short run reaches them all.
        self._operators = itertools.cycle(self._random.sample(list(CASES), len(CASES)))

    def _call(self, route: str, request: dict, forms: tuple[str, ...] = calls.FORMS) -> dict:
        self.used_routes.add(("post", f"/{route}"))
        return calls.call(f"{self._url}/{route}", request, self._random.choice(forms))

    def status(self) -> None:
        for route, text in STATUS_ROUTES.items():
            self.used_routes.add(("get", route))
            assert text in calls.http_client.get(self._url + route).raise_for_status().text

    def any_operator(self) -> None:
        operator = next(self._operators)
        request, expected = CASES[operator]
        reply = self._call(operator, request | {"output_layout": self._random.choice(["row_major", "channels_last"])})
        assert all(np.array_equal(reply[name], want) for name, want in expected.items())
        headers = {
            name: calls.header(x.shape, x.dtype.name) for name, x in request.items() if isinstance(x, np.ndarray)
        }
        reply = self._call(f"{operator}/shape", request | headers)
        assert all(tuple(reply[name]["shape"]) == want.shape for name, want in expected.items())

    def new_window(self) -> None:
        """Send shapes and windows that keep the plan cache turning over and ask for ever more kernels."""
        between = self._random.randint
        x = calls.sample((1, 2, between(5, 60), between(5, 60)), self._random.choice(DTYPES), between(0, 10**9))
        kernel, stride = between(1, 5), between(1, 3)
        reply = self._call("maxpool2d", {"input": x, "kernel_size": kernel, "stride": stride})
        output, indices = oracle.max_pool(x, [(kernel, stride, 1, 0, 0)] * 2)
        assert np.array_equal(reply["output"], output) and np.array_equal(reply["indices"], indices)

    def pipeline(self) -> None:
        """Send pipelines of many sizes, which keeps the buffer pool turning over."""
        x = calls.sample((self._random.randint(1, 40), 256, 256), seed=self._random.randint(0, 10**9))
        steps = [
            {"name": "a", "op": "maxpool2d", "input": "x", "kernel_size": 2},
            {"name": "b", "op": "maxpool2d", "input": "a.output", "kernel_size": 2},
        ]
        reply = self._call("pipeline", {"tensors": {"x": x}, "steps": steps, "outputs": ["b.output"]}, ("msgpack",))
        assert np.array_equal(reply["outputs"]["b.output"], x.reshape(-1, 64, 4, 64, 4).max((2, 4)))

    def large(self) -> None:
        assert self._random.choice(self._large).outcome() == "200"

    def refusal(self) -> None:
        x = np.zeros((self._random.randint(1, 8), 256, 256), np.float32)
        request = {"input": x, "indices": np.full(x.shape, -1, np.int32), "kernel_size": 2}
        calls.assert_invalid(calls.post(f"{self._url}/maxunpool2d", request), "indices")

    def hang_up(self) -> None:
        body = self._large[0].body
        sent = memoryview(body)[: self._random.choice([len(body) // 2, len(body)])]
        with calls.connection(self._url, calls.head("/maxpool2d", len(body))) as peer:
            peer.sendall(sent)

    def run(self, end: float) -> collections.Counter[str]:
        weights = {
            self.any_operator: 40,
            self.new_window: 40,
            self.pipeline: 8,
            self.large: 4,
            self.refusal: 4,
            self.status: 2,
            self.hang_up: 2,
        }
        counts = collections.Counter[str]()
        while time.monotonic() < end:
            [kind] = self._random.choices(list(weights), list(weights.values()))
            kind()
            counts[kind.__name__] += 1
        return counts


def soak(minutes: float, clients: int, flags: list[str]) -> bool:
    with running_server(*flags) as server, ThreadPoolExecutor(clients) as pool:
        large = [pooling(server, 16, wire.MSGPACK), pooling(server, 4, wire.JSON), pooling(server, 4, calls.NPY)]
        large.append(shrinking(server, calls.PNG))
        end = time.monotonic() + 60 * minutes
        callers = [Client(server.url, large, seed) for seed in range(clients)]
        runs = [pool.submit(caller.run, end) for caller in callers]
        samples = []
        while not all(run.done() for run in runs):
            resident = memory(server, "VmRSS") / 1e6
            pooled = calls.metric(server.url, "opserve_device_memory_bytes", device="cpu") / 1e6
            samples.append((resident, resident - pooled, calls.metric(server.url, "opserve_kernel_compiles_total")))
            time.sleep(min(1, minutes))
        counts = sum((run.result() for run in runs), collections.Counter[str]())
        wait_until(lambda: calls.held(server.url) == 0)
        errors = [entry for entry in server.log_entries() if entry["level"] in ("error", "critical")]
        paths = calls.http_client.get(f"{server.url}/openapi.json").json()["paths"]
    routes = {(method, path) for path, methods in paths.items() for method in methods}
    missed = sorted(routes.difference(*(caller.used_routes for caller in callers)))
    print(f"{len(routes)} routes; missed: {missed or 0}")
    print(f"{counts.total()} turns, all answered rightly: {dict(counts)}; errors in the log: {errors or 0}")
    # Tensor buffers come and go with the load, within their bound. A leak would show in what is left, or in both.
    total, rest, kernels = np.transpose([np.median(part, 0) for part in np.array_split(samples, 5)])
    print(f"median resident MB in each fifth of the run: {total.round().tolist()}")
    print(f"the same without the buffer pool: {rest.round().tolist()}")
    print(f"kernels compiled so far: {kernels.round().tolist()}")
    is_level = rest[-1] <= MOST_GROWTH * rest[2] and total[-1] <= MOST_GROWTH * total[:-1].max()
    return is_level and not errors and not missed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=6)
    options, server_flags = parser.parse_known_args()
    sys.exit(not soak(options.minutes, options.clients, server_flags))
