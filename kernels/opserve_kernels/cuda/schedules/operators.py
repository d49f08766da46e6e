"""The operators that have GPU kernels."""

from collections.abc import Callable, Mapping
from functools import partial

from opserve_core.operators import Call, avg_pool, depthwise_conv, max_pool, max_unpool
from opserve_core.problem import Problem

from .convolution import schedule_conv, schedule_conv_backward
from .indexed import schedule_pool_backward, schedule_unpool, schedule_unpool_backward
from .pooling import schedule_pooling
from .schedule import Schedule

SCHEDULERS: dict[type[Call], Callable[[Schedule], None]] = {
    avg_pool.AvgPool: partial(schedule_pooling, "mean.cuh"),
    max_pool.MaxPool: partial(schedule_pooling, "extreme.cuh"),
    max_pool.MaxPoolBackward: schedule_pool_backward,
    max_unpool.MaxUnpool: schedule_unpool,
    max_unpool.MaxUnpoolBackward: schedule_unpool_backward,
    depthwise_conv.DepthwiseConv: schedule_conv,
    depthwise_conv.DepthwiseConvBackward: schedule_conv_backward,
}


def schedule_for(problem: Problem, alignments: Mapping[str, int], specialise: bool) -> Schedule:
    schedule = Schedule(problem, alignments, specialise)
    SCHEDULERS[problem.definition](schedule)
    return schedule
