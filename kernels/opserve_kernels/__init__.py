"""Max pooling, max unpooling and depthwise convolution on NumPy and CuPy arrays.

Only the names in `__all__` are public.
"""

from . import functions as _functions
from .cpu.threads import get_num_threads, set_num_threads
from .errors import ArgumentError, DeviceLostError, NoSuchDeviceError
from .plans import Plan
from .tensors import TensorSpec

max_pool1d = _functions.MaxPool("max_pool1d", 1)
max_pool2d = _functions.MaxPool("max_pool2d", 2)
max_pool3d = _functions.MaxPool("max_pool3d", 3)
max_unpool1d = _functions.MaxUnpool("max_unpool1d", 1)
max_unpool2d = _functions.MaxUnpool("max_unpool2d", 2)
max_unpool3d = _functions.MaxUnpool("max_unpool3d", 3)
depthwise_conv1d = _functions.DepthwiseConv("depthwise_conv1d", 1)
depthwise_conv2d = _functions.DepthwiseConv("depthwise_conv2d", 2)
depthwise_conv3d = _functions.DepthwiseConv("depthwise_conv3d", 3)
max_pool1d_backward = _functions.MaxPoolBackward("max_pool1d_backward", 1)
max_pool2d_backward = _functions.MaxPoolBackward("max_pool2d_backward", 2)
max_pool3d_backward = _functions.MaxPoolBackward("max_pool3d_backward", 3)
max_unpool1d_backward = _functions.MaxUnpoolBackward("max_unpool1d_backward", 1)
max_unpool2d_backward = _functions.MaxUnpoolBackward("max_unpool2d_backward", 2)
max_unpool3d_backward = _functions.MaxUnpoolBackward("max_unpool3d_backward", 3)
depthwise_conv1d_backward = _functions.DepthwiseConvBackward("depthwise_conv1d_backward", 1)
depthwise_conv2d_backward = _functions.DepthwiseConvBackward("depthwise_conv2d_backward", 2)
depthwise_conv3d_backward = _functions.DepthwiseConvBackward("depthwise_conv3d_backward", 3)

__all__ = [
    "ArgumentError",
    "DeviceLostError",
    "NoSuchDeviceError",
    "Plan",
    "TensorSpec",
    "depthwise_conv1d",
    "depthwise_conv1d_backward",
    "depthwise_conv2d",
    "depthwise_conv2d_backward",
    "depthwise_conv3d",
    "depthwise_conv3d_backward",
    "get_num_threads",
    "max_pool1d",
    "max_pool1d_backward",
    "max_pool2d",
    "max_pool2d_backward",
    "max_pool3d",
    "max_pool3d_backward",
    "max_unpool1d",
    "max_unpool1d_backward",
    "max_unpool2d",
    "max_unpool2d_backward",
    "max_unpool3d",
    "max_unpool3d_backward",
    "set_num_threads",
]
