"""This module measures what a server's other callers see while it is under load."""

import re
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event

import psutil

from harness.calls import assert_serves, http_client
from harness.server import Server

PAUSE_SECONDS = 0.02
IDLE_SHARE = 0.3  # This is a share of one core.


@dataclass
class Waits:
    health: list[float] = field(default_factory=list)
    small: list[float] = field(default_factory=list)

    @property
    def worst(self) -> float:
        return max(self.health + self.small)


@contextmanager
def probing(url: str) -> Iterator[Waits]:
    """Meanwhile, time a health probe on a new connection and a 4 x 4 pooling, in turn. Either failing raises."""
    waits, finished = Waits(), Event()

    def probe() -> None:
        while True:
            started = time.perf_counter()
            http_client.get(f"{url}/health/live", headers={"connection": "close"}).raise_for_status()
            between = time.perf_counter()
            assert_serves(url)
            waits.health.append(between - started)
            waits.small.append(time.perf_counter() - between)
            if finished.wait(PAUSE_SECONDS):
                return

    assert_serves(url)
    with ThreadPoolExecutor(1) as thread:
        prober = thread.submit(probe)
        try:
            yield waits
        finally:
            finished.set()
        prober.result()


def seconds_until_idle(server: Server) -> float:
    process, started = psutil.Process(server.process.pid), time.perf_counter()
    while True:
        waited = time.perf_counter() - started
        if process.cpu_percent(0.1) < 100 * IDLE_SHARE:
            return waited


def memory(server: Server, field: str) -> int:
    """Return a process's resident bytes: VmRSS now, or VmHWM at their peak."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[0])
