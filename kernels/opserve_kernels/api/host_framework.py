"""This module runs plans inside a host framework's model: on its threads, or on its CUDA stream.

The SDK's PyTorch layers reach it as `opserve_kernels._host_framework`, because the SDK does not import the kernels.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from types import SimpleNamespace

from opserve_core.arrays.specs import Array
from opserve_kernels.cuda.library import cupy_for
from opserve_kernels.runtime.forks import compiling
from opserve_kernels.runtime.threads import Team, borrowed_team

from .plans import Plan, cached_plans
from .plans import remember as remember

_is_forked = False  # In a forked child, OpenMP would wait for ever for the parent's threads.


def _note_fork() -> None:
    global _is_forked
    _is_forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def openmp_team(library_path: str, count_threads: Callable[[], int]) -> Team | None:
    """Return the OpenMP threads of a loaded library, or None if it has no OpenMP."""
    with compiling, contextlib.suppress(AttributeError):
        from opserve_kernels.cpu.openmp import OpenMpTeam  # on demand, as LLVM is slow to load

        return OpenMpTeam(library_path, count_threads)
    return None


remembered = cached_plans.get


def run_on_team(team: Team | None, plan: Plan, arrays: dict[str, Array]) -> None:
    """Run a plan on the team's threads. `arrays` has its inputs and outputs, which are known to fit it."""
    token = borrowed_team.set(None if _is_forked else team)
    try:
        plan._program.run(arrays)
    finally:
        borrowed_team.reset(token)


@contextlib.contextmanager
def on_cuda_stream(device_index: int, handle: int) -> Iterator[None]:
    cuda = cupy_for(device_index).cuda
    stream = SimpleNamespace(__cuda_stream__=lambda: (0, handle))  # version 0 of the CUDA stream protocol
    with cuda.Device(device_index), cuda.Stream.from_external(stream):
        yield
