"""This module decides which compiled kernels stay in memory, and when the others are freed."""

import collections
import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from .forks import bookkeeping, compiling

DEFAULT_MAX_KERNELS = 512
# Below this many taps a general kernel is done in microseconds, so no kernel is compiled for the window.
LEAST_TAPS_TO_SPECIALISE = 1 << 15

_uses = itertools.count()


class Variant(Protocol):
    """A variant is all that is compiled into one kernel. It can be hashed."""

    @property
    def is_general(self) -> bool:
        """Return whether it is one of the few general kernels, which take any window."""


@dataclass(eq=False)
class Kernel:
    """A kernel's code stays in memory for as long as anybody holds this object, so hold it during a call."""

    function: Callable[..., Any]
    free: Callable[[], None]
    last_used: int = 0  # It is a counter's value, so that using a kernel takes no lock.


class KernelCache:
    """This cache keeps every general kernel, and the `max_kernels` others that were used last."""

    def __init__(
        self, build: Callable[[Any], Kernel], max_kernels: int, least_taps: int = LEAST_TAPS_TO_SPECIALISE
    ) -> None:
        self.compiled = 0  # It counts freed kernels too.
        self._build, self._max_kernels, self._least_taps = build, max_kernels, least_taps
        self._general: dict[Variant, Kernel] = {}
        self._recent: dict[Variant, Kernel] = {}
        self._in_memory: weakref.WeakValueDictionary[Variant, Kernel] = weakref.WeakValueDictionary()
        self._to_free: collections.deque[Callable[[], None]] = collections.deque()

    def __len__(self) -> int:
        return len(self._in_memory)

    def specialises(self, taps: int) -> bool:
        """Return whether a problem gets its own kernels. It ignores what is cached, so a result's bits never vary."""
        return self._max_kernels > 0 and taps >= self._least_taps

    def find(self, variant: Variant) -> Kernel | None:
        with bookkeeping:
            kernel = self._in_memory.get(variant)
        if kernel:
            kernel.last_used = next(_uses)
        return kernel

    def get(self, variant: Variant) -> Kernel:
        """Return the kernel, and compile it first if it is not in memory."""
        return self.find(variant) or self._compile(variant)

    def _compile(self, variant: Variant) -> Kernel:
        with compiling:
            if kernel := self.find(variant):
                return kernel
            kernel = self._build(variant)
            # Freeing waits for the compiler, so the thread that lets go of a kernel leaves that to this one.
            weakref.finalize(kernel, self._to_free.append, kernel.free).atexit = False
            kernel.last_used = next(_uses)
            with bookkeeping:
                (self._general if variant.is_general else self._recent)[variant] = self._in_memory[variant] = kernel
                self.compiled += 1
                if len(self._recent) > self._max_kernels:
                    del self._recent[min(self._recent.items(), key=lambda kept: kept[1].last_used)[0]]
            while self._to_free:
                self._to_free.popleft()()
            return kernel


class KernelGroup:
    """A group holds weak references to a program's kernels, since looking a variant up takes microseconds."""

    def __init__(self, cache: KernelCache, variants: Sequence[Variant]) -> None:
        self._cache, self._variants = cache, variants
        self._remembered: list[Callable[[], Kernel | None]] = [lambda: None]

    def find(self) -> list[Kernel] | None:
        """Return the kernels that it last had, if all are still in memory."""
        kernels = []
        for remembered in self._remembered:
            if (kernel := remembered()) is None:
                return None
            kernel.last_used = next(_uses)
            kernels.append(kernel)
        return kernels

    def remember(self, kernels: list[Kernel]) -> list[Kernel]:
        self._remembered = list(map(weakref.ref, kernels))
        return kernels

    def get(self) -> list[Kernel]:
        return self.find() or self.remember(list(map(self._cache.get, self._variants)))
