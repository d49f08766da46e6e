"""A bounded store of compiled kernels, filled in the caller's thread or by one background thread."""

import atexit
import logging
import queue
import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Variant = TypeVar("Variant", bound=Hashable)
Kernel = TypeVar("Kernel")

log = logging.getLogger(__name__)


class KernelCache(Generic[Variant, Kernel]):
    """Compiled code is never freed, so at most `max_tiles` specialised variants are ever built.

    General variants do not depend on the window. They are few by construction, and not counted.
    """

    def __init__(self, build: Callable[[Variant], Kernel], max_tiles: int) -> None:
        self._build = build
        self._max_tiles = max_tiles
        self._kernels: dict[Variant, Kernel] = {}
        self._tiles: set[Variant] = set()
        self._asked: set[Variant] = set()
        self._waiting: queue.Queue[Variant] = queue.Queue()
        self._lock = threading.Lock()
        self._building = threading.Lock()

    @property
    def compiled(self) -> int:
        return len(self._kernels)

    def has(self, variant: Variant) -> bool:
        return variant in self._kernels

    def choose(self, tile: Variant | None, general: Variant, *, wait: bool) -> Kernel | None:
        """The tile's kernel, or the general one if there is no tile or no room for it.

        Without `wait`, a missing kernel is queued, and the general one stands in if it is ready; else None.
        """
        if tile in self._kernels:
            return self._kernels[tile]
        wanted = tile if tile is not None and self._admit(tile) else general
        if wait:
            return self._compile(wanted)
        self._ask(wanted)
        return self._kernels.get(general)

    def join(self) -> None:
        """Wait until nothing is queued or compiling in the background."""
        self._waiting.join()

    def _admit(self, tile: Variant) -> bool:
        with self._lock:
            if len(self._tiles) < self._max_tiles:
                self._tiles.add(tile)
            return tile in self._tiles

    def _compile(self, variant: Variant) -> Kernel:
        if variant not in self._kernels:
            with self._building:
                if variant not in self._kernels:
                    self._kernels[variant] = self._build(variant)
        return self._kernels[variant]

    def _ask(self, variant: Variant) -> None:
        with self._lock:
            if variant in self._asked:
                return
            if not self._asked:
                threading.Thread(target=self._work, name="opserve-compiler", daemon=True).start()
                # A compiler that is still running while the interpreter shuts down can crash it.
                atexit.register(self._building.acquire)
            self._asked.add(variant)
        self._waiting.put(variant)

    def _work(self) -> None:
        while True:
            variant = self._waiting.get()
            try:
                self._compile(variant)
            except Exception:
                log.exception("could not compile %s; a slower kernel goes on answering", variant)
            finally:
                self._waiting.task_done()
