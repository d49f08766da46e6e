"""This module says what an operator's definition is: a dataclass whose fields are its arguments, and whose instances
are calls.
"""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, get_args, get_type_hints

from opserve_core.arrays.dtypes import Dtype
from opserve_core.arrays.specs import Array, Layout, TensorSpec, dense_strides, is_channels_last, strides_like
from opserve_core.devices import Device
from opserve_core.errors import ArgumentError, shown
from opserve_core.geometry.data_formats import (
    DataFormat,
    data_format_of,
    format_along,
    likelier_format,
    may_be_colour_picture,
)
from opserve_core.geometry.footprints import Footprint
from opserve_core.geometry.padding_modes import PaddingMode
from opserve_core.geometry.windows import Axis
from opserve_core.statistics.base import Statistic

from .checks import check_dtype
from .fields import About, Axes, DataFormatName, Schema
from .missing import Missing
from .operands import Arithmetic
from .problem import Family, Problem


class Field(NamedTuple):
    """A field is an argument, as a request has it."""

    about: str
    forms: Sequence[Schema]
    default: Any  # MISSING if it is required

    @property
    def is_required(self) -> bool:
        return self.default is MISSING


class Work(NamedTuple):
    """Work is what an operator's rule finds out about a call. `Problem` describes the fields."""

    data_format: DataFormat
    outputs: dict[str, TensorSpec]
    taps: int
    axes: tuple[Axis, ...] = ()
    padding_mode: PaddingMode = PaddingMode.NONE
    footprint: Footprint | None = None
    missing: Missing | None = None
    statistic: Statistic | None = None
    arithmetic: Arithmetic | None = None
    sigmas: tuple[float, ...] = ()


@dataclass(kw_only=True)
class Call(ABC):
    # In these three, {} stands for the rank.
    route: ClassVar[str]
    function_name: ClassVar[str]
    summary: ClassVar[str]

    results: ClassVar[tuple[str, ...]] = ("output",)  # These are all that it can give, in order.
    family: ClassVar[Family]
    statistic_type: ClassVar[type[Statistic] | None] = None  # A pooling's rule makes one, with the call's parameters.
    # The gradient's fields are named after this call's arguments and results, and it gives grad_<name> for a tensor.
    gradient: ClassVar["type[Call] | None"] = None

    data_format: DataFormatName = None
    output_layout: Layout | None = None
    device: Device = None
    out: Array | tuple[Array, ...] | None = None

    @abstractmethod
    def rule(self, rank: int) -> Work:
        """Check the arguments, with a `TensorSpec` for each tensor, and say what the call gives and costs."""

    @staticmethod
    @abstractmethod
    def example(rank: int) -> dict[str, Any]:
        """Return a small request that runs."""

    @classmethod
    @functools.cache
    def fields(cls) -> Mapping[str, Field]:
        """Return the arguments that belong to the operator, and not to where and how it runs."""
        hints, found = get_type_hints(cls, include_extras=True), {}
        for field in sorted(dataclasses.fields(cls), key=lambda field: field.kw_only is True):
            for about in getattr(hints[field.name], "__metadata__", ()):
                assert isinstance(about, About)
                default = field.default if about.request_default is None else about.request_default
                found[field.name] = Field(about.text, about.forms, default)
        return found

    @classmethod
    @functools.cache
    def tensor_names(cls) -> tuple[str, ...]:
        return tuple(name for name, field in cls.fields().items() if not field.forms)

    @classmethod
    @functools.cache
    def listed_tensor_names(cls) -> tuple[str, ...]:
        """Return the tensors' names in the order that /operators and /v2 list them."""
        return tuple(sorted(cls.tensor_names(), key=lambda name: name not in ("input", "weight")))

    @classmethod
    @functools.cache
    def option_names(cls) -> tuple[str, ...]:
        return tuple(name for name, field in cls.fields().items() if field.forms)

    def tensors(self) -> dict[str, Any]:
        """Return the call's tensors by name, without the optional ones that were left out."""
        given, fields = vars(self), self.fields()
        return {
            name: given[name] for name in self.tensor_names() if given[name] is not None or fields[name].is_required
        }

    def options(self) -> dict[str, Any]:
        given = vars(self)
        return {name: given[name] for name in self.option_names()}

    def result_names(self) -> tuple[str, ...]:
        """Return the results that this call asks for."""
        return self.results

    def indices_target(self) -> Array | None:
        """Return the caller's array for the result `indices`, as `out` is for the others."""
        return None

    def problem(self, rank: int) -> Problem:
        """Check a call that has a `TensorSpec` for each tensor, and return its problem."""
        name = self.route.format(rank)
        try:
            work = self.rule(rank)
        except ArgumentError as error:
            raise ArgumentError(f"{name}: {error}{self._advice_on_axes(rank, error.field)}", error.field) from None
        return Problem(
            name,
            self.family,
            work.statistic,
            rank,
            work.data_format,
            inputs=MappingProxyType(self.tensors()),
            outputs=MappingProxyType(work.outputs),
            axes=(Axis(),) * (3 - len(work.axes)) + work.axes,
            taps=work.taps,
            padding_mode=work.padding_mode,
            footprint=work.footprint,
            missing=work.missing,
            arithmetic=work.arithmetic,
            sigmas=(0.0,) * (3 - len(work.sigmas)) + work.sigmas if work.sigmas else (),
        )

    def _advice_on_axes(self, rank: int, refused_field: str | None) -> str:
        input = self.tensors().get("input")
        if self.names_its_axes or refused_field not in ("kernel_size", "weight") or not isinstance(input, TensorSpec):
            return ""
        likelier = likelier_format(input.shape, rank)
        return f'. If the input has its channels last, give data_format "{likelier}"' if likelier else ""

    def check_tensor(self, spec: TensorSpec, field: str, rank: int, dtypes: Sequence[Dtype]) -> DataFormat:
        """Check a tensor's type and axes, and say which axis is which."""
        check_dtype(spec, field, dtypes)
        if field == "input":
            self.check_is_no_picture(spec, field, rank)
        return data_format_of(spec.shape, field, rank, self.data_format)

    @property
    def names_its_axes(self) -> bool:
        """Return whether the caller has said which axes are the spatial ones."""
        return self.data_format is not None

    def check_is_no_picture(self, spec: TensorSpec, subject: str, rank: int) -> None:
        """Refuse a tensor that may be a colour picture, unless the call says how to read it."""
        if self.names_its_axes or not may_be_colour_picture(spec, rank):
            return
        batch, (first, second, last) = "N" * (len(spec.shape) - 3), spec.shape[-3:]
        raise ArgumentError(
            f"{subject} has shape {list(spec.shape)}, which can be read in two ways; give data_format "
            f'"{batch}HWC" for {first} x {second} pixels of {last} colours, or "{batch}CHW" for {first} planes of '
            f"{second} x {last} cells",
            "data_format",
        )

    def result_like(self, model: TensorSpec, shape: tuple[int, ...], data_format: DataFormat) -> TensorSpec:
        """Return a result with the dtype of `model`, and its memory order unless the call names a layout."""
        layout = self.output_layout
        if layout is not None and layout not in get_args(Layout):
            rule = 'use "row_major" or "channels_last"'
            raise ArgumentError(f"output_layout {shown(layout)} is unknown; {rule}", "output_layout")
        if layout == "channels_last" and self.data_format is not None:
            raise ArgumentError("data_format already says where channels lie; leave out output_layout", "data_format")
        if layout == "row_major":
            return TensorSpec(shape, model.dtype)
        channels = data_format.letters.find("C")
        if layout == "channels_last":
            return TensorSpec(shape, model.dtype, dense_strides(shape, channels))
        fastest = channels if channels >= 0 and is_channels_last(data_format.volume(model)) else -1
        return TensorSpec(shape, model.dtype, strides_like(model, shape, fastest))


