"""This package runs pooling, unpooling and depthwise convolution in this process, on NumPy and CuPy arrays.

Only the names in `__all__` are public.
"""

from opserve_core.arrays.specs import TensorSpec
from opserve_core.errors import ArgumentError
from opserve_core.operators import OPERATORS as _OPERATORS
from opserve_core.operators import averages as _averages
from opserve_core.operators import depthwise_conv as _conv
from opserve_core.operators import deviations as _deviations
from opserve_core.operators import extremes as _extremes
from opserve_core.operators import gaussians as _gaussians
from opserve_core.operators import max_unpool as _unpool
from opserve_core.operators import ranks as _ranks
from opserve_core.operators.functions import No as _No
from opserve_core.operators.functions import Yes as _Yes

from .api import functions as _make
from .api import host_framework as _host_framework  # noqa: F401 (the SDK's PyTorch layers look it up)
from .api.pipelines import pipeline
from .api.plans import Plan
from .runtime.errors import DeviceLostError, NoSuchDeviceError
from .runtime.threads import get_num_threads, set_num_threads

max_pool1d, max_pool2d, max_pool3d = _make.optional_indices(
    _extremes.MaxPool[_No], _extremes.MaxPool[_Yes], _extremes.MaxPool[bool]
)
max_unpool1d, max_unpool2d, max_unpool3d = _make.one_result(_unpool.MaxUnpool)
depthwise_conv1d, depthwise_conv2d, depthwise_conv3d = _make.one_result(_conv.DepthwiseConv)
avg_pool1d, avg_pool2d, avg_pool3d = _make.one_result(_averages.AvgPool)
min_pool1d, min_pool2d, min_pool3d = _make.optional_indices(
    _extremes.MinPool[_No], _extremes.MinPool[_Yes], _extremes.MinPool[bool]
)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = _make.optional_indices(
    _extremes.AdaptiveMaxPool[_No], _extremes.AdaptiveMaxPool[_Yes], _extremes.AdaptiveMaxPool[bool]
)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = _make.one_result(_averages.AdaptiveAvgPool)
median_pool1d, median_pool2d, median_pool3d = _make.one_result(_ranks.MedianPool)
mode_pool1d, mode_pool2d, mode_pool3d = _make.one_result(_ranks.ModePool)
quantile_pool1d, quantile_pool2d, quantile_pool3d = _make.one_result(_ranks.QuantilePool)
std_pool1d, std_pool2d, std_pool3d = _make.one_result(_deviations.StdPool)
gaussian1d, gaussian2d, gaussian3d = _make.one_result(_gaussians.Gaussian)
max_pool1d_backward, max_pool2d_backward, max_pool3d_backward = _make.one_result(_extremes.MaxPoolBackward)
max_unpool1d_backward, max_unpool2d_backward, max_unpool3d_backward = _make.one_result(_unpool.MaxUnpoolBackward)
depthwise_conv1d_backward, depthwise_conv2d_backward, depthwise_conv3d_backward = _make.three_results(
    _conv.DepthwiseConvBackward
)
avg_pool1d_backward, avg_pool2d_backward, avg_pool3d_backward = _make.one_result(_averages.AvgPoolBackward)
min_pool1d_backward, min_pool2d_backward, min_pool3d_backward = _make.one_result(_extremes.MinPoolBackward)
adaptive_max_pool1d_backward, adaptive_max_pool2d_backward, adaptive_max_pool3d_backward = _make.one_result(
    _extremes.AdaptiveMaxPoolBackward
)
adaptive_avg_pool1d_backward, adaptive_avg_pool2d_backward, adaptive_avg_pool3d_backward = _make.one_result(
    _averages.AdaptiveAvgPoolBackward
)

__all__ = ["ArgumentError", "DeviceLostError", "NoSuchDeviceError", "Plan", "TensorSpec"]
__all__ += ["get_num_threads", "pipeline", "set_num_threads"]
__all__ += [operator.function_name for operator in _OPERATORS.values()]
