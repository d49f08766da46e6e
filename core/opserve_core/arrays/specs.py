"""This module describes tensors without their data: by shape, dtype and strides."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from opserve_core.errors import ArgumentError, shown

Array: TypeAlias = Any  # It is NumPy's or CuPy's.
Layout: TypeAlias = Literal["row_major", "channels_last"]


def dense_strides(shape: Sequence[int], fastest: int = -1) -> tuple[int, ...]:
    """Return row-major strides, except that axis `fastest` is innermost."""
    order = list(range(len(shape)))
    if order:
        order.append(order.pop(fastest))
    return _strides_in_order(shape, order)


def _strides_in_order(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """Return the strides with no gaps in which the axes lie in this order, from the outermost."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


@dataclass(frozen=True, init=False)
class TensorSpec:
    """A spec is a tensor's shape, dtype and strides. Strides count elements, and default to row-major."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]

    def __init__(self, shape: Sequence[int], dtype: DTypeLike = "float32", strides: Sequence[int] | None = None):
        try:
            shape = tuple(map(operator.index, shape))
            strides = dense_strides(shape) if strides is None else tuple(map(operator.index, strides))
            dtype = np.dtype(dtype)
        except TypeError as error:
            raise ArgumentError(f"a TensorSpec takes integer shape and strides, and a dtype: {error}") from None
        if min(shape, default=0) < 0:
            raise ArgumentError(f"shape {shown(shape)} has a negative length", "shape")
        if len(strides) != len(shape):
            raise ArgumentError(f"strides {shown(strides)} need one entry per axis of {shown(shape)}", "strides")
        vars(self).update(shape=shape, dtype=dtype, strides=strides)

    @classmethod
    def of(cls, array: Array) -> Self:
        """Describe a NumPy or CuPy array."""
        return cls(array.shape, array.dtype, [stride // array.itemsize for stride in array.strides])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @functools.cached_property
    def byte_strides(self) -> tuple[int, ...]:
        return tuple(stride * self.dtype.itemsize for stride in self.strides)


def live_strides(spec: TensorSpec) -> tuple[int, ...]:
    """Return the strides, with 0 for each one that is never stepped along and so may hold anything."""
    empty = 0 in spec.shape
    return tuple(0 if empty or length == 1 else stride for length, stride in zip(spec.shape, spec.strides, strict=True))


def strides_like(model: TensorSpec, shape: Sequence[int], fastest: int = -1) -> tuple[int, ...]:
    """Return strides with no gaps for `shape`, whose axes lie in the same order as those of `model`.

    An axis along which the model never steps lies where `dense_strides` would put it.
    """
    steps, usual = [abs(stride) for stride in live_strides(model)], list(range(len(shape)))
    if usual:
        usual.append(usual.pop(fastest))
    stepped = iter(sorted((axis for axis in usual if steps[axis]), key=lambda axis: -steps[axis]))
    return _strides_in_order(shape, [next(stepped) if steps[axis] else axis for axis in usual])


def reach(spec: TensorSpec) -> tuple[int, int]:
    """Return the lowest and highest element offsets that a non-empty tensor touches."""
    ends = [(length - 1) * stride for length, stride in zip(spec.shape, spec.strides, strict=True)]
    return sum(end for end in ends if end < 0), sum(end for end in ends if end > 0)


def as_volume(shape: Sequence[int], dtype: DTypeLike, strides: Sequence[int]) -> TensorSpec:
    """Return a volume, which is a tensor over `(N, C, D, H, W)` in which every axis of length 1 has stride 0."""
    return TensorSpec(shape, dtype, live_strides(TensorSpec(shape, dtype, strides)))


def dense_volume(shape: Sequence[int], dtype: DTypeLike, channels_last: bool) -> TensorSpec:
    """Return a volume with no gaps."""
    return as_volume(shape, dtype, dense_strides(shape, 1 if channels_last else -1))


def is_channels_last(volume: TensorSpec) -> bool:
    """Return whether neighbouring channels lie closer together than neighbours on any spatial axis."""
    _, channel, *spatial = map(abs, volume.strides)
    return 0 < channel < min((stride for stride in spatial if stride), default=0)
