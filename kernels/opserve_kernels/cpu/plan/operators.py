"""The operators that have CPU kernels."""

from collections.abc import Callable
from functools import partial

from opserve_core.operators import Call, averages, depthwise_conv, extremes, max_unpool
from opserve_core.problem import Problem

from ..emit.indexed import Move
from ..emit.sweep.variants import Statistic
from .average_backward import plan_average_backward
from .conv_backward import plan_conv_backward
from .convolution import plan_conv
from .indexed import plan_indexed
from .passes import Passes
from .pooling import plan_pooling

# A planner takes a problem, and whether that is to have kernels of its own.
PLANNERS: dict[type[Call], Callable[[Problem, bool], Passes]] = {
    averages.AvgPool: partial(plan_pooling, Statistic.MEAN),
    averages.AdaptiveAvgPool: partial(plan_pooling, Statistic.MEAN),
    averages.AvgPoolBackward: plan_average_backward,
    averages.AdaptiveAvgPoolBackward: plan_average_backward,
    extremes.MaxPool: partial(plan_pooling, Statistic.MAXIMUM),
    extremes.MinPool: partial(plan_pooling, Statistic.MINIMUM),
    extremes.AdaptiveMaxPool: partial(plan_pooling, Statistic.MAXIMUM),
    extremes.MaxPoolBackward: partial(plan_indexed, Move.ADD),
    extremes.MinPoolBackward: partial(plan_indexed, Move.ADD),
    extremes.AdaptiveMaxPoolBackward: partial(plan_indexed, Move.ADD),
    max_unpool.MaxUnpool: partial(plan_indexed, Move.SCATTER),
    max_unpool.MaxUnpoolBackward: partial(plan_indexed, Move.GATHER),
    depthwise_conv.DepthwiseConv: plan_conv,
    depthwise_conv.DepthwiseConvBackward: plan_conv_backward,
}
