"""The shape of each request. Pydantic checks which fields are there, and the tensors' headers.

Fields marked `SkipValidation` are typed for the OpenAPI document alone: `opserve_kernels` holds their rules.
"""

from typing import TYPE_CHECKING, Annotated, Any, Generic, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SkipValidation, Strict, model_validator
from pydantic.json_schema import SkipJsonSchema

from opserve_client.wire import DTYPES
from opserve_kernels.geometry import WINDOW_MAX
from opserve_kernels.tensors import Layout

T = TypeVar("T")  # a tensor, its header, or in a pipeline its name

if TYPE_CHECKING:
    DtypeName = str
else:
    DtypeName = Literal[tuple(DTYPES)]


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


Length = Annotated[int, Strict(), Field(ge=0, lt=2**63), BeforeValidator(_whole)]
Lengths = Annotated[list[Length], Field(fail_fast=True)]
Name = Annotated[str, Strict(), Field(min_length=1, max_length=128)]
Positive = Annotated[int, Field(ge=1, le=WINDOW_MAX)]
Cells = Annotated[int, Field(ge=0, le=WINDOW_MAX)]
Ints = Positive | list[Positive]
Pair = Annotated[list[Cells], Field(min_length=2, max_length=2)]
Padding = Cells | list[Cells] | list[Pair] | Literal["valid", "same"]

_PER_AXIS = "An integer, a list of one, or a list with one entry per axis."
_KERNEL = f"The window's size. {_PER_AXIS}"
_STRIDE = f"The step between windows. {_PER_AXIS}"
_POOL_STRIDE = f"{_STRIDE} By default, kernel_size."
_DILATION = f"The step between a window's taps. {_PER_AXIS}"
_PADDING = 'Cells added on both sides; or one [before, after] pair per axis; or "valid" or "same".'
_PLANES = "(N, C, spatial axes) or (C, spatial axes)."
_INDICES = "int64 or int32 positions, each flat within its own (n, c) plane."
_GRADIENT = "The gradient of the forward call's output."


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        known = cls.model_fields
        # Only the first unknown field is reported, and describing thousands would hold the GIL for long.
        unknown = next(({name: None} for name in given if name not in known), {})
        return {name: given[name] for name in known if given.get(name) is not None} | unknown


class TensorHeader(Fields):
    """A tensor without its data."""

    dtype: DtypeName
    shape: Lengths
    strides: Lengths | None = Field(None, description="In elements. With these, data is the storage of a view.")
    data: SkipJsonSchema[Any] = None


class Tensor(TensorHeader):
    """A tensor."""

    data: str | list[Any] = Field(
        description="Little-endian, row-major bytes: base64 in JSON, a bin in msgpack. Or a flat or nested list of "
        'numbers, with "NaN", "Infinity" and "-Infinity" as strings.'
    )


class Placement(Fields):
    device: SkipValidation[int | str | None] = Field(
        "auto", description='A GPU\'s index, -1 or "cpu", "cuda" (the least busy GPU), "cuda:N" or "auto".'
    )
    output_layout: SkipValidation[Layout | None] = Field(
        "row_major", description="With channels_last, the reply's tensors have strides."
    )


class _PoolWindow(Fields):
    kernel_size: SkipValidation[Ints] = Field(description=_KERNEL)
    stride: SkipValidation[Ints | None] = Field(None, description=_POOL_STRIDE)
    padding: SkipValidation[Padding | None] = Field(0, description=_PADDING)
    dilation: SkipValidation[Ints | None] = Field(1, description=_DILATION)
    ceil_mode: SkipValidation[bool | None] = Field(False, description="Count a last window that overhangs the input.")


class MaxPool(_PoolWindow, Generic[T]):
    input: T = Field(description=_PLANES)
    return_indices: SkipValidation[bool | None] = Field(True, description="Also say where each maximum is.")
    indices_dtype: SkipValidation[Literal["int64", "int32"] | None] = "int64"


class MaxPoolBackward(_PoolWindow, Generic[T]):
    grad_output: T = Field(description=_GRADIENT)
    indices: T = Field(description=_INDICES)
    input_shape: SkipValidation[list[Cells]] = Field(description="The shape of the forward call's input.")


class MaxUnpool(Fields, Generic[T]):
    input: T = Field(description=_PLANES)
    indices: T = Field(description=_INDICES)
    kernel_size: SkipValidation[Ints | None] = Field(None, description=f"{_KERNEL} Give this, output_size or both.")
    stride: SkipValidation[Ints | None] = Field(None, description=_POOL_STRIDE)
    padding: SkipValidation[Cells | list[Cells] | None] = Field(0, description=f"The pooling's padding. {_PER_AXIS}")
    output_size: SkipValidation[list[Cells] | None] = Field(None, description="The spatial sizes, or the whole shape.")


class MaxUnpoolBackward(Fields, Generic[T]):
    grad_output: T = Field(description=_GRADIENT)
    indices: T = Field(description=_INDICES)


class _Convolution(Fields, Generic[T]):
    input: T = Field(description=_PLANES)
    weight: T = Field(description="(C x multiplier, 1, kernel axes).")
    kernel_size: SkipValidation[Ints | None] = Field(None, description="If given, it must be the weight's.")
    stride: SkipValidation[Ints | None] = Field(1, description=_STRIDE)
    padding: SkipValidation[Padding | None] = Field(0, description=_PADDING)
    dilation: SkipValidation[Ints | None] = Field(1, description=_DILATION)


class DepthwiseConv(_Convolution[T], Generic[T]):
    bias: T | None = Field(None, description="One value per output channel.")


class DepthwiseConvBackward(_Convolution[T], Generic[T]):
    grad_output: T = Field(description=_GRADIENT)


class StepHead(Fields):
    name: Name = Field(description="Later steps and `outputs` call this step's results <name>.<result>.")
    op: Name = Field(description="An operator, as its route spells it.")


class Pipeline(Placement, Generic[T]):
    tensors: dict[Name, T] = Field(description="The inputs, by name.")
    steps: list[dict[str, Any]] = Field(min_length=1, fail_fast=True, description="Run in order.")
    outputs: list[Name] = Field(min_length=1, fail_fast=True, description="The steps' results to send back.")
