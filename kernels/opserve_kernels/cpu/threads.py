"""One pool of threads for all CPU kernels, sized to the CPUs that this process may really use."""

import contextlib
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..errors import ArgumentError, shown

MAX_THREADS = 1024
# Waking a thread costs about as much as a kernel takes for this many bytes.
MIN_BYTES_PER_THREAD = 1 << 20
# Several pieces a thread, so that one which starts late or is preempted holds nobody up.
PIECES_PER_THREAD = 4


def _quotas(cgroups: Path, membership: Path) -> list[float]:
    """CPU quotas from this process's control group and those above it, in either cgroup version."""
    groups = {cgroups, cgroups / "cpu"}
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                own = Path(path.lstrip("/"))
                groups |= {cgroups / controllers / part for part in (own, *own.parents)}
    quotas = []
    for group in groups:
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = " ".join((group / name).read_text() for name in files).split()
                quotas.append(int(quota) / int(period))
    return [quota for quota in quotas if quota > 0]


def available_cpus(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cpus, *map(math.ceil, _quotas(cgroups, membership))])


def _new_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(max(1, _threads - 1), "opserve-cpu")


_pool: ThreadPoolExecutor
_threads = available_cpus()
_new_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_pool)


def get_num_threads() -> int:
    """How many threads one CPU call may use."""
    return _threads


def set_num_threads(count: int) -> None:
    """Set how many threads one CPU call may use. Results do not depend on it."""
    global _threads
    if isinstance(count, bool) or not hasattr(count, "__index__") or not 1 <= count <= MAX_THREADS:
        raise ArgumentError(f"set_num_threads takes an integer from 1 to {MAX_THREADS}, not {shown(count)}", "count")
    if count != _threads:
        _threads = int(count)
        _new_pool()


def run_split(task: Callable[[int, int], object], units: int, cost_bytes: int) -> None:
    """Call `task(start, stop)` over the units, on as many threads as the cost repays, the caller among them."""
    threads = min(_threads, units, cost_bytes // MIN_BYTES_PER_THREAD)
    if threads < 2:
        task(0, units)
        return
    step = -(-units // (threads * PIECES_PER_THREAD))
    starts = iter(range(0, units, step))

    def drain() -> None:
        for start in starts:
            task(start, min(start + step, units))

    helpers = [_pool.submit(drain) for _ in range(threads - 1)]
    try:
        drain()
    finally:
        # Kernels hold raw addresses, so none may outlive the call.
        errors = [helper.exception() for helper in helpers if not helper.cancel()]
    for error in filter(None, errors):
        raise error
