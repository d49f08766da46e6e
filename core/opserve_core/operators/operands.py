"""This module says what a step of arithmetic computes, reads its numbers, and works out its types as NumPy 2 does."""

import enum
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opserve_core.arrays.dtypes import BFLOAT16, BOOL, DTYPES, FLOAT_DTYPES, Dtype, limits
from opserve_core.errors import ArgumentError, shown
from opserve_core.wire.formats import WireError
from opserve_core.wire.lists import from_list, to_list

FLOAT16, FLOAT32, FLOAT64 = map(np.dtype, ("float16", "float32", "float64"))
_WIDER_INTEGERS = tuple(map(np.dtype, ("int16", "int32", "int64", "uint64")))

# A number that has no type of its own is weak: it takes the type of the tensor beside it, if that is of its kind.
Weak: TypeAlias = bool | int | float


class Operation(enum.Enum):
    """An operation is what a back end does with each cell. Its value is the name of NumPy's function."""

    ADD = "add"
    SUBTRACT = "subtract"
    MULTIPLY = "multiply"
    DIVIDE = "divide"
    EQUAL = "equal"
    NOT_EQUAL = "not_equal"
    LESS = "less"
    LESS_EQUAL = "less_equal"
    GREATER = "greater"
    GREATER_EQUAL = "greater_equal"
    WHERE = "where"
    ASTYPE = "astype"

    @property
    def operands(self) -> tuple[str, ...]:
        """Return the roles of its operands, in order."""
        if self is Operation.WHERE:
            return "input", "other", "condition"
        return ("input",) if self is Operation.ASTYPE else ("input", "other")

    @property
    def compares(self) -> bool:
        return self.value.startswith(("less", "greater")) or self.value.endswith("equal")


class Arithmetic(NamedTuple):
    """This is what an elementwise problem computes. The exact result is rounded to the output's type, and saturates."""

    operation: Operation
    numbers: Mapping[str, Any]  # These are NumPy scalars, for the operands that are not among the problem's inputs.
    float_dtype: Dtype | None  # `input` and `other` are first converted to this. With None, they are exact integers.


def named_number(value: object) -> float | None:
    """Return NaN or an infinity for a string that spells it as a tensor's data may, and otherwise None."""
    try:
        return float(from_list([value], FLOAT64, [1])[0]) if isinstance(value, str) else None
    except WireError:
        return None


def is_number(value: object) -> bool:
    """Return whether an operand is a number: Python's own, or any library's scalar or array of no axes."""
    return isinstance(value, numbers.Real) or (getattr(value, "shape", None) == () and hasattr(value, "item"))


def plain_number(value: Any, field: str) -> Any:
    """Return a number as a request spells it. One that has a type, as NumPy's scalars do, becomes a map."""
    if hasattr(value, "dtype"):
        name = getattr(value.dtype, "name", str(value.dtype).removeprefix("torch."))
        plain = {"dtype": name, "value": plain_number(value.item(), field) if name in DTYPES else None}
        checked_number(plain, field)
        return plain
    if isinstance(value, int):
        return checked_number(value if isinstance(value, bool) else int(value), field)
    return to_list(np.array([float(value)]))[0]


def checked_number(value: object, field: str) -> Any:
    """Read a request's number. Return a weak one as Python's own, and one that has a type as NumPy's scalar."""
    if isinstance(value, dict) and value.keys() == {"dtype", "value"}:
        return _typed_number(value["dtype"], value["value"], field)
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise ArgumentError(f"{field} is an integer of more than 64 bits; write it as a float", field)
    if isinstance(value, Weak):
        return value
    if (named := named_number(value)) is None:
        raise ArgumentError(f"{field} must be a tensor's name or a number, not {shown(value)}", field)
    return named


def _typed_number(name: object, value: object, field: str) -> Any:
    if not isinstance(name, str) or name not in DTYPES:
        raise ArgumentError(f"{field} has dtype {shown(name)}; use {', '.join(DTYPES)}", field)
    try:
        if isinstance(value, Weak | str):
            return from_list([value], DTYPES[name], [1])[0]
    except WireError:
        pass
    raise ArgumentError(f"{field} has the value {shown(value)}, which is not one of {name}", field)


def common_dtype(operands: Sequence[Any]) -> Dtype:
    """Return the type that NumPy 2 gives to some tensors and numbers together. `bfloat16` goes as `float16` does."""
    kinds = [getattr(operand, "dtype", operand) for operand in operands]
    halves = {kind for kind in kinds if isinstance(kind, np.dtype) and kind in (FLOAT16, BFLOAT16)}
    # Only a weak number's kind counts, so a zero stands for it. NumPy would give a lone large integer another type.
    common = np.result_type(
        *((FLOAT16 if kind in halves else kind) if isinstance(kind, np.dtype) else type(kind)() for kind in kinds)
    )
    if common == FLOAT16 and BFLOAT16 in halves:
        return FLOAT32 if FLOAT16 in halves else BFLOAT16
    return common


def is_integer(operand: Any) -> bool:
    """Return whether a tensor or a number is of an integer type or of `bool`."""
    return operand.dtype not in FLOAT_DTYPES if hasattr(operand, "dtype") else isinstance(operand, int)


def is_boolean(operand: Any) -> bool:
    return bool(operand.dtype == BOOL) if hasattr(operand, "dtype") else isinstance(operand, bool)


def as_scalar(number: Any, dtype: Dtype) -> Any:
    """Return a number as a scalar of `dtype`. An integer that an integer type cannot hold gets a wider one."""
    if dtype in FLOAT_DTYPES:
        with np.errstate(all="ignore"):
            return np.array(float(number)).astype(dtype)[()]
    whole = int(number)
    return next(each for each in (dtype, *_WIDER_INTEGERS) if limits(each)[0] <= whole <= limits(each)[1]).type(whole)
