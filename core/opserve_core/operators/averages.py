"""This module defines average and adaptive average pooling, and their gradients."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, SupportsIndex, TypeAlias

from opserve_core.arguments import flag, integer
from opserve_core.arrays.dtypes import FLOAT_DTYPES, INTEGER_DTYPES, Dtype, limits
from opserve_core.arrays.specs import TensorSpec
from opserve_core.errors import ArgumentError
from opserve_core.geometry.footprints import taps_in
from opserve_core.geometry.windows import Axis, adaptive_axes, is_uneven, output_sizes, pooling_axes, taps_per_window
from opserve_core.statistics.base import Statistic
from opserve_core.statistics.mean import Divisor, Mean

from . import fields
from .call import CallWithAxes, Work
from .checks import check_shape, checked_input_shape
from .examples import counting
from .fields import BOOLEAN, About
from .pooling import AdaptivePooling, Pooling, StridedPooling, Window
from .problem import Family

MOST_DIVISOR = 2**53

_COUNT_INCLUDE_PAD = About(
    'Count padding among a window\'s cells. By default it is false with padding "same" or nodata, and otherwise true.',
    [BOOLEAN],
)
CountIncludePad: TypeAlias = Annotated[bool | None, _COUNT_INCLUDE_PAD]
DivisorOverride: TypeAlias = Annotated[
    SupportsIndex | None, About("Divide by this, and not by the number of cells. 1 gives sums.", [{"type": "integer"}])
]


def _counts_padding(count_include_pad: object, padding: object, nodata: object = None) -> bool:
    """Return whether padding counts. PyTorch's calls keep PyTorch's default; in the others a flat input stays flat."""
    if count_include_pad is not None:
        return flag(count_include_pad, "count_include_pad")
    return nodata is None and not (isinstance(padding, str) and padding.lower() == "same")


def _divisor(counts_padding: bool, divisor_override: object) -> Divisor:
    if divisor_override is None:
        return Divisor(0, counts_padding)
    if not (fixed := integer(divisor_override, "divisor_override", -MOST_DIVISOR, MOST_DIVISOR)):
        raise ArgumentError("divisor_override is 0; use 1 for sums, or leave it out", "divisor_override")
    return Divisor(fixed, counts_padding)


def _checked_divisor(divisor: Divisor, window: Window, dtype: Dtype, field: str) -> Divisor:
    """Check that the sums fit, and fix the divisor if every window counts the same number of cells.

    Kernels then need not count them.
    """
    cells = taps_in(window.axes, window.footprint)
    # Sums are kept in 64 bits, and those of 64-bit integers in two halves.
    most = 2**63 // (1 if dtype in FLOAT_DTYPES else min(int(limits(dtype)[1]) + 1, 2**32)) - 1
    if cells > most:
        raise ArgumentError(f"{field} gives a window of {cells} cells; an average of {dtype} takes {most}", field)
    if window.padding_mode:
        divisor = divisor._replace(counts_padding=True)

    def counts_whole_windows(axis: Axis) -> bool:
        return axis.overhang <= axis.after if divisor.counts_padding else not (axis.before or axis.overhang)

    if divisor.fixed or window.missing or is_uneven(window.axes) or not all(map(counts_whole_windows, window.axes)):
        return divisor
    return divisor._replace(fixed=cells)


@dataclass
class AverageBackward(CallWithAxes):
    family, results = Family.AVERAGE_GRADIENT, ("grad_input",)

    grad_output: fields.GradOutput
    input_shape: fields.InputShape

    @abstractmethod
    def windows(self, sizes: Sequence[int], outs: Sequence[int]) -> tuple[tuple[Axis, ...], Divisor]:
        """Return the gradient of the input: each output gradient over its divisor, added to its window's cells."""

    def rule(self, rank: int) -> Work:
        gradient = self.grad_output
        data_format = self.check_tensor(gradient, "grad_output", rank, FLOAT_DTYPES)
        shape = checked_input_shape(self.input_shape, data_format)
        self.check_is_no_picture(TensorSpec(shape, gradient.dtype), "the forward call's input", rank)
        axes, divisor = self.windows(data_format.spatial_part(shape), data_format.spatial_part(gradient.shape))
        check_shape(gradient, "grad_output", data_format.resized(shape, output_sizes(axes)), "the forward output's")
        result = self.result_like(gradient, shape, data_format)
        taps = gradient.size + result.size * taps_per_window([axis.transposed() for axis in axes])
        return Work(data_format, {"grad_input": result}, taps, axes, statistic=Mean(divisor))

    @staticmethod
    def example(rank: int) -> dict[str, Any]:
        return {"grad_output": counting(rank, 2), "input_shape": [1, 1] + [4] * rank}


