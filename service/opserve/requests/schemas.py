"""This module describes each request. Pydantic checks which fields are there, and the tensors' headers.

An operator's other fields are typed for the OpenAPI document alone: its definition holds their rules.
"""

import functools
from typing import TYPE_CHECKING, Annotated, Any, Generic, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SkipValidation,
    Strict,
    create_model,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema, WithJsonSchema

from opserve_core.arrays.dtypes import DTYPES
from opserve_core.arrays.specs import Layout
from opserve_core.operators import Call, Operator

T = TypeVar("T")  # This is a tensor, or its header.

if TYPE_CHECKING:
    DtypeName = str
else:
    DtypeName = Literal[tuple(DTYPES)]


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


Length = Annotated[int, Strict(), Field(ge=0, lt=2**63), BeforeValidator(_whole)]
Lengths = Annotated[list[Length], Field(fail_fast=True)]
Name = Annotated[str, Strict(), Field(min_length=1, max_length=128)]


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
    """A header is a tensor without its data."""

    dtype: DtypeName
    shape: Lengths
    strides: Lengths | None = Field(None, description="In elements. With these, data is the storage of a view.")
    data: SkipJsonSchema[Any] = None


class Tensor(TensorHeader):
    """A tensor is an array of numbers, with its type and its shape."""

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


class StepHead(Fields):
    name: Name = Field(description="Later steps and `outputs` call this step's results <name>.<result>.")
    op: Name = Field(description="An operator, as its route spells it.")


class PipelineRequest(Placement, Generic[T]):
    data_format: SkipValidation[str | None] = Field(
        None, description="For the steps that do not say which axes are spatial."
    )
    axes: SkipValidation[int | list[int] | None] = Field(
        None, description="For the steps that do not say which axes are spatial."
    )
    tensors: dict[Name, T] = Field(description="The inputs, by name.")
    steps: list[dict[str, Any]] = Field(min_length=1, fail_fast=True, description="Run in order.")
    outputs: list[Name] = Field(min_length=1, fail_fast=True, description="The steps' results to send back.")


@functools.cache
def _model(definition: type[Call], tensor_type: Any, base: type[BaseModel], suffix: str) -> type[BaseModel]:
    fields: dict[str, Any] = {}
    annotation: Any
    for name, field in definition.fields().items():
        if field.forms:
            forms = [*field.forms] if field.is_required else [*field.forms, {"type": "null"}]
            annotation = Annotated[Any, WithJsonSchema({"anyOf": forms} if len(forms) > 1 else dict(forms[0]))]
        else:
            annotation = tensor_type if field.is_required else tensor_type | None
        fields[name] = annotation, Field(... if field.is_required else field.default, description=field.about)
    return create_model(definition.__name__ + suffix, __base__=base, **fields)


def request_model(operator: Operator) -> type[BaseModel]:
    return _model(operator.definition, Tensor, Placement, "Request")


def header_model(operator: Operator) -> type[BaseModel]:
    """Return the model of a request without its tensors' data."""
    return _model(operator.definition, TensorHeader, Placement, "ShapeRequest")


def step_model(operator: Operator) -> type[BaseModel]:
    """Return the model of a pipeline's step, which names its tensors."""
    return _model(operator.definition, Name, StepHead, "Step")
