"""A problem planned for the CPU kernels."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..buffers import BufferPool
from ..kernel_cache import Variant
from ..tensors import Array
from .compiler import KernelCall


class Routine(NamedTuple):
    variants: Sequence[Variant]
    run: Callable[[Sequence[KernelCall], Mapping[str, Array], BufferPool], None]
    scratch_bytes: int = 0
