"""Max pooling, and its gradient."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Generic, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from ..arguments import flag, lengths
from ..dtypes import ALL_DTYPES, FLOAT_DTYPES, INDEX_DTYPES, Dtype
from ..errors import ArgumentError, shown
from ..tensors import Array, TensorSpec
from ..windows import output_sizes, pooling_axes, taps_per_window
from . import fields
from .call import Call, Work
from .checks import check_dtype, check_planes, check_shape, check_tensor
from .examples import counting, last_taps
from .fields import BOOLEAN, About, one_of

WantsIndices = TypeVar("WantsIndices", bound=bool)  # lets a type checker tell one result from two


def _index_dtype(name: DTypeLike, plane: int) -> Dtype:
    dtype = next((known for known in INDEX_DTYPES if name in (known.name, known.type, known)), None)
    if dtype is None:
        raise ArgumentError(f"indices_dtype {shown(name)} is unknown; use int64 or int32", "indices_dtype")
    if plane - 1 > np.iinfo(dtype).max:
        raise ArgumentError(f"indices_dtype {dtype} cannot count a plane of {plane} cells", "indices_dtype")
    return dtype


@dataclass
class MaxPoolBackward(Call):
    """The gradient of pooling's input: each output gradient, added at its index."""

    route, function_name = "maxpool{}d_backward", "max_pool{}d_backward"
    summary = "The gradient of {}d max pooling"
    results, is_exact, indices_point_into = ("grad_input",), False, "grad_input"

    grad_output: fields.GradOutput
    indices: fields.Indices
    input_shape: fields.InputShape
    kernel_size: fields.KernelSize
    stride: fields.PoolStride = None
    padding: fields.Padding = 0
    dilation: fields.Dilation = 1
    ceil_mode: fields.CeilMode = False

    def rule(self, rank: int) -> Work:
        gradient = self.grad_output
        check_tensor(gradient, "grad_output", rank, FLOAT_DTYPES)
        check_dtype(self.indices, "indices", INDEX_DTYPES)
        shape = lengths(self.input_shape, "input_shape", [len(gradient.shape)])
        check_planes(shape, "input_shape", rank)
        axes = pooling_axes(shape[-rank:], self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)
        check_shape(gradient, "grad_output", shape[:-rank] + output_sizes(axes), "the forward output's")
        check_shape(self.indices, "indices", gradient.shape, "like grad_output")
        result = self.result_like(gradient, shape, rank)
        return Work({"grad_input": result}, gradient.size + result.size, axes)

    @staticmethod
    def example(rank: int) -> dict[str, Any]:
        tensors = {"grad_output": counting(rank, 2), "indices": last_taps(rank)}
        return {**tensors, "input_shape": [1, 1] + [4] * rank, "kernel_size": 2}


@dataclass
class MaxPool(Call, Generic[WantsIndices]):
    """The maximum of each window, and with `return_indices` its flat position in its `(n, c)` plane."""

    route, function_name = "maxpool{}d", "max_pool{}d"
    summary = "{}d max pooling"
    results, gradient = ("output", "indices"), MaxPoolBackward

    input: fields.Input
    kernel_size: fields.KernelSize
    stride: fields.PoolStride = None
    padding: fields.Padding = 0
    dilation: fields.Dilation = 1
    ceil_mode: fields.CeilMode = False
    return_indices: Annotated[WantsIndices, About("Also say where each maximum is.", [BOOLEAN], True)] = False  # type: ignore[assignment]
    _: KW_ONLY
    indices_dtype: Annotated[DTypeLike | None, About("The indices' type.", [one_of("int64", "int32")], "int64")] = None
    indices: Array | None = None

    def __post_init__(self) -> None:
        if self.indices_dtype is None and getattr(self.indices, "dtype", None) == "int32":
            self.indices_dtype = "int32"

    def result_names(self) -> tuple[str, ...]:
        return self.results if self.return_indices else self.results[:1]

    def indices_target(self) -> Array | None:
        return self.indices

    def rule(self, rank: int) -> Work:
        check_tensor(self.input, "input", rank, ALL_DTYPES)
        planes, sizes = self.input.shape[:-rank], self.input.shape[-rank:]
        axes = pooling_axes(sizes, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)
        output = self.result_like(self.input, planes + output_sizes(axes), rank)
        outputs = {"output": output}
        if flag(self.return_indices, "return_indices"):
            dtype = _index_dtype("int64" if self.indices_dtype is None else self.indices_dtype, math.prod(sizes))
            outputs["indices"] = TensorSpec(output.shape, dtype, output.strides)
        return Work(outputs, output.size * taps_per_window(axes), axes)

    @staticmethod
    def example(rank: int) -> dict[str, Any]:
        return {"input": counting(rank, 4), "kernel_size": 2}
