"""A problem planned for the CPU kernels."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..tensors import Array
from .code import Kernel
from .indexed_kernels import IndexedVariant
from .sweep import Variant


class Routine(NamedTuple):
    needs: Sequence[tuple[Variant | None, Variant | IndexedVariant]]  # each kernel's tile and general variant
    run: Callable[[Sequence[Kernel], Mapping[str, Array]], None]
    scratch_bytes: int = 0
