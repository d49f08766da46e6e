"""This module times rivals side by side, and prints the result."""

import math
import os
import platform
import re
import statistics
import time
import timeit
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

LEAST_SECONDS = 1e-3  # A shorter call is timed several times in a row.


def wall_seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def in_repeats(seconds_each: float) -> Callable[[Callable[[], object]], float]:
    """Return a timer like `wall_seconds`, for calls of about this length."""
    repeats = math.ceil(LEAST_SECONDS / seconds_each)
    return lambda call: timeit.timeit(call, number=repeats) / repeats


def interleaved(
    calls: Mapping[str, Callable[[], object]],
    rounds: int = 11,
    measure: Callable[[Callable[[], object]], float] = wall_seconds,
) -> dict[str, float]:
    """Return the median seconds of each call. They take turns, so that a noisy moment falls on all alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 2):
        for name, call in calls.items():
            times[name].append(measure(call))
    return {name: statistics.median(seconds[2:]) for name, seconds in times.items()}


def table_row(cells: Iterable[object]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def print_header(title: str, columns: Sequence[str]) -> None:
    print(f"\n### {title}\n\n{table_row(columns)}\n{table_row(['---'] * len(columns))}", flush=True)


def summary(ratios: Sequence[float]) -> str:
    return f"geometric mean {statistics.geometric_mean(ratios):.2f}x, lowest {min(ratios):.2f}x, {len(ratios)} cases"


def processor() -> str:
    """Return the processor's name, and the instruction set that kernels use."""
    path = Path("/proc/cpuinfo")
    info = path.read_text() if path.exists() else ""
    named = re.search(r"model name\s*: (.*)", info)
    name = named[1] if named else platform.machine()
    if target := os.environ.get("OPSERVE_CPU_TARGET"):
        return f"{name}, held to {target}"
    return name + (", with AVX-512" if "avx512bw" in info else ", with AVX2" if "avx2" in info else "")


def print_peers_not_held(names: str) -> None:
    if os.environ.get("OPSERVE_CPU_TARGET"):
        print(f"No setting holds these to an instruction set: {names}")
