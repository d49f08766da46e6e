"""A problem planned for the CPU kernels."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from opserve_core.tensors import Array
from opserve_kernels.runtime.buffers import BufferPool
from opserve_kernels.runtime.kernel_cache import Variant

from ..jit.compiler import BoundKernel


class Passes(NamedTuple):
    variants: Sequence[Variant]  # of each pass's kernel, in the order that `run` takes them
    run: Callable[[Sequence[BoundKernel], Mapping[str, Array], BufferPool], None]
    scratch_bytes: int = 0
    taps: int | None = None  # if it takes fewer than the problem's
