"""This module says what an algorithm gives for a problem."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from opserve_core.arrays.specs import Array
from opserve_kernels.runtime.buffers import BufferPool

from ..jit.compiler import BoundKernel


class Blueprint(NamedTuple):
    """A blueprint describes one kernel: the function that emits it, and what is compiled in."""

    writer: Callable[..., Any]
    variant: Any
    is_general: bool = False  # It is one of the fixed few that take any window.
    is_tidy: bool = False

    def __repr__(self) -> str:
        return f"{self.writer.__name__}({self.variant!r})"

    def write(self, *arguments: Any) -> Any:
        return self.writer(self.variant, *arguments)


class Schedule(NamedTuple):
    blueprints: Sequence[Blueprint]  # Each pass has one, in the order that `run` takes their kernels.
    run: Callable[[Sequence[BoundKernel], Mapping[str, Array], BufferPool], None]
    cost: float  # This is about its nanoseconds on one thread; see `costs.py`.
    scratch_bytes: int = 0
