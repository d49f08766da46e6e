"""What an algorithm gives for a problem."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from opserve_core.arrays.specs import Array
from opserve_kernels.runtime.buffers import BufferPool

from ..jit.compiler import BoundKernel


class Blueprint(NamedTuple):
    """One kernel: the function that emits it, and what is compiled in."""

    writer: Callable[..., Any]
    variant: Any
    is_general: bool = False  # it is one of the fixed few that take any window
    is_tidy: bool = False

    def __repr__(self) -> str:
        return f"{self.writer.__name__}({self.variant!r})"

    def write(self, *arguments: Any) -> Any:
        return self.writer(self.variant, *arguments)


class Schedule(NamedTuple):
    blueprints: Sequence[Blueprint]  # of each pass's kernel, in the order that `run` takes them
    run: Callable[[Sequence[BoundKernel], Mapping[str, Array], BufferPool], None]
    cost: float  # about its nanoseconds on one thread; see `costs.py`
    scratch_bytes: int = 0
