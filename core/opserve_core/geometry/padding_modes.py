"""This module says what padding holds."""

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

from opserve_core.errors import ArgumentError, shown

from .windows import Axis


class PaddingMode(enum.IntEnum):
    """A padding mode says what padding holds.

    The examples pad `a b c` by two on the left, and wider padding goes on as that of `numpy.pad` does.
    """

    NONE = 0  # It holds no cells: pooling leaves it out, and a convolution multiplies by zeros.
    ZEROS = 1  # 0 0 | a b c, as cells that count. A convolution has NONE instead
    REFLECT = 2  # c b | a b c
    REPLICATE = 3  # a a | a b c
    CIRCULAR = 4  # b c | a b c
    SYMMETRIC = 5  # b a | a b c

    def copied_cell(self, position: Any, size: int) -> Any:
        """Return the cell that each position along an axis holds. One that holds none stays in the padding."""
        if self in (PaddingMode.REFLECT, PaddingMode.SYMMETRIC):
            repeats_edge = self is PaddingMode.SYMMETRIC
            period = max(1, 2 * (size - 1 + repeats_edge))
            return np.minimum(position % period, period - repeats_edge - position % period)
        if self is PaddingMode.REPLICATE:
            return np.clip(position, 0, size - 1)
        return position % size if self is PaddingMode.CIRCULAR else position

    def copies_once(self, axes: Sequence[Axis]) -> bool:
        """Return whether no side's padding goes round the input, or turns, a second time."""
        if self in (PaddingMode.NONE, PaddingMode.ZEROS, PaddingMode.REPLICATE):
            return True
        return all(max(axis.before, axis.after) <= axis.size - (self is PaddingMode.REFLECT) for axis in axes)

    def if_padded(self, axes: Sequence[Axis]) -> "PaddingMode":
        return self if any(axis.before or axis.after for axis in axes) else PaddingMode.NONE


MODE_NAMES = [mode.name.lower() for mode in PaddingMode if mode]
_OTHER_NAMES = {
    "constant": "zeros",
    "mirror": "reflect",
    "nearest": "replicate",
    "edge": "replicate",
    "wrap": "circular",
}


def padding_mode_named(name: object) -> PaddingMode:
    if name is None:
        return PaddingMode.NONE
    if isinstance(name, str) and name.lower() in MODE_NAMES:
        return PaddingMode[name.upper()]
    ours = _OTHER_NAMES.get(name.lower()) if isinstance(name, str) else None
    advice = f"here that is called {ours}" if ours else f"use {', '.join(MODE_NAMES)}"
    raise ArgumentError(f"padding_mode {shown(name)} is unknown; {advice}", "padding_mode")
