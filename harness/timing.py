"""Timing rivals side by side, and printing the result."""

import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path


def wall_seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def interleaved(
    calls: Mapping[str, Callable[[], object]],
    rounds: int = 11,
    measure: Callable[[Callable[[], object]], float] = wall_seconds,
) -> dict[str, float]:
    """Median seconds of each call. They take turns, so that a noisy moment falls on all alike."""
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
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.machine()
