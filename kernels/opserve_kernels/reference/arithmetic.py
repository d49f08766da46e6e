"""This module defines the steps of arithmetic, a block of cells at a time."""

from typing import NoReturn

import numpy as np

from opserve_core.arrays.dtypes import FLOAT_DTYPES, Dtype, limits, sum_dtype
from opserve_core.errors import ArgumentError
from opserve_core.operators.operands import Operation
from opserve_core.operators.problem import Problem
from opserve_kernels.runtime.blocks import blocks

from .patches import BLOCK_CELLS, Tensor, normalised
from .rounding import rounded


def refuse_nan(problem: Problem) -> NoReturn:
    """Raise the error for a NaN that was to become an integer."""
    message = f"input has a NaN, which {problem.outputs['output'].dtype} cannot hold"
    raise ArgumentError(f"{problem.name}: {message}; replace it first, as where(x == x, x, 0) does", "input")


def _as_odd_float64(integers: Tensor) -> Tensor:
    """Convert integers, so that rounding them again to a narrower float is right. Lost bits make the last bit 1."""
    if integers.itemsize < 8:
        return integers.astype(np.float64)
    low_bits = integers & 0x7FF
    sticky = (integers - low_bits) | np.where(low_bits == 0, low_bits, 0x800)
    return np.where((integers < 2**53) & (integers > -(2**53)), integers, sticky).astype(np.float64)


def _from_integers(integers: Tensor, dtype: Dtype) -> Tensor:
    if dtype in FLOAT_DTYPES:
        return integers.astype(dtype) if dtype == np.float64 else rounded(_as_odd_float64(integers), dtype)
    return np.asarray(integers.clip(*limits(dtype)), dtype)


def _exact_dtype(operation: Operation, sides: list[Tensor]) -> Dtype:
    """Return a type in which an operation on these integers cannot overflow. Python's own integers never do."""
    if operation is Operation.ASTYPE and sides[0].itemsize == 8:
        return sides[0].dtype
    bits = [8 * side.itemsize for side in sides]
    return np.dtype("int64" if (sum(bits) if operation is Operation.MULTIPLY else max(bits)) < 64 else object)


def _computed(problem: Problem, operands: dict[str, Tensor]) -> Tensor:
    assert problem.arithmetic
    operation, _, float_dtype = problem.arithmetic
    condition, dtype = operands.pop("condition", None), problem.outputs["output"].dtype
    sides = list(operands.values())
    if float_dtype is not None:
        sides = [side.astype(sum_dtype(float_dtype), copy=False) for side in sides]
    elif not operation.compares:  # NumPy compares any two integer types exactly.
        sides = [side.astype(_exact_dtype(operation, sides)) for side in sides]
    if operation is Operation.ASTYPE:
        results = sides[0]
    else:
        results = getattr(np, operation.value)(*([] if condition is None else [condition]), *sides)
    if operation.compares:
        return results
    if float_dtype is None:
        return _from_integers(results, dtype)
    if problem.refuses_nan and np.isnan(results).any():
        refuse_nan(problem)
    return rounded(results, dtype)


def solve(problem: Problem, output: Tensor, **tensors: Tensor) -> None:
    assert problem.arithmetic
    numbers = {role: np.array([number]) for role, number in problem.arithmetic.numbers.items()}
    roles = problem.arithmetic.operation.operands
    for box in blocks(output.shape, BLOCK_CELLS):
        operands = {role: numbers[role] if role in numbers else normalised(tensors[role][box]) for role in roles}
        output[box] = _computed(problem, operands)
