"""What a convolution's padding holds: zeros, or copies of the input's cells."""

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

from .errors import ArgumentError, shown
from .windows import AXIS_NAMES, Axis


class PaddingMode(enum.IntEnum):
    """The examples pad `a b c` by two on the left."""

    ZEROS = 0
    REFLECT = 1  # c b | a b c
    REPLICATE = 2  # a a | a b c
    CIRCULAR = 3  # b c | a b c

    def copied_cell(self, position: Any, size: int) -> Any:
        """The cell that each position along an axis holds. With zeros, a position in the padding stays there."""
        if self is PaddingMode.REFLECT:
            return size - 1 - abs(size - 1 - abs(position))
        if self is PaddingMode.REPLICATE:
            return np.clip(position, 0, size - 1)
        return position % size if self is PaddingMode.CIRCULAR else position


MODE_NAMES = [mode.name.lower() for mode in PaddingMode]


def padding_mode_named(name: object) -> PaddingMode:
    if not isinstance(name, str) or name.lower() not in MODE_NAMES:
        raise ArgumentError(f"padding_mode {shown(name)} is unknown; use {', '.join(MODE_NAMES)}", "padding_mode")
    return PaddingMode[name.upper()]


def checked_padding_mode(name: object, axes: Sequence[Axis]) -> PaddingMode:
    mode = PaddingMode.ZEROS if name is None else padding_mode_named(name)
    for axis_name, axis in zip(AXIS_NAMES[len(axes)], axes, strict=True):
        widest = max(axis.before, axis.after)
        most = {PaddingMode.REFLECT: axis.size - 1, PaddingMode.CIRCULAR: axis.size}.get(mode, widest)
        if widest > most:
            raise ArgumentError(
                f"padding {widest} is too much for padding_mode {mode.name.lower()} on a {axis_name} of {axis.size}; "
                f"use at most {most}",
                "padding",
            )
    return mode if any(axis.before or axis.after for axis in axes) else PaddingMode.ZEROS
