"""These layers have the signatures of the adept framework's layers."""

from typing import Any

from opserve_core.operators.fields import Ints, Padding

from . import nn


class MaxPool2d(nn.MaxPool2d):
    """This is `nn.MaxPool2d`, except that `stride` defaults to 1 and not to the kernel's size."""

    def __init__(
        self,
        kernel: Ints,
        stride: Ints = 1,
        padding: Padding = 0,
        dilation: Ints = 1,
        *,
        ops: Any = None,
        data_format: str | None = None,
    ) -> None:
        super().__init__(kernel, stride, padding, dilation, ops=ops, data_format=data_format)
