"""Running inside a framework's model: on its threads, or on its CUDA stream. The SDK's layers use this."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from .cpu.threads import Team, borrowed_team
from .cuda.library import cupy_for
from .forks import compiling

_IMPORTING_PROCESS = os.getpid()


def openmp_team(library_path: str, count_threads: Callable[[], int]) -> Team | None:
    """None if the library has no OpenMP."""
    with compiling, contextlib.suppress(AttributeError):
        from .cpu.openmp import OpenMpTeam  # on demand, as LLVM is slow to load

        return OpenMpTeam(library_path, count_threads)
    return None


def call_on_team(team: Team | None, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    is_forked = os.getpid() != _IMPORTING_PROCESS  # OpenMP would wait for ever for its parent's threads
    token = borrowed_team.set(None if is_forked else team)
    try:
        return function(**arguments)
    finally:
        borrowed_team.reset(token)


@contextlib.contextmanager
def on_cuda_stream(device_index: int, handle: int) -> Iterator[None]:
    cuda = cupy_for(device_index).cuda
    stream = SimpleNamespace(__cuda_stream__=lambda: (0, handle))  # version 0 of the CUDA stream protocol
    with cuda.Device(device_index), cuda.Stream.from_external(stream):
        yield