@dataclass
class AvgPoolBackward(AverageBackward):
    """Return the gradient of pooling's input: each output gradient over its divisor, added to its window's cells."""

    route, function_name = "avgpool{}d_backward", "avg_pool{}d_backward"
    summary = "The gradient of {}d average pooling"

    kernel_size: fields.KernelSize
    stride: fields.PoolStride = None
    padding: fields.Padding = 0
    ceil_mode: fields.CeilMode = False
    count_include_pad: CountIncludePad = None
    divisor_override: DivisorOverride = None

    def windows(self, sizes: Sequence[int], outs: Sequence[int]) -> tuple[tuple[Axis, ...], Divisor]:
        axes = pooling_axes(sizes, self.kernel_size, self.stride, self.padding, 1, self.ceil_mode)
        divisor = _divisor(_counts_padding(self.count_include_pad, self.padding), self.divisor_override)
        return axes, _checked_divisor(divisor, Window(axes), self.grad_output.dtype, "kernel_size")

    @staticmethod
    def example(rank: int) -> dict[str, Any]:
        return AverageBackward.example(rank) | {"kernel_size": 2}


class AdaptiveAvgPoolBackward(AverageBackward):
    """Return the gradient of pooling's input: each output gradient, shared among its window's cells."""

    route, function_name = "adaptive_avgpool{}d_backward", "adaptive_avg_pool{}d_backward"
    summary = "The gradient of {}d adaptive average pooling"

    def windows(self, sizes: Sequence[int], outs: Sequence[int]) -> tuple[tuple[Axis, ...], Divisor]:
        axes = adaptive_axes(sizes, outs)
        return axes, _checked_divisor(Divisor(), Window(axes), self.grad_output.dtype, "output_size")


@dataclass
class Average(Pooling):
    statistic_type = Mean

    _: KW_ONLY
    output_dtype: fields.OutputDtype = None

    def statistic(self, window: Window) -> Mean:
        given = vars(self)
        counts_padding = _counts_padding(
            given.get("count_include_pad", False), given.get("padding"), given.get("nodata")
        )
        divisor = _divisor(counts_padding, given.get("divisor_override"))
        field = "kernel_size" if "kernel_size" in given else "output_size"
        return Mean(_checked_divisor(divisor, window, self.input.dtype, field))

    def result_dtype(self, statistic: Statistic, window: Window) -> Dtype:
        dtype = self.input.dtype
        if self.output_dtype is None and vars(self).get("divisor_override") is not None and dtype in INTEGER_DTYPES:
            assert isinstance(statistic, Mean)
            nodata = window.missing.nodata if window.missing else 0
            return statistic.dtype_of_sums(dtype, taps_in(window.axes, window.footprint), nodata)
        return super().result_dtype(statistic, window)


@dataclass
class AvgPool(Average, StridedPooling):
    """Return the mean of each window.

    Integers are rounded to the nearest, with ties to even, unless `output_dtype` is a float type.
    """

    route, function_name = "avgpool{}d", "avg_pool{}d"
    summary = "{}d average pooling"
    gradient = AvgPoolBackward

    ceil_mode: fields.CeilMode = False
    count_include_pad: CountIncludePad = None
    divisor_override: DivisorOverride = None


@dataclass
class AdaptiveAvgPool(Average, AdaptivePooling):
    """Return the mean of each of the windows that give `output_size`."""

    route, function_name = "adaptive_avgpool{}d", "adaptive_avg_pool{}d"
    summary = "{}d adaptive average pooling"
    gradient = AdaptiveAvgPoolBackward
