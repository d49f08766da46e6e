"""Pooling, unpooling and depthwise convolution on NumPy and CuPy arrays.

Only the names in `__all__` are public.
"""

from opserve_core.arrays.specs import TensorSpec
from opserve_core.errors import ArgumentError
from opserve_core.operators import OPERATORS as _OPERATORS
from opserve_core.operators import averages as _averages
from opserve_core.operators import depthwise_conv as _conv
from opserve_core.operators import extremes as _extremes
from opserve_core.operators import max_unpool as _unpool
from opserve_core.operators import ranks as _ranks

from .api import guest as _guest  # noqa: F401
from .api.functions import at_each_rank as _at_each_rank
from .api.plans import Plan
from .runtime.errors import DeviceLostError, NoSuchDeviceError
from .runtime.threads import get_num_threads, set_num_threads

max_pool1d, max_pool2d, max_pool3d = _at_each_rank(_extremes.MaxPool[bool])
max_unpool1d, max_unpool2d, max_unpool3d = _at_each_rank(_unpool.MaxUnpool)
depthwise_conv1d, depthwise_conv2d, depthwise_conv3d = _at_each_rank(_conv.DepthwiseConv)
avg_pool1d, avg_pool2d, avg_pool3d = _at_each_rank(_averages.AvgPool)
min_pool1d, min_pool2d, min_pool3d = _at_each_rank(_extremes.MinPool[bool])
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = _at_each_rank(_extremes.AdaptiveMaxPool[bool])
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = _at_each_rank(_averages.AdaptiveAvgPool)
median_pool1d, median_pool2d, median_pool3d = _at_each_rank(_ranks.MedianPool)
mode_pool1d, mode_pool2d, mode_pool3d = _at_each_rank(_ranks.ModePool)
quantile_pool1d, quantile_pool2d, quantile_pool3d = _at_each_rank(_ranks.QuantilePool)
max_pool1d_backward, max_pool2d_backward, max_pool3d_backward = _at_each_rank(_extremes.MaxPoolBackward)
max_unpool1d_backward, max_unpool2d_backward, max_unpool3d_backward = _at_each_rank(_unpool.MaxUnpoolBackward)
depthwise_conv1d_backward, depthwise_conv2d_backward, depthwise_conv3d_backward = _at_each_rank(
    _conv.DepthwiseConvBackward
)
avg_pool1d_backward, avg_pool2d_backward, avg_pool3d_backward = _at_each_rank(_averages.AvgPoolBackward)
min_pool1d_backward, min_pool2d_backward, min_pool3d_backward = _at_each_rank(_extremes.MinPoolBackward)
adaptive_max_pool1d_backward, adaptive_max_pool2d_backward, adaptive_max_pool3d_backward = _at_each_rank(
    _extremes.AdaptiveMaxPoolBackward
)
adaptive_avg_pool1d_backward, adaptive_avg_pool2d_backward, adaptive_avg_pool3d_backward = _at_each_rank(
    _averages.AdaptiveAvgPoolBackward
)

__all__ = ["ArgumentError", "DeviceLostError", "NoSuchDeviceError", "Plan", "TensorSpec"]
__all__ += ["get_num_threads", "set_num_threads"]
__all__ += [operator.function_name for operator in _OPERATORS.values()]
