"""This package schedules the launches of each operator.

Those that do not pool have a tile and a general kernel of their own.
"""

from opserve_core.operators.problem import Family

from .arithmetic import schedule_arithmetic
from .convolution import schedule_conv, schedule_conv_backward
from .holes import schedule_holes
from .indexed import schedule_pool_backward, schedule_unpool, schedule_unpool_backward

SCHEDULERS = {
    Family.EXTREME_GRADIENT: schedule_pool_backward,
    Family.UNPOOLING: schedule_unpool,
    Family.UNPOOLING_GRADIENT: schedule_unpool_backward,
    Family.CONVOLUTION: schedule_conv,
    Family.CONVOLUTION_GRADIENT: schedule_conv_backward,
    Family.ELEMENTWISE: schedule_arithmetic,
    Family.HOLE_FINDING: schedule_holes,
    Family.HOLE_MARKING: schedule_holes,
}
