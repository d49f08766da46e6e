"""Each operator as a function from a rank and its own arguments, with specs for tensors, to a `Problem`."""

from opserve_core.operators import averages, deviations, extremes, gaussians, ranks
from opserve_core.operators import depthwise_conv as conv
from opserve_core.operators import max_unpool as unpool


def _rule(definition):
    return lambda rank, *args, **kwargs: definition(*args, **kwargs).problem(rank)


max_pool, max_pool_backward = _rule(extremes.MaxPool), _rule(extremes.MaxPoolBackward)
min_pool, median_pool, mode_pool = _rule(extremes.MinPool), _rule(ranks.MedianPool), _rule(ranks.ModePool)
std_pool, gaussian = _rule(deviations.StdPool), _rule(gaussians.Gaussian)
adaptive_max_pool, adaptive_max_pool_backward = _rule(extremes.AdaptiveMaxPool), _rule(extremes.AdaptiveMaxPoolBackward)
avg_pool, avg_pool_backward = _rule(averages.AvgPool), _rule(averages.AvgPoolBackward)
adaptive_avg_pool, adaptive_avg_pool_backward = _rule(averages.AdaptiveAvgPool), _rule(averages.AdaptiveAvgPoolBackward)
max_unpool, max_unpool_backward = _rule(unpool.MaxUnpool), _rule(unpool.MaxUnpoolBackward)
depthwise_conv, depthwise_conv_backward = _rule(conv.DepthwiseConv), _rule(conv.DepthwiseConvBackward)
