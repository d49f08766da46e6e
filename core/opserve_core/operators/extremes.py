"""This module defines max, min and adaptive max pooling, which pick one cell of each window, and gradients."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, ClassVar, Generic, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from opserve_core.arguments import flag
from opserve_core.arrays.dtypes import FLOAT_DTYPES, INDEX_DTYPES, Dtype
from opserve_core.arrays.specs import Array, TensorSpec
from opserve_core.errors import ArgumentError, shown
from opserve_core.geometry.windows import Axis, adaptive_axes, output_sizes, pooling_axes
from opserve_core.statistics.base import Statistic
from opserve_core.statistics.extremes import Maximum, Minimum

from . import fields
from .call import CallWithAxes, Work
from .checks import check_dtype, check_shape, checked_input_shape
from .examples import counting, last_taps
from .fields import BOOLEAN, About, one_of
from .pooling import AdaptivePooling, Pooling, StridedPooling
from .problem import Family

WantsIndices = TypeVar("WantsIndices", bound=bool)  # This lets a type checker tell one result from two.
_RETURN_INDICES = About("Also say where each result is in the input.", [BOOLEAN], True)


def _index_dtype(name: DTypeLike, plane: int) -> Dtype:
    dtype = next((known for known in INDEX_DTYPES if name in (known.name, known.type, known)), None)
    if dtype is None:
        raise ArgumentError(f"indices_dtype {shown(name)} is unknown; use int64 or int32", "indices_dtype")
    if plane - 1 > np.iinfo(dtype).max:
        raise ArgumentError(f"indices_dtype {dtype} cannot count a plane of {plane} cells", "indices_dtype")
    return dtype


@dataclass
class ExtremeBackward(CallWithAxes):
    family, results = Family.EXTREME_GRADIENT, ("grad_input",)

    grad_output: fields.GradOutput
    indices: fields.Indices
    input_shape: fields.InputShape

    @abstractmethod
    def windows(self, sizes: Sequence[int], outs: Sequence[int]) -> tuple[Axis, ...]:
        """Return the windows, from the spatial sizes of the forward call's input and of `grad_output`."""

    def rule(self, rank: int) -> Work:
        gradient = self.grad_output
        data_format = self.check_tensor(gradient, "grad_output", rank, FLOAT_DTYPES)
        check_dtype(self.indices, "indices", INDEX_DTYPES)
        shape = checked_input_shape(self.input_shape, data_format)
        self.check_is_no_picture(TensorSpec(shape, gradient.dtype), "the forward call's input", rank)
        axes = self.windows(data_format.spatial_part(shape), data_format.spatial_part(gradient.shape))
        check_shape(gradient, "grad_output", data_format.resized(shape, output_sizes(axes)), "the forward output's")
        check_shape(self.indices, "indices", gradient.shape, "like grad_output")
        result = self.result_like(gradient, shape, data_format)
        return Work(data_format, {"grad_input": result}, gradient.size + result.size, axes)

    @staticmethod
    def example(rank: int) -> dict[str, Any]:
        return {"grad_output": counting(rank, 2), "indices": last_taps(rank), "input_shape": [1, 1] + [4] * rank}


@dataclass
class MaxPoolBackward(ExtremeBackward):
    """Return the gradient of pooling's input: each output gradient, added at its index."""

    route, function_name = "maxpool{}d_backward", "max_pool{}d_backward"
    summary = "The gradient of {}d max pooling"

    kernel_size: fields.KernelSize
    stride: fields.PoolStride = None
    padding: fields.Padding = 0
    dilation: fields.Dilation = 1
    ceil_mode: fields.CeilMode = False

    def windows(self, sizes: Sequence[int], outs: Sequence[int]) -> tuple[Axis, ...]:
        return pooling_axes(sizes, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)

    @staticmethod
    def example(rank: int) -> dict[str, Any]:
        return ExtremeBackward.example(rank) | {"kernel_size": 2}


class MinPoolBackward(MaxPoolBackward):
    """Return the gradient of pooling's input: each output gradient, added at its index."""

    route, function_name = "minpool{}d_backward", "min_pool{}d_backward"
    summary = "The gradient of {}d min pooling"


class AdaptiveMaxPoolBackward(ExtremeBackward):
    """Return the gradient of pooling's input: each output gradient, added at its index."""

    route, function_name = "adaptive_maxpool{}d_backward", "adaptive_max_pool{}d_backward"
    summary = "The gradient of {}d adaptive max pooling"

    def windows(self, sizes: Sequence[int], outs: Sequence[int]) -> tuple[Axis, ...]:
        return adaptive_axes(sizes, outs)


@dataclass
class Extreme(Pooling):
    statistic_type: ClassVar[type[Statistic]] = Maximum
    results = ("output", "indices")

    _: KW_ONLY
    indices_dtype: Annotated[DTypeLike | None, About("The indices' type.", [one_of("int64", "int32")], "int64")] = None
    indices: Array | None = None

    def __post_init__(self) -> None:
        if self.indices is not None and self.indices_dtype is None and getattr(self.indices, "dtype", None) == "int32":
            self.indices_dtype = "int32"

    @property
    def _return_indices(self) -> object:
        return vars(self)["return_indices"]  # Each definition has it in its own place, as PyTorch does.

    def result_names(self) -> tuple[str, ...]:
        return self.results if self._return_indices else self.results[:1]

    def indices_target(self) -> Array | None:
        return self.indices

    def rule(self, rank: int) -> Work:
        work = super().rule(rank)
        if flag(self._return_indices, "return_indices"):
            plane, output = math.prod(axis.size for axis in work.axes), work.outputs["output"]
            dtype = _index_dtype("int64" if self.indices_dtype is None else self.indices_dtype, plane)
            work.outputs["indices"] = TensorSpec(output.shape, dtype, output.strides)
        return work


@dataclass
class MaxPool(Extreme, StridedPooling, Generic[WantsIndices]):
    """Return the maximum of each window, and with `return_indices` its flat position in its `(n, c)` plane."""

    route, function_name = "maxpool{}d", "max_pool{}d"
    summary = "{}d max pooling"
    gradient = MaxPoolBackward

    dilation: fields.Dilation = 1
    ceil_mode: fields.CeilMode = False
    return_indices: Annotated[WantsIndices, _RETURN_INDICES] = False  # type: ignore[assignment]


class MinPool(MaxPool[WantsIndices]):
    """Return the minimum of each window, and with `return_indices` its flat position in its `(n, c)` plane."""

    route, function_name = "minpool{}d", "min_pool{}d"
    summary = "{}d min pooling"
    statistic_type, gradient = Minimum, MinPoolBackward


@dataclass
class AdaptiveMaxPool(Extreme, AdaptivePooling, Generic[WantsIndices]):
    """Return the maximum of each of the windows that give `output_size`."""

    route, function_name = "adaptive_maxpool{}d", "adaptive_max_pool{}d"
    summary = "{}d adaptive max pooling"
    gradient = AdaptiveMaxPoolBackward

    return_indices: Annotated[WantsIndices, _RETURN_INDICES] = False  # type: ignore[assignment]
