"""This module counts the CPUs that this process may really use.

Libraries that count them read only the root control group, and so miss the quota of a systemd unit.
"""

import contextlib
import math
import os
from pathlib import Path


def _quotas(cgroups: Path, membership: Path) -> list[float]:
    """Return the CPU quotas of this process's control group and those above it, in either cgroup version."""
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
            with contextlib.suppress(OSError, ValueError):  # The file may be missing, or say "max".
                quota, period = " ".join((group / name).read_text() for name in files).split()
                quotas.append(int(quota) / int(period))
    return [quota for quota in quotas if quota > 0]


def available_cpus(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cpus, *map(math.ceil, _quotas(cgroups, membership))])
