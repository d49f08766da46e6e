"""The model behind every algorithm's cost. It reads the processor's features, and never a clock or the threads.

An algorithm counts the simple vector instructions that it would run, and dearer things as several of those.
`python -m benchmarks.chooser` shows how near the model comes.
"""

from collections.abc import Iterable

from opserve_core.dtypes import Dtype
from opserve_core.tensors import TensorSpec

from ..jit.elements import takes_masks
from ..jit.machine import machine

INSTRUCTION_NANOSECONDS = 0.15
BYTE_NANOSECONDS = 0.03  # read or written
# In instructions:
LOOP = 20  # starting one, and leaving it at a turn that was not foreseen
COPY = 60  # of some lanes through the stack
LANE = 4  # read or written alone


def access(dtype: Dtype, lanes: int, spacing: int, *, masked: bool = False) -> float:
    """Instructions to read or write lanes that are `spacing` elements apart, as `Element` does."""
    if not spacing:
        return LANE * lanes
    if masked and not takes_masks(dtype):
        return COPY
    return machine().registers_for(lanes * spacing * dtype.itemsize) * spacing + masked


def nanoseconds(instructions: float, tensors: Iterable[TensorSpec]) -> float:
    return instructions * INSTRUCTION_NANOSECONDS + sum(spec.nbytes for spec in tensors) * BYTE_NANOSECONDS
