"""A problem planned for the CPU kernels."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from ..buffers import BufferPool
from ..tensors import Array
from .code import Kernel
from .indexed_kernels import IndexedVariant
from .sweep import Variant

AnyVariant: TypeAlias = Variant | IndexedVariant


class Routine(NamedTuple):
    needs: Sequence[tuple[AnyVariant | None, AnyVariant]]  # for each kernel: the best variant, and its fallback
    run: Callable[[Sequence[Kernel], Mapping[str, Array], BufferPool], None]
    scratch_bytes: int = 0
