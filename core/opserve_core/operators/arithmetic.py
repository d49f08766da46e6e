"""This module defines the steps of arithmetic, which work cell by cell. Only pipelines have them."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeAlias, get_args

from numpy.typing import DTypeLike

from opserve_core.arrays.dtypes import ALL_DTYPES, BOOL, DTYPES, FLOAT_DTYPES, Dtype
from opserve_core.arrays.specs import Layout, TensorSpec, dense_strides, strides_like
from opserve_core.errors import ArgumentError, shown
from opserve_core.geometry.data_formats import DataFormat

from .call import Call, Field, Work
from .checks import check_dtype, check_shape, dtype_name
from .fields import BOOLEAN, NUMBER_OR_NAME, About, Schema, one_of
from .operands import FLOAT64, Arithmetic, Operation, as_scalar, checked_number, common_dtype, is_boolean, is_integer
from .problem import Family, Problem

_NAME: Schema = {"type": "string", "minLength": 1, "maxLength": 128}
_TYPED_NUMBER: Schema = {
    "type": "object",
    "properties": {"dtype": one_of(*DTYPES), "value": {"anyOf": [*NUMBER_OR_NAME, BOOLEAN]}},
    "required": ["dtype", "value"],
    "additionalProperties": False,
}
_OPERAND_FORMS = (_NAME, {"type": "number"}, BOOLEAN, _TYPED_NUMBER)

Operand: TypeAlias = Annotated[
    Any,
    About(
        'A tensor\'s name, or a number. "NaN", "Infinity" and "-Infinity" are numbers unless a tensor has that name. '
        "A map gives a number a type of its own.",
        _OPERAND_FORMS,
    ),
]
_Condition: TypeAlias = Annotated[Any, About("The name of a bool tensor.", _OPERAND_FORMS)]


@dataclass(kw_only=True)
class Elementwise(Call):
    """Such a call has operands of one shape, of which all but one may be numbers. Its rank is 0.

    No axis means more to it than another, so a request gives it no `data_format`. When a graph is checked, that
    attribute gets the format of the steps before it, to say where the channels are for `output_layout`.
    """

    family = Family.ELEMENTWISE
    operation: ClassVar[Operation]

    def __init_subclass__(cls) -> None:
        if "route" in vars(cls):
            cls.function_name, cls.summary = cls.route, str(cls.__doc__)

    @classmethod
    @functools.cache
    def fields(cls) -> Mapping[str, Field]:
        return {name: field for name, field in super().fields().items() if name != "data_format"}

    @classmethod
    @functools.cache
    def tensor_names(cls) -> tuple[str, ...]:
        return tuple(name for name in cls.fields() if name in cls.operation.operands)

    @classmethod
    @functools.cache
    def option_names(cls) -> tuple[str, ...]:
        return tuple(name for name in cls.fields() if name not in cls.operation.operands)

    @staticmethod
    def example(rank: int) -> dict[str, Any]:
        return {"input": _example_tensor("uint8", [0, 3, 200]), "other": 100}

    def rule(self, rank: int) -> Work:
        operands = {role: _checked_operand(value, role) for role, value in self.tensors().items()}
        tensors = {role: spec for role, spec in operands.items() if isinstance(spec, TensorSpec)}
        check_has_a_tensor(tensors)
        first, model = next(iter(tensors.items()))
        for role, spec in tensors.items():
            check_shape(spec, role, model.shape, f"like {first}, since tensors are not broadcast")
        arithmetic, dtype = self.typed(operands)
        output = TensorSpec(model.shape, dtype, self._result_strides(list(tensors.values())))
        return Work(DataFormat("N" * len(model.shape)), {"output": output}, output.size, arithmetic=arithmetic)

    def problem(self, rank: int) -> Problem:
        problem = super().problem(rank)
        inputs = {role: spec for role, spec in problem.inputs.items() if isinstance(spec, TensorSpec)}
        return dataclasses.replace(problem, inputs=inputs)

    def typed(self, operands: Mapping[str, Any]) -> tuple[Arithmetic, Dtype]:
        """Return what is computed from these specs and numbers, and the result's type."""
        return _typed(self.operation, operands)

    def _result_strides(self, tensors: list[TensorSpec]) -> tuple[int, ...]:
        shape, layout = tensors[0].shape, self.output_layout
        if layout is None:
            return strides_like(min(tensors, key=_repeated_axes), shape)
        if layout not in get_args(Layout):
            rule = 'use "row_major" or "channels_last"'
            raise ArgumentError(f"output_layout {shown(layout)} is unknown; {rule}", "output_layout")
        letters = self.data_format or ("NC" if len(shape) > 2 else "")
        return dense_strides(shape, letters.find("C") if layout == "channels_last" else -1)


def _example_tensor(dtype: str, values: list[Any]) -> dict[str, Any]:
    return {"dtype": dtype, "shape": [len(values)], "data": values}


def check_has_a_tensor(tensors: Mapping[str, Any]) -> None:
    if not tensors:
        raise ArgumentError("it has only numbers, and so no shape; at least one operand must be a tensor", "input")


def _checked_operand(value: object, role: str) -> Any:
    if not isinstance(value, TensorSpec):
        return checked_number(value, role)
    check_dtype(value, role, ALL_DTYPES)
    return value


def _check_is_boolean(operand: Any, role: str) -> None:
    if not is_boolean(operand):
        found = f"has dtype {operand.dtype}" if isinstance(operand, TensorSpec) else f"is {operand}"
        advice = "compare it first, as in (x != 0), and keep each comparison in parentheses"
        raise ArgumentError(f"{role} {found}, but it must be bool; {advice}", role)


