"""This module emits the operations of arithmetic on vectors of any two types. Integers saturate."""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from opserve_core.arrays.dtypes import BFLOAT16, FLOAT_DTYPES, Dtype, limits
from opserve_core.operators.operands import Operation

from .code import F32, F64, I8, I32, Value
from .elements import Element
from .machine import machine

_SIGNS = {
    Operation.EQUAL: "==",
    Operation.NOT_EQUAL: "!=",
    Operation.LESS: "<",
    Operation.LESS_EQUAL: "<=",
    Operation.GREATER: ">",
    Operation.GREATER_EQUAL: ">=",
}
_OF_FLOATS: dict[Operation, Callable[[Value, Value], Value]] = {
    Operation.ADD: operator.add,
    Operation.SUBTRACT: operator.sub,
    Operation.MULTIPLY: operator.mul,
    Operation.DIVIDE: operator.truediv,
}
# These costs count instructions.
DIVISION = 16  # It takes this many to divide one register.
SCALAR_LANE = 12  # It takes this many for a lane that the processor has no vector instruction for.


class _Integers(NamedTuple):
    """This is a type of integers in registers. It may have 128 bits."""

    bits: int
    is_signed: bool

    @classmethod
    def holding(cls, dtypes: Sequence[Dtype]) -> "_Integers":
        """Return the narrowest type that holds every value of these."""
        common = np.result_type(*dtypes)
        return cls(128, True) if common in FLOAT_DTYPES else cls(8 * common.itemsize, common.kind == "i")

    @property
    def limits(self) -> tuple[int, int]:
        return (-(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1) if self.is_signed else (0, 2**self.bits - 1)

    def call(self, name: str, left: Value, right: Value | int) -> Value:
        """Call the signed or the unsigned form of one of LLVM's functions."""
        left, right = left.code.unify(left, right)
        return left.code.call("us"[self.is_signed] + name, left.raw.type, [left.raw.type], left, right)

    def saturated(self, integers: Value, target: Element) -> Value:
        if target.lowest > self.limits[0]:
            integers = self.call("max", integers, int(target.lowest))
        if target.highest < self.limits[1]:
            integers = self.call("min", integers, int(target.highest))
        return _resized(integers, 8 * target.size, self.is_signed)


def _resized(integers: Value, bits: int, is_signed: bool) -> Value:
    widens_with_zeros = not is_signed and bits > integers.scalar.width
    return integers.cast("zext", ir.IntType(bits)) if widens_with_zeros else integers.resized(ir.IntType(bits))


def _as_floats(source: Element, cells: Value, scalar: object) -> Value:
    if source.is_real:
        return cells.resized(scalar)
    if source.size < 4:
        return source.extended(cells, I32).cast("sitofp", scalar)
    return cells.cast("uitofp" if source.is_unsigned else "sitofp", scalar)


def _sticky(source: Element, cells: Value) -> Value:
    """Return 64-bit integers that float64 holds, and that round to a narrower float as these do."""
    is_small = cells.within(2**53) if source.is_unsigned else (cells + 2**53).within(2**54)
    return is_small.select(cells, (cells | ((cells & 0x7FF) + 0x7FF)) & ~0x7FF)


def _converted(source: Element, cells: Value, target: Element) -> Value:
    """Return the cells in the target's type, as they are in memory."""
    if source.is_real:
        return target.rounded(cells if target.is_real or target.size < 4 else cells.resized(F64))
    if not target.is_real:
        return _Integers.holding([source.dtype]).saturated(cells, target)
    if target.dtype != BFLOAT16 or source.size < 4:  # An integer that float32 rounds is too large for float16.
        return target.narrow(_as_floats(source, cells, target.working))
    return target.rounded(_as_floats(source, _sticky(source, cells) if source.size == 8 else cells, F64))


def _of_integers(operation: Operation, kind: _Integers, left: Value, right: Value, target: Element) -> Value:
    if operation is not Operation.MULTIPLY:
        return kind.saturated(kind.call("add.sat" if operation is Operation.ADD else "sub.sat", left, right), target)
    if target.highest == 1:
        return left & right
    # Where the factors need 128 bits, one is signed and both have 64, so their product fits too.
    wide = kind._replace(bits=min(128, 2 * kind.bits))
    left, right = (_resized(side, wide.bits, kind.is_signed) for side in (left, right))
    return wide.saturated(left * right, target)


def computed(
    operation: Operation, float_dtype: Dtype | None, sources: Sequence[Element], cells: Sequence[Value], target: Element
) -> Value:
    """Return a vector of results as it is in memory, from a vector of each operand. `Arithmetic` gives the rules."""
    code, sides = target.code, list(zip(sources[:2], cells, strict=False))
    if operation is Operation.ASTYPE:
        return _converted(*sides[0], target)
    if float_dtype is not None:
        left, right = (_as_floats(*side, F64 if float_dtype.itemsize == 8 else F32) for side in sides)
        if operation.compares:  # NaN is unequal to everything, and fails every other comparison.
            comparison = "fcmp_unordered" if operation is Operation.NOT_EQUAL else "fcmp_ordered"
            return code.emit(comparison, _SIGNS[operation], left, right).cast("zext", I8)
        if operation is Operation.WHERE:
            return target.narrow(cells[2].equals(0).select(right, left), exact=True)
        return target.narrow(_OF_FLOATS[operation](left, right))
    kind = _Integers.holding([source.dtype for source in sources[:2]])
    left, right = (_resized(side, kind.bits, not source.is_unsigned) for source, side in sides)
    if operation.compares:
        comparison = "icmp_signed" if kind.is_signed else "icmp_unsigned"
        return code.emit(comparison, _SIGNS[operation], left, right).cast("zext", I8)
    if operation is Operation.WHERE:
        return kind.saturated(cells[2].equals(0).select(right, left), target)
    return _of_integers(operation, kind, left, right, target)


def instructions_for(operation: Operation, float_dtype: Dtype | None, dtypes: Sequence[Dtype], lanes: int) -> float:
    """Count about the instructions that `computed` emits. `dtypes` are the operands' types, and last the output's."""
    is_integer = [dtype not in FLOAT_DTYPES for dtype in dtypes]
    widest = max(4 * (float_dtype is not None), *(dtype.itemsize for dtype in (*dtypes, float_dtype or dtypes[0])))
    registers = machine().registers_for(lanes * widest)
    count = registers * (2 * len(set(dtypes)) + DIVISION * (operation is Operation.DIVIDE))
    if operation is Operation.MULTIPLY and float_dtype is None:
        count *= 4
    has_long_integers = any(limits(dtype)[1] > 2**32 for dtype in dtypes if dtype not in FLOAT_DTYPES)
    needs_128_bits = all(is_integer) and (operation is Operation.MULTIPLY or _Integers.holding(dtypes).bits > 64)
    return count + SCALAR_LANE * lanes * (has_long_integers and (needs_128_bits or not all(is_integer)))