@dataclass(kw_only=True)
class CallWithAxes(Call):
    """Such a call treats all planes alike, so any of its tensors' axes may be the spatial ones."""

    axes: Axes = None

    @property
    def names_its_axes(self) -> bool:
        return super().names_its_axes or self.axes is not None

    def check_tensor(self, spec: TensorSpec, field: str, rank: int, dtypes: Sequence[Dtype]) -> DataFormat:
        if self.axes is None:
            return super().check_tensor(spec, field, rank, dtypes)
        if self.data_format is not None:
            raise ArgumentError("axes and data_format both say which axes are spatial; give one of them", "axes")
        if self.output_layout == "channels_last":
            raise ArgumentError("with axes there are no channels; leave out output_layout", "output_layout")
        check_dtype(spec, field, dtypes)
        return format_along(spec.shape, field, rank, self.axes)


class Operator(NamedTuple):
    """An operator is a definition at one rank."""

    definition: type[Call]
    rank: int

    @property
    def name(self) -> str:
        """Return the name as its route spells it."""
        return self.definition.route.format(self.rank)

    @property
    def function_name(self) -> str:
        return self.definition.function_name.format(self.rank)

    @property
    def summary(self) -> str:
        return self.definition.summary.format(self.rank)

    @property
    def family(self) -> Family:
        return self.definition.family

    @property
    def has_route(self) -> bool:
        """Return whether it can be called alone. Arithmetic is only ever a pipeline's step."""
        return self.family is not Family.ELEMENTWISE

    @property
    def is_exact(self) -> bool:
        return self.family.is_exact(self.definition.statistic_type)

    @property
    def tensors(self) -> tuple[str, ...]:
        return self.definition.listed_tensor_names()

    @property
    def results(self) -> tuple[str, ...]:
        return self.definition.results

    @property
    def example(self) -> dict[str, Any]:
        return self.definition.example(self.rank)

    def problem(self, **request: Any) -> Problem:
        """Return the problem for a request's fields, with a `TensorSpec` for each tensor."""
        defaults = {name: field.default for name, field in self.definition.fields().items() if not field.is_required}
        return self.definition(**(defaults | request)).problem(self.rank)
