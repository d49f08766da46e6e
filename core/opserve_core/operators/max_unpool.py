"""This module defines max unpooling, and its gradient."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, SupportsIndex

from opserve_core.arguments import as_list, lengths, per_axis
from opserve_core.arrays.dtypes import ALL_DTYPES, INDEX_DTYPES
from opserve_core.errors import ArgumentError
from opserve_core.geometry.data_formats import DataFormat
from opserve_core.geometry.windows import AXIS_NAMES, stride_or_kernel

from . import fields
from .call import CallWithAxes, Work
from .checks import check_dtype, check_shape
from .examples import counting, last_taps
from .fields import CELLS, PER_AXIS, POSITIVE_PER_AXIS, About, Ints, list_of
from .problem import Family

_KERNEL_SIZE = About(f"The window's size. {PER_AXIS} Give this, output_size or both.", POSITIVE_PER_AXIS)
_PADDING = About(f"The pooling's padding. {PER_AXIS}", [CELLS, list_of(CELLS)])
_OUTPUT_SIZE = About("The spatial sizes, or the whole shape.", [list_of(CELLS)])


def _wanted_sizes(output_size: object, shape: tuple[int, ...], data_format: DataFormat) -> tuple[int, ...]:
    """Return the spatial sizes in an `output_size`, for an input of `shape`."""
    rank = len(data_format.spatial_part(shape))
    lone = rank == 1 and as_list(output_size) is None
    wanted = lengths([output_size] if lone else output_size, "output_size", sorted({rank, len(shape)}))
    if len(wanted) == rank:
        return wanted
    sizes = data_format.spatial_part(wanted)
    if wanted != (whole := data_format.resized(shape, sizes)):
        rule = f"must have the input's batch and channels, as {list(whole)} does"
        raise ArgumentError(f"output_size {list(wanted)} {rule}", "output_size")
    return sizes


def _unpooled_sizes(
    pooled: tuple[int, ...], kernel_size: object, stride: object, padding: object, wanted: tuple[int, ...] | None
) -> tuple[int, ...]:
    """Return the spatial sizes that unpooling gives, from those of its input."""
    rank = len(pooled)
    pads = per_axis(0 if padding is None else padding, "padding", rank, 0)
    if kernel_size is None:
        if wanted is None:
            raise ArgumentError("give kernel_size, output_size or both", "kernel_size")
        if any(pads) or not (stride is None or as_list(stride) == []):
            field = "padding" if any(pads) else "stride"
            raise ArgumentError(f"{field} needs kernel_size; give that too, or output_size alone", field)
        return wanted
    kernel = per_axis(kernel_size, "kernel_size", rank)
    steps = stride_or_kernel(stride, kernel)
    sizes = []
    for at, name in enumerate(AXIS_NAMES[rank]):
        default = (pooled[at] - 1) * steps[at] + kernel[at] - 2 * pads[at]
        if wanted is None and default < 0:
            raise ArgumentError(f"padding {pads[at]} makes the output's {name} negative ({default})", "padding")
        if wanted is not None and abs(wanted[at] - default) >= steps[at]:
            raise ArgumentError(
                f"output_size {wanted[at]} on the {name} axis does not fit this window; use "
                f"{default - steps[at] + 1} to {default + steps[at] - 1}, or give output_size alone",
                "output_size",
            )
        sizes.append(default if wanted is None else wanted[at])
    return tuple(sizes)


@dataclass
class MaxUnpoolBackward(CallWithAxes):
    """Return the gradient of unpooling's input: the output gradient at each index."""

    route, function_name = "maxunpool{}d_backward", "max_unpool{}d_backward"
    summary = "The gradient of {}d max unpooling"
    family, results = Family.UNPOOLING_GRADIENT, ("grad_input",)

    grad_output: fields.GradOutput
    indices: fields.Indices

    def rule(self, rank: int) -> Work:
        data_format = self.check_tensor(self.grad_output, "grad_output", rank, ALL_DTYPES)
        self.check_is_no_picture(self.grad_output, "grad_output", rank)
        indices_format = self.check_tensor(self.indices, "indices", rank, INDEX_DTYPES)
        shape = data_format.resized(self.grad_output.shape, indices_format.spatial_part(self.indices.shape))
        check_shape(self.indices, "indices", shape, "with the batch and channels of grad_output")
        result = self.result_like(self.grad_output, shape, data_format)
        return Work(data_format, {"grad_input": result}, result.size)

    @staticmethod
    def example(rank: int) -> dict[str, Any]:
        return {"grad_output": counting(rank, 4), "indices": last_taps(rank)}


@dataclass
class MaxUnpool(CallWithAxes):
    """Return zeros, with each value written at its index. Of duplicates, the last wins."""

    route, function_name = "maxunpool{}d", "max_unpool{}d"
    summary = "{}d max unpooling"
    family, gradient = Family.UNPOOLING, MaxUnpoolBackward

    input: fields.Input
    indices: fields.Indices
    kernel_size: Annotated[Ints | None, _KERNEL_SIZE] = None
    stride: fields.PoolStride = None
    padding: Annotated[Ints, _PADDING] = 0
    output_size: Annotated[Sequence[SupportsIndex] | None, _OUTPUT_SIZE] = None

    def rule(self, rank: int) -> Work:
        input = self.input
        data_format = self.check_tensor(input, "input", rank, ALL_DTYPES)
        check_dtype(self.indices, "indices", INDEX_DTYPES)
        check_shape(self.indices, "indices", input.shape, "like input")
        wanted = None if self.output_size is None else _wanted_sizes(self.output_size, input.shape, data_format)
        sizes = _unpooled_sizes(
            data_format.spatial_part(input.shape), self.kernel_size, self.stride, self.padding, wanted
        )
        if 0 in sizes and input.size:
            field = "padding" if self.output_size is None else "output_size"
            raise ArgumentError(f"{field} gives an empty output plane {list(sizes)}, where no indices can point", field)
        output = self.result_like(input, data_format.resized(input.shape, sizes), data_format)
        return Work(data_format, {"output": output}, input.size + output.size)

    @staticmethod
    def example(rank: int) -> dict[str, Any]:
        return {"input": counting(rank, 2), "indices": last_taps(rank), "kernel_size": 2}
