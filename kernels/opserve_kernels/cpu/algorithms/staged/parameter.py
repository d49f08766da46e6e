"""This module hands a ranked statistic's own numbers, such as a quantile's `q`, to its kernel at run time."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...jit.code import F64, Value
from ...jit.packing import unpack
from ...statistics.ranked import Ranked
from .layout import Layout
from .variants import StageSizes


@dataclass(frozen=True)
class _SizesWithParameter(StageSizes):
    parameter_bits: Any = 0  # Only integers are passed, so these are the bits of a float64.
    allowance: Any = 0  # A tally may spend so many instructions on each search before it builds its index.


def set_parameter(layout: Layout, parameter: float, allowance: int = 0) -> None:
    bits = int(np.float64(parameter).view(np.int64))
    layout.sizes = _SizesWithParameter(**vars(layout.sizes), parameter_bits=bits, allowance=allowance)


def read_parameter(statistic: Ranked, numbers: Value) -> Value | None:
    """Return the parameter that follows a kernel's sizes at the address `numbers`, if the statistic reads one."""
    if not statistic.reads_parameter:
        return None
    bits: Value = unpack(numbers.code, numbers, _SizesWithParameter()).parameter_bits
    return bits.cast("bitcast", F64)


def read_allowance(numbers: Value) -> Value:
    allowance: Value = unpack(numbers.code, numbers, _SizesWithParameter()).allowance
    return allowance
