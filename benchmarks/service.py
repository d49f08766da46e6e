"""This benchmark times whole requests on loopback, with default settings. It needs Linux.

python -m benchmarks.service [SECTION ...]

The section "small" has only the 8 KB rows, and needs wrk.
"""

import argparse
import asyncio
import functools
import http.client
import json
import re
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import httpx
import msgpack
import numpy as np

from benchmarks import peers
from harness.server import running_server
from harness.timing import interleaved, print_header, processor, table_row
from opserve_client import AsyncClient, Client

SHAPES = {"8 KB": (1, 8, 16, 16), "3 MB": (1, 64, 112, 112), "51 MB": (16, 64, 112, 112)}
ROUND_TRIPS = [*((size, "msgpack") for size in SHAPES), ("3 MB", "json")]


def tensor(shape: tuple[int, ...]) -> Any:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def pool(client: Client | AsyncClient, x: Any) -> Any:
    return client.max_pool2d(x, **peers.WINDOW, return_indices=True)


def assert_equal(ours: Any, theirs: Any) -> None:
    for got, want in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def round_trips(rows: Sequence[tuple[str, Any]] = ROUND_TRIPS) -> None:
    print_header("Round trip", ["input", "format", "ms", "x the plain server", "time over a raw socket's"])
    with (
        running_server() as server,
        peers.running(peers.serve_plain) as plain_port,
        peers.running(peers.serve_socket) as socket_port,
        httpx.Client(base_url=f"http://127.0.0.1:{plain_port}", timeout=120, trust_env=False) as plain,
        socket.create_connection(("127.0.0.1", socket_port)) as raw,
    ):
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for size, encoding in rows:
            x, client = tensor(SHAPES[size]), Client(server.url, encoding=encoding, device="cpu")
            calls = {
                "ours": functools.partial(pool, client, x),
                "plain": functools.partial(peers.call_plain, plain, x, encoding == "json"),
            }
            results = calls["ours"]()
            assert_equal(results, calls["plain"]())
            reply = np.ones(sum(result.nbytes for result in results), np.uint8)
            calls["socket"] = functools.partial(peers.call_socket, raw, x, reply)
            seconds = interleaved(calls, rounds=min(2000, max(11, (200 << 20) // x.nbytes)))
            ours = seconds["ours"]
            cells = [f"{ours * 1e3:.3g}", f"{seconds['plain'] / ours:.1f}", f"{ours / seconds['socket']:.1f}"]
            print(table_row([size, "base64" if encoding == "json" else encoding, *cells]), flush=True)


def shared_memory() -> None:
    import torch

    print_header("In shared memory", ["input", "ms", "x msgpack", "x PyTorch in process"])
    with running_server("--allow-shared-memory") as server:
        for size in ("3 MB", "51 MB"):
            x = tensor(SHAPES[size])
            calls = {
                "shared": functools.partial(pool, Client(server.url, device="cpu", shared_memory=True), x),
                "msgpack": functools.partial(pool, Client(server.url, device="cpu"), x),
                "PyTorch": functools.partial(pool, torch.nn.functional, torch.from_numpy(x)),
            }
            assert_equal(calls["shared"](), calls["PyTorch"]())
            shared, *others = interleaved(calls, rounds=max(11, (200 << 20) // x.nbytes)).values()
            print(table_row([size, f"{shared * 1e3:.3g}", *(f"{other / shared:.1f}" for other in others)]), flush=True)


def requests_per_second(url: str, script: Path) -> float:
    command = ["wrk", "--threads", "1", "--connections", "16", "--duration", "3s", "--script", str(script), url]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Non-2xx" not in report and "Socket errors" not in report, report
    return float(re.findall(r"Requests/sec:\s*(\S+)", report)[0])


def small_requests() -> None:
    round_trips(ROUND_TRIPS[:1])
    x = tensor(SHAPES["8 KB"])
    body = json.dumps(peers.plain_request(x, as_text=True))
    with running_server() as server, peers.running(peers.serve_plain) as port, tempfile.TemporaryDirectory() as folder:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as plain:
            assert_equal(pool(Client(server.url, encoding="json"), x), peers.call_plain(plain, x, as_text=True))
        script = Path(folder, "post.lua")
        script.write_text(
            f'wrk.method = "POST"\nwrk.headers["Content-Type"] = "application/json"\nwrk.body = [=[{body}]=]'
        )
        urls = [f"{server.url}/maxpool2d", f"http://127.0.0.1:{port}/bare"]
        rates = [[requests_per_second(url, script) for url in urls] for _ in range(4)]
    ours, bare = map(statistics.median, zip(*rates[1:], strict=True))
    print(
        f"\n8 KB base64 requests under wrk: {ours:.0f} a second, {ours / bare:.0%} of a bare FastAPI route's {bare:.0f}"
    )


def start_and_memory() -> None:
    began = time.perf_counter()
    with running_server() as server:
        client, x = Client(server.url, device="cpu"), tensor(SHAPES["51 MB"])
        client.health()
        ready = time.perf_counter() - began
        process = Path("/proc", str(server.process.pid))

        def peak_bytes() -> int:
            return int(re.findall(r"VmHWM:\s*(\d+)", (process / "status").read_text())[0]) << 10

        (process / "clear_refs").write_text("5")  # The peak starts again from here.
        idle = peak_bytes()
        moved = x.nbytes + sum(result.nbytes for result in pool(client, x))
        print(f"\nStart to ready: {ready:.1f} s, then {idle / 1e6:.0f} MB resident")
        print(f"Peak memory over idle for one 51 MB request: {(peak_bytes() - idle) / moved:.2f}x request plus reply")


def pipeline() -> None:
    x, weight = tensor(SHAPES["51 MB"]), tensor((64, 1, 3, 3))

    def chain(ops: Any) -> Any:
        pooled, indices = ops.max_pool2d(ops.depthwise_conv2d(x, weight, padding=1), 2, return_indices=True)
        return ops.max_unpool2d(pooled, indices, 2)

    with running_server() as server, Client(server.url, device="cpu") as client:
        calls = {"one": lambda: (steps := client.pipeline()).run(chain(steps)), "three": lambda: chain(client)}
        assert_equal([calls["one"]()], [calls["three"]()])
        seconds = interleaved(calls)
    ratio = seconds["three"] / seconds["one"]
    print(f"\nConv, pool and unpool on 51 MB as a pipeline: {seconds['one'] * 1e3:.0f} ms, {ratio:.1f}x three calls")


def inference_protocol() -> None:
    """Compare /v2 with the native route. Bodies are built beforehand and replies are not parsed."""
    x = tensor(SHAPES["51 MB"])
    described = {"name": "input", "datatype": "FP32", "shape": x.shape, "parameters": {"binary_data_size": x.nbytes}}
    head = json.dumps({"inputs": [described], "parameters": peers.WINDOW | {"binary_data_output": True}}).encode()
    requests = {
        "native": ("/maxpool2d", msgpack.packb(peers.plain_request(x, False)), {"Content-Type": "application/msgpack"}),
        "v2": ("/v2/models/maxpool2d/infer", head + x.tobytes(), {"Inference-Header-Content-Length": len(head)}),
    }
    reply = bytearray(x.nbytes)
    with running_server() as server:
        connection = http.client.HTTPConnection(server.url.removeprefix("http://"))

        def post(name: str) -> int:
            connection.request("POST", *requests[name])
            return connection.getresponse().readinto(reply)

        expected = [result.tobytes() for result in pool(Client(server.url), x)]
        for name in requests:
            length = post(name)
            assert all(part in reply[:length] for part in expected), name
        seconds = interleaved({name: functools.partial(post, name) for name in requests})
    print(f"\n/v2 with binary tensors at 51 MB: {seconds['v2'] / seconds['native']:.2f}x the native route's time")


def gathering() -> None:
    small, large = tensor(SHAPES["8 KB"]), tensor((8, 64, 112, 112))

    async def in_turn(client: AsyncClient) -> None:
        for _ in range(1000):
            await pool(client, small)

    async def at_once(client: AsyncClient) -> None:
        await asyncio.gather(*(pool(client, small) for _ in range(1000)))

    async def large_at_once(client: AsyncClient) -> int:
        async def is_answered() -> bool:
            return np.array_equal((await pool(client, large))[0], expected)

        expected, _ = await pool(client, large)
        return (await asyncio.gather(*(is_answered() for _ in range(200)), return_exceptions=True)).count(True)

    def cpu_seconds(call: Callable[[], object]) -> float:
        started = time.process_time()
        call()
        return time.process_time() - started

    with running_server() as server, asyncio.Runner() as runner:
        client = AsyncClient(server.url, device="cpu")
        calls = {"in turn": lambda: runner.run(in_turn(client)), "gathered": lambda: runner.run(at_once(client))}
        seconds = interleaved(calls, 3, cpu_seconds)
        answered = runner.run(large_at_once(client))
        runner.run(client.aclose())
    ratio = seconds["gathered"] / seconds["in turn"]
    print(f"\nGathering 1,000 small calls: {ratio:.2f}x the client's CPU time for making them in turn")
    print(f"Gathering 200 calls of 26 MB: {answered} answered")


SECTIONS = {
    "round-trip": round_trips,
    "shared-memory": shared_memory,
    "small": small_requests,
    "memory": start_and_memory,
    "pipeline": pipeline,
    "v2": inference_protocol,
    "gather": gathering,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", help=f"{', '.join(SECTIONS)} (default: all)")
    sections = [SECTIONS[name] for name in parser.parse_args().sections or SECTIONS]
    print(processor())
    for section in sections:
        section()


if __name__ == "__main__":
    main()
