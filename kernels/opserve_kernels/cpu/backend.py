"""The tuned CPU back end."""

from typing import Any

from ..compiler import KernelCache
from ..numpy_backend import NumpyBackend


class NumbaBackend(NumpyBackend):
    def __init__(self, *, background: bool = False, max_tiles: int = 1024) -> None:
        self.kernels: KernelCache[Any, Any] = KernelCache(lambda variant: variant, max_tiles)

    def warm(self) -> None:
        """Compile the commonest float32 kernels now."""
