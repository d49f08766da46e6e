"""This module has a cache that is bounded in bytes, and that any number of threads may use."""

import operator
from collections.abc import Hashable
from typing import Generic, TypeVar

from cachetools import FIFOCache

from .forks import bookkeeping

Entry = TypeVar("Entry")


class SizedCache(Generic[Entry]):
    """This cache evicts its oldest entries first, so that reading one changes nothing and takes no lock."""

    def __init__(self, most_bytes: int) -> None:
        self._entries: FIFOCache[Hashable, tuple[Entry, int]] = FIFOCache(most_bytes, operator.itemgetter(1))

    def get(self, key: Hashable) -> Entry | None:
        try:
            return self._entries[key][0]
        except KeyError:
            return None

    def put(self, key: Hashable, entry: Entry, nbytes: int) -> None:
        """Store an entry that takes `nbytes` with its key, unless it is so large that it would evict many others."""
        if nbytes <= self._entries.maxsize // 8:
            with bookkeeping:
                self._entries[key] = entry, nbytes

    def clear(self) -> None:
        with bookkeeping:
            self._entries.clear()
