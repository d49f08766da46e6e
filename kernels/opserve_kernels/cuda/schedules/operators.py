"""The operators that have GPU kernels."""

from collections.abc import Callable, Mapping
from functools import partial

from opserve_core.operators import Call, averages, depthwise_conv, extremes, max_unpool
from opserve_core.problem import Problem

from .convolution import schedule_conv, schedule_conv_backward
from .indexed import schedule_pool_backward, schedule_unpool, schedule_unpool_backward
from .pooling import MAXIMUM, MEAN, MINIMUM, schedule_average_backward, schedule_pooling
from .schedule import Schedule

SCHEDULERS: dict[type[Call], Callable[[Schedule], None]] = {
    averages.AvgPool: partial(schedule_pooling, MEAN),
    averages.AdaptiveAvgPool: partial(schedule_pooling, MEAN),
    averages.AvgPoolBackward: schedule_average_backward,
    averages.AdaptiveAvgPoolBackward: schedule_average_backward,
    extremes.MaxPool: partial(schedule_pooling, MAXIMUM),
    extremes.MinPool: partial(schedule_pooling, MINIMUM),
    extremes.AdaptiveMaxPool: partial(schedule_pooling, MAXIMUM),
    extremes.MaxPoolBackward: schedule_pool_backward,
    extremes.MinPoolBackward: schedule_pool_backward,
    extremes.AdaptiveMaxPoolBackward: schedule_pool_backward,
    max_unpool.MaxUnpool: schedule_unpool,
    max_unpool.MaxUnpoolBackward: schedule_unpool_backward,
    depthwise_conv.DepthwiseConv: schedule_conv,
    depthwise_conv.DepthwiseConvBackward: schedule_conv_backward,
}


def schedule_for(problem: Problem, alignments: Mapping[str, int], specialise: bool) -> Schedule:
    schedule = Schedule(problem, alignments, specialise)
    SCHEDULERS[problem.definition](schedule)
    return schedule
