"""The launches of each operator. Those that do not pool have a tile and a general kernel of their own."""

from opserve_core.operators import depthwise_conv, extremes, max_unpool

from .convolution import schedule_conv, schedule_conv_backward
from .indexed import schedule_pool_backward, schedule_unpool, schedule_unpool_backward

SCHEDULERS = {
    extremes.MaxPoolBackward: schedule_pool_backward,
    extremes.MinPoolBackward: schedule_pool_backward,
    extremes.AdaptiveMaxPoolBackward: schedule_pool_backward,
    max_unpool.MaxUnpool: schedule_unpool,
    max_unpool.MaxUnpoolBackward: schedule_unpool_backward,
    depthwise_conv.DepthwiseConv: schedule_conv,
    depthwise_conv.DepthwiseConvBackward: schedule_conv_backward,
}
