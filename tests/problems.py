"""Each operator as a function from a rank and its own arguments, with specs for tensors, to a `Problem`."""

from opserve_core.operators import avg_pool as average
from opserve_core.operators import depthwise_conv as conv
from opserve_core.operators import max_pool as maximum
from opserve_core.operators import max_unpool as unpool


def _rule(definition):
    return lambda rank, *args, **kwargs: definition(*args, **kwargs).problem(rank)


max_pool, max_pool_backward = _rule(maximum.MaxPool), _rule(maximum.MaxPoolBackward)
max_unpool, max_unpool_backward = _rule(unpool.MaxUnpool), _rule(unpool.MaxUnpoolBackward)
depthwise_conv, depthwise_conv_backward = _rule(conv.DepthwiseConv), _rule(conv.DepthwiseConvBackward)
avg_pool = _rule(average.AvgPool)
