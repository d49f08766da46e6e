"""A cache that is bounded in bytes, for any number of threads."""

import operator
from collections.abc import Hashable
from typing import Generic, TypeVar

from cachetools import LRUCache

from .forks import bookkeeping

Entry = TypeVar("Entry")


class SizedCache(Generic[Entry]):
    """The least recently used entries make way."""

    def __init__(self, most_bytes: int) -> None:
        self._entries: LRUCache[Hashable, tuple[Entry, int]] = LRUCache(most_bytes, operator.itemgetter(1))

    def get(self, key: Hashable) -> Entry | None:
        with bookkeeping:
            try:
                return self._entries[key][0]
            except KeyError:
                return None

    def put(self, key: Hashable, entry: Entry, nbytes: int) -> None:
        """`nbytes` is what the key and the entry hold. One that would push out many others is not kept."""
        if nbytes <= self._entries.maxsize // 8:
            with bookkeeping:
                self._entries[key] = entry, nbytes

    def clear(self) -> None:
        with bookkeeping:
            self._entries.clear()
