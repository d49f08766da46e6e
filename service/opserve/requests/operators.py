"""The operator table. Routes, /shape, OpenAPI, /operators, pipeline steps and /v2 models all follow from it."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, get_args

from pydantic import BaseModel, create_model

from opserve_kernels import problems

from . import examples, schemas


@functools.cache
def _model(fields: Any, tensor: Any, extra: type[BaseModel], suffix: str) -> type[BaseModel]:
    return create_model(fields.__name__ + suffix, __base__=(extra, fields[tensor]))


@dataclass(frozen=True)
class Family:
    """An operator at every rank."""

    pattern: str
    summary: str
    fields: type[BaseModel]
    rule: Callable[..., problems.Problem]  # takes the rank, then the fields by name with specs for tensors
    results: tuple[str, ...]
    example: Callable[[int], dict[str, Any]]


@dataclass(frozen=True)
class Operator:
    name: str
    rank: int
    family: Family

    @functools.cached_property
    def tensors(self) -> Mapping[str, bool]:
        """Its tensor fields, and whether each is required."""
        variable: object = vars(schemas)["T"]
        fields = self.family.fields.model_fields.items()
        return {name: f.is_required() for name, f in fields if variable in (f.annotation, *get_args(f.annotation))}

    @property
    def summary(self) -> str:
        return self.family.summary.format(self.rank)

    @property
    def example(self) -> dict[str, Any]:
        """A small request that runs."""
        return self.family.example(self.rank)

    @property
    def request_model(self) -> type[BaseModel]:
        return _model(self.family.fields, schemas.Tensor, schemas.Placement, "Request")

    @property
    def header_model(self) -> type[BaseModel]:
        """A request without its tensors' data."""
        return _model(self.family.fields, schemas.TensorHeader, schemas.Placement, "ShapeRequest")

    @property
    def step_model(self) -> type[BaseModel]:
        return _model(self.family.fields, schemas.Name, schemas.StepHead, "Step")


FAMILIES = (
    Family(
        "maxpool{}d",
        "{}d max pooling",
        schemas.MaxPool,
        problems.max_pool,
        ("output", "indices"),
        examples.max_pool,
    ),
    Family(
        "maxunpool{}d",
        "{}d max unpooling",
        schemas.MaxUnpool,
        problems.max_unpool,
        ("output",),
        examples.max_unpool,
    ),
    Family(
        "depthwise_conv{}d",
        "{}d depthwise convolution",
        schemas.DepthwiseConv,
        problems.depthwise_conv,
        ("output",),
        examples.depthwise_conv,
    ),
    Family(
        "maxpool{}d_backward",
        "The gradient of {}d max pooling",
        schemas.MaxPoolBackward,
        problems.max_pool_backward,
        ("grad_input",),
        examples.max_pool_backward,
    ),
    Family(
        "maxunpool{}d_backward",
        "The gradient of {}d max unpooling",
        schemas.MaxUnpoolBackward,
        problems.max_unpool_backward,
        ("grad_input",),
        examples.max_unpool_backward,
    ),
    Family(
        "depthwise_conv{}d_backward",
        "The gradients of {}d depthwise convolution",
        schemas.DepthwiseConvBackward,
        problems.depthwise_conv_backward,
        ("grad_input", "grad_weight", "grad_bias"),
        examples.depthwise_conv_backward,
    ),
)

OPERATORS = {
    (name := family.pattern.format(rank)): Operator(name, rank, family) for family in FAMILIES for rank in (1, 2, 3)
}
