"""Compiled kernels: which are kept, and when the others are freed."""

import collections
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from cachetools import LRUCache

from .forks import bookkeeping, compiling

DEFAULT_MAX_KERNELS = 512
# Below this many taps a general kernel is done in microseconds, so no kernel is compiled for the window.
LEAST_TAPS_TO_SPECIALISE = 1 << 15


class Variant(Protocol):
    """All that is compiled into one kernel. It can be hashed."""

    @property
    def is_general(self) -> bool:
        """Whether it is one of the fixed few that take any window."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """Its code stays in memory for as long as anybody holds this object, so hold it during a call."""

    function: Callable[..., Any]
    free: Callable[[], None]


class KernelCache:
    """Keeps every general kernel, and the `max_kernels` others that were used last."""

    def __init__(
        self, build: Callable[[Any], Kernel], max_kernels: int, least_taps: int = LEAST_TAPS_TO_SPECIALISE
    ) -> None:
        self.compiled = 0  # ever, freed ones too
        self._build, self._least_taps = build, least_taps
        self._general: dict[Variant, Kernel] = {}
        self._recent: LRUCache[Variant, Kernel] = LRUCache(max_kernels)
        self._in_memory: weakref.WeakValueDictionary[Variant, Kernel] = weakref.WeakValueDictionary()
        self._to_free: collections.deque[Callable[[], None]] = collections.deque()

    def __len__(self) -> int:
        return len(self._in_memory)

    def specialises(self, taps: int) -> bool:
        """Whether a problem gets kernels of its own. What is compiled has no say, so a result's bits never vary."""
        return self._recent.maxsize > 0 and taps >= self._least_taps

    def find(self, variant: Variant) -> Kernel | None:
        with bookkeeping:
            try:
                return self._recent[variant]
            except KeyError:
                return self._in_memory.get(variant)

    def get(self, variant: Variant) -> Kernel:
        """The kernel, compiled now if need be."""
        return self.find(variant) or self._compile(variant)

    def _compile(self, variant: Variant) -> Kernel:
        with compiling:
            if kernel := self.find(variant):
                return kernel
            kernel = self._build(variant)
            # Freeing waits for the compiler, so the thread that lets go of a kernel leaves that to this one.
            weakref.finalize(kernel, self._to_free.append, kernel.free).atexit = False
            with bookkeeping:
                (self._general if variant.is_general else self._recent)[variant] = self._in_memory[variant] = kernel
                self.compiled += 1
            while self._to_free:
                self._to_free.popleft()()
            return kernel
