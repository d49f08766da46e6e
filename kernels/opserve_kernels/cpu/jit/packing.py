"""This module passes nested sizes and strides to a kernel, which sees the same nest with run-time values in it."""

import ctypes
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from opserve_core.arrays.specs import Array
from opserve_kernels.runtime.buffers import CACHE_LINE

from .code import I64, Code, Value

Nest = TypeVar("Nest")

_DATA_OFFSET = object.__basicsize__  # In NumPy's ABI, the pointer to the data follows the object's header.
_word_at = ctypes.c_size_t.from_address


def _map(nest: Any, leaf: Callable[[Any], Any]) -> Any:
    if type(nest) is tuple:
        return tuple(_map(item, leaf) for item in nest)
    items = vars(nest).values() if dataclasses.is_dataclass(nest) else nest if isinstance(nest, tuple) else None
    return leaf(nest) if items is None else type(nest)(*(_map(item, leaf) for item in items))


def address_of(array: Array) -> int:
    """Return the address of a NumPy array's first element. `array.ctypes.data` takes as long as a small kernel does."""
    return _word_at(id(array) + _DATA_OFFSET).value


def aligned_address_of(memory: Array) -> int:
    """Return the address of an array's first whole cache line."""
    return -(-address_of(memory) // CACHE_LINE) * CACHE_LINE


class Packed:
    def __init__(self, nest: object) -> None:
        flat: list[int] = []
        _map(nest, flat.append)
        self._array = np.array(flat, np.int64)
        self.address = address_of(self._array)


def unpack(code: Code, address: Value, template: Nest) -> Nest:
    offsets = itertools.count(0, 8)
    nest: Nest = _map(template, lambda _: code.load(address + next(offsets), I64))
    return nest
