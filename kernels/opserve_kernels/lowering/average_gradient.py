"""An average's gradient as a pooling, which is how the compiled back ends run it.

Each cell of the input sums the gradients of the windows that hold it, and those windows are neighbours. So no two
threads add to one place, and the result does not depend on timing.
"""

from dataclasses import replace
from typing import NamedTuple

from opserve_core.data_formats import channels_first
from opserve_core.dtypes import sum_dtype
from opserve_core.operators.averages import AvgPool
from opserve_core.problem import Divisor, Problem
from opserve_core.tensors import dense_volume, is_channels_last


class GradientAsPooling(NamedTuple):
    pooling: Problem  # over volumes
    reads_shares: bool  # the divisors differ, so its input is a copy of the gradient, already divided
    writes_copy: bool  # its output is wider than the result, and is still to be rounded


def gradient_as_pooling(problem: Problem) -> GradientAsPooling:
    source, target = problem.volume("grad_output"), problem.volume("grad_input")
    fixed, wide = problem.divisor.fixed, sum_dtype(source.dtype)
    reads_shares, writes_copy = not fixed, not fixed and wide != target.dtype
    if reads_shares:
        source = dense_volume(source.shape, wide, is_channels_last(source))
    if writes_copy:
        target = dense_volume(target.shape, wide, is_channels_last(target))
    pooling = replace(
        problem,
        definition=AvgPool,
        rank=3,
        data_format=channels_first(3),
        inputs={"input": source},
        outputs={"output": target},
        axes=tuple(axis.transposed() for axis in problem.axes),
        divisor=Divisor(fixed or 1),
    )
    return GradientAsPooling(pooling, reads_shares, writes_copy)
