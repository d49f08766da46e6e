"""This module defines what all pooling shares, and its two kinds of window: strided and adaptive."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated, Any, ClassVar, NamedTuple

from opserve_core.arrays.dtypes import Dtype
from opserve_core.geometry.footprints import Footprint, checked_footprint, taps_in
from opserve_core.geometry.padding_modes import MODE_NAMES, PaddingMode, padding_mode_named
from opserve_core.geometry.windows import Axis, adaptive_axes, output_sizes, pooling_axes, taps_per_window
from opserve_core.statistics.base import Statistic

from . import fields
from .call import CallWithAxes, Work
from .checks import checked_output_dtype
from .examples import counting
from .fields import BOOLEAN, About, list_of, one_of
from .missing import Missing, checked_missing
from .problem import Family

_CELL = {"anyOf": [BOOLEAN, {"type": "integer", "minimum": 0, "maximum": 1}]}
_FOOTPRINT = About(
    'Which cells of the window count: "disc", or booleans in the shape of kernel_size.',
    [one_of("disc"), list_of(_CELL), list_of(list_of(_CELL)), list_of(list_of(list_of(_CELL)))],
)
_PADDING_MODE = About("What the padding holds. By default it holds no cells.", [one_of(*MODE_NAMES)])


class Window(NamedTuple):
    axes: tuple[Axis, ...]
    padding_mode: PaddingMode = PaddingMode.NONE
    footprint: Footprint | None = None
    missing: Missing | None = None


@dataclass
class Pooling(CallWithAxes):
    family = Family.POOLING
    statistic_type: ClassVar[type[Statistic]]

    input: fields.Input

    @abstractmethod
    def window(self, sizes: Sequence[int]) -> Window:
        """Check the window's arguments, and return its windows over an input of these spatial sizes."""

    def statistic(self, window: Window) -> Statistic:
        """Return what this call computes for each window."""
        return self.statistic_type()

    def result_dtype(self, statistic: Statistic, window: Window) -> Dtype:
        """Return the call's `output_dtype` if it takes one and is given one, and otherwise the statistic's default."""
        chosen = checked_output_dtype(vars(self).get("output_dtype"))
        cells = taps_in(window.axes, window.footprint)
        return statistic.result_dtype(self.input.dtype, cells) if chosen is None else chosen

    def rule(self, rank: int) -> Work:
        data_format = self.check_tensor(self.input, "input", rank, self.statistic_type.dtypes)
        window = self.window(data_format.spatial_part(self.input.shape))
        shape = data_format.resized(self.input.shape, output_sizes(window.axes))
        statistic = self.statistic(window)
        dtype = self.result_dtype(statistic, window)
        if missing := window.missing:
            result_nodata = statistic.result_nodata(missing.nodata, dtype)
            window = window._replace(missing=missing.for_result(result_nodata, dtype))
        output = replace(self.result_like(self.input, shape, data_format), dtype=dtype)
        taps = output.size * taps_per_window(window.axes)  # The taps outside a footprint take work too.
        return Work(data_format, {"output": output}, taps, statistic=statistic, **window._asdict())


@dataclass
class StridedPooling(Pooling):
    kernel_size: fields.KernelSize
    stride: fields.PoolStride = None
    padding: fields.Padding = 0
    _: KW_ONLY
    footprint: Annotated[Any, _FOOTPRINT] = None
    padding_mode: Annotated[str | None, _PADDING_MODE] = None
    nodata: fields.Nodata = None
    min_count: fields.MinCount = 1
    holes: fields.Holes = None

    def window(self, sizes: Sequence[int]) -> Window:
        given, mode = vars(self), padding_mode_named(self.padding_mode)
        # Each operator declares these two itself, where PyTorch has them.
        dilation, ceil_mode = given.get("dilation"), given["ceil_mode"]
        axes = pooling_axes(
            sizes, self.kernel_size, self.stride, self.padding, dilation, ceil_mode, counts_padding=bool(mode)
        )
        footprint = checked_footprint(self.footprint, axes, counts_padding=bool(mode))
        missing = checked_missing(self.nodata, self.min_count, self.input.dtype, self.holes, axes)
        return Window(axes, mode.if_padded(axes), footprint, missing)

    @staticmethod
    def example(rank: int) -> dict[str, Any]:
        return {"input": counting(rank, 4), "kernel_size": 2}


@dataclass
class AdaptivePooling(Pooling):
    """An adaptive pooling has the windows that give its `output_size`."""

    output_size: fields.OutputSize
    _: KW_ONLY
    nodata: fields.Nodata = None
    min_count: fields.MinCount = 1
    holes: fields.Holes = None

    def window(self, sizes: Sequence[int]) -> Window:
        axes = adaptive_axes(sizes, self.output_size)
        return Window(axes, missing=checked_missing(self.nodata, self.min_count, self.input.dtype, self.holes, axes))

    @staticmethod
    def example(rank: int) -> dict[str, Any]:
        return {"input": counting(rank, 4), "output_size": 3}