def _typed(operation: Operation, operands: Mapping[str, Any]) -> tuple[Arithmetic, Dtype]:
    sides = operands["input"], operands["other"]
    common = common_dtype(sides)
    if operation is Operation.DIVIDE and common not in FLOAT_DTYPES:
        common = FLOAT64
    # Integers are compared exactly, even `uint64` with a signed type, which have only `float64` in common.
    is_exact = common not in FLOAT_DTYPES or (operation.compares and all(map(is_integer, sides)))
    numbers = {
        role: as_scalar(value, value.dtype if is_exact and common in FLOAT_DTYPES else common)
        for role, value in zip(("input", "other"), sides, strict=True)
        if not isinstance(value, TensorSpec)
    }
    if not isinstance(operands.get("condition"), TensorSpec | None):
        numbers["condition"] = as_scalar(operands["condition"], BOOL)
    return Arithmetic(operation, numbers, None if is_exact else common), BOOL if operation.compares else common


def _repeated_axes(spec: TensorSpec) -> int:
    """Count the axes along which a tensor is broadcast. Those say nothing of an order in memory."""
    return sum(length > 1 and stride == 0 for length, stride in zip(spec.shape, spec.strides, strict=True))


@dataclass
class _Binary(Elementwise):
    input: Operand
    other: Operand


class Add(_Binary):
    """Return `input + other`. Integers saturate."""

    route, operation = "add", Operation.ADD


class Subtract(_Binary):
    """Return `input - other`. Integers saturate."""

    route, operation = "subtract", Operation.SUBTRACT


class Multiply(_Binary):
    """Return `input * other`. Integers saturate."""

    route, operation = "multiply", Operation.MULTIPLY


class Divide(_Binary):
    """Return `input / other`, which is `float64` for integers."""

    route, operation = "divide", Operation.DIVIDE


class Equal(_Binary):
    """Return `input == other`."""

    route, operation = "equal", Operation.EQUAL


class NotEqual(_Binary):
    """Return `input != other`."""

    route, operation = "not_equal", Operation.NOT_EQUAL


class Less(_Binary):
    """Return `input < other`."""

    route, operation = "less", Operation.LESS


class LessEqual(_Binary):
    """Return `input <= other`."""

    route, operation = "less_equal", Operation.LESS_EQUAL


class Greater(_Binary):
    """Return `input > other`."""

    route, operation = "greater", Operation.GREATER


class GreaterEqual(_Binary):
    """Return `input >= other`."""

    route, operation = "greater_equal", Operation.GREATER_EQUAL


class _Logical(_Binary):
    """Truths are integers that saturate at 1, so their product is their `and`, and their sum is their `or`."""

    def typed(self, operands: Mapping[str, Any]) -> tuple[Arithmetic, Dtype]:
        for role, operand in operands.items():
            _check_is_boolean(operand, role)
        return super().typed(operands)

    @staticmethod
    def example(rank: int) -> dict[str, Any]:
        return {"input": _example_tensor("bool", [0, 0, 1, 1]), "other": _example_tensor("bool", [0, 1, 0, 1])}


class LogicalAnd(_Logical):
    """Return where both `input` and `other` are true."""

    route, operation = "logical_and", Operation.MULTIPLY


class LogicalOr(_Logical):
    """Return where `input` or `other` is true."""

    route, operation = "logical_or", Operation.ADD


@dataclass
class Where(Elementwise):
    """Return `input` where `condition` is true, and `other` elsewhere."""

    route, operation = "where", Operation.WHERE

    condition: _Condition
    input: Operand
    other: Operand

    def typed(self, operands: Mapping[str, Any]) -> tuple[Arithmetic, Dtype]:
        _check_is_boolean(operands["condition"], "condition")
        return super().typed(operands)

    @staticmethod
    def example(rank: int) -> dict[str, Any]:
        return {"condition": _example_tensor("bool", [1, 0, 1]), **Elementwise.example(rank)}


@dataclass
class Astype(Elementwise):
    """Return `input` in another type: rounded to the nearest, with ties to even, and saturated."""

    route, operation = "astype", Operation.ASTYPE

    input: Annotated[Any, About("A tensor's name.", [_NAME])]
    dtype: Annotated[DTypeLike, About("The result's type. An integer type refuses NaN.", [one_of(*DTYPES)])]

    def typed(self, operands: Mapping[str, Any]) -> tuple[Arithmetic, Dtype]:
        source, target = operands["input"].dtype, checked_dtype(self.dtype)
        if target == BOOL:
            return _typed(Operation.NOT_EQUAL, {**operands, "other": False})
        return Arithmetic(self.operation, {}, source if source in FLOAT_DTYPES else None), target

    @staticmethod
    def example(rank: int) -> dict[str, Any]:
        return {"input": _example_tensor("float32", [-1, 2.5, 300]), "dtype": "uint8"}


def checked_dtype(dtype: object) -> Dtype:
    """Return the type that `astype` is given, as a name or as a type of Python's, NumPy's or PyTorch's."""
    if (name := dtype_name(dtype)) not in DTYPES:
        raise ArgumentError(f"dtype {shown(dtype)} is unknown; use {', '.join(DTYPES)}", "dtype")
    return DTYPES[name]


DEFINITIONS: tuple[type[Elementwise], ...] = (
    *(Add, Subtract, Multiply, Divide),
    *(Equal, NotEqual, Less, LessEqual, Greater, GreaterEqual),
    *(LogicalAnd, LogicalOr, Where, Astype),
)
