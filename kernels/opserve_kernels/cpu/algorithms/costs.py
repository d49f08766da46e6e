"""This module is the model behind every algorithm's cost.

It reads the processor's features, and never a clock or the threads.

An algorithm counts the simple vector instructions that it would run, and more expensive things as several of those.
`python -m benchmarks.chooser` shows how near the model comes.
"""

import math
from collections.abc import Iterable

from opserve_core.arrays.dtypes import FLOAT_DTYPES, Dtype
from opserve_core.arrays.specs import TensorSpec

from ..jit.machine import machine

INSTRUCTION_NANOSECONDS = 0.145
BYTE_NANOSECONDS = 0.04  # A byte takes this long to read or to write.
CACHE_BYTES = 2 << 20
# These costs count instructions.
LOOP = 6  # It takes this many to start a loop.
COPY = 30  # It takes this many to copy some lanes through the stack.
LANE = 4  # It takes this many to read or write one lane alone.


def access(dtype: Dtype, lanes: int, spacing: int, *, masked: bool = False) -> float:
    """Count the instructions that read or write lanes that are `spacing` elements apart, as `Element` does."""
    if not spacing:
        return LANE * lanes
    if masked and dtype.itemsize < 4 and not machine().masks_are_free:
        return COPY
    widening = machine().registers_for(4 * lanes) * 2 * (dtype in FLOAT_DTYPES and dtype.itemsize == 2)
    return machine().registers_for(lanes * spacing * dtype.itemsize) * min(2, spacing) + widening + masked


def nanoseconds(instructions: float, tensors: Iterable[TensorSpec], scattering: float = 1) -> float:
    """Estimate a pass's time, in which arithmetic and memory partly overlap.

    `scattering` is how much slower the memory is visited than it would be in order.
    """
    nbytes = sum(spec.nbytes for spec in tensors)
    memory = BYTE_NANOSECONDS * (min(nbytes, CACHE_BYTES) + max(0, nbytes - CACHE_BYTES) * scattering)
    return math.hypot(instructions * INSTRUCTION_NANOSECONDS, memory)
