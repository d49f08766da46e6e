"""This module rewrites an average's gradient as a pooling, which is how the compiled back ends run it.

Each cell of the input sums the gradients of the windows that hold it, and those windows are neighbours. So no two
threads add to one place, and the result does not depend on timing.
"""

from dataclasses import replace
from typing import NamedTuple

from opserve_core.arrays.dtypes import sum_dtype
from opserve_core.arrays.specs import dense_volume, is_channels_last
from opserve_core.geometry.data_formats import channels_first
from opserve_core.operators.problem import Family, Problem
from opserve_core.statistics.mean import Divisor, Mean


class GradientAsPooling(NamedTuple):
    pooling: Problem  # It is over volumes. Its output may be wider than the result, and is then still to be rounded.
    reads_shares: bool  # The divisors differ, so its input is a copy of the gradient, already divided.


def gradient_as_pooling(problem: Problem) -> GradientAsPooling:
    source, target = problem.volume("grad_output"), problem.volume("grad_input")
    if reads_shares := not problem.divisor.fixed:
        wide = sum_dtype(source.dtype)
        source = dense_volume(source.shape, wide, is_channels_last(source))
        target = target if target.dtype == wide else dense_volume(target.shape, wide, is_channels_last(target))
    pooling = replace(
        problem,
        family=Family.POOLING,
        rank=3,
        data_format=channels_first(3),
        inputs={"input": source},
        outputs={"output": target},
        axes=tuple(axis.transposed() for axis in problem.axes),
        statistic=Mean(Divisor(problem.divisor.fixed or 1)),
    )
    return GradientAsPooling(pooling, reads_shares)
