"""This module computes the mean of a window, which is its sum over its divisor. Integers are summed exactly.

Its shortcut for floats is to assume that no sum overflows.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from opserve_core.arrays.dtypes import FLOAT_DTYPES, OVERFLOW_SCALE, Dtype
from opserve_core.operators.problem import Problem

from ..jit.code import F32, F64, I32, I64, Value
from ..jit.elements import Element
from ..jit.machine import machine
from ..windows import Windows
from .base import State, Statistic, Watch
from .quotients import exact_quotient, halves

# For sums of up to this many bits, a quotient in that type lies on the same side of a half as the exact one does.
_EXACT_BITS = {F32: 23, F64: 52}
# And so does a float32 product with an odd divisor's reciprocal, since such a quotient is never a half.
_MOST_BITS_FOR_A_RECIPROCAL = 22
_MOST_FLOAT32_DIVISOR = 2**24


def _is_finite(value: Value) -> Value:
    return (value - value).equals(0)


def _nearest_quotient(total: Value, divisor: Value) -> Value:
    """Divide 64-bit integers, and round to the nearest, with ties to even."""
    number, by = total.max(0 - total), divisor.max(0 - divisor)
    quotient = number // by
    rest = number - quotient * by
    rounds_up = (rest > by - rest) | (rest.equals(by - rest) & (quotient & 1).equals(1))
    rounded = rounds_up.select(quotient + 1, quotient)
    return (total < 0).equals(divisor < 0).select(rounded, 0 - rounded)


def _quotient_by_constant(total: Value, divisor: int, sum_bits: int) -> Value:
    """Divide unsigned sums that have room for half of the divisor more. LLVM turns the division into a product."""
    if sum_bits == _MOST_BITS_FOR_A_RECIPROCAL:
        real = total.cast("sitofp", F32)
        return (real * (1 / divisor) if divisor % 2 else real / divisor).rounded()
    raised = total + divisor // 2
    quotient = raised // divisor
    return quotient if divisor % 2 else (raised % divisor).equals(0).select(quotient & ~1, quotient)


class _Overflow(Watch):
    def see_result(self, state: State, live: Value) -> None:
        self.doubtful.add(live & ~_is_finite(state[0]))


@dataclass(frozen=True, kw_only=True)
class Mean(Statistic):
    sum_bits: int = 64  # A sum of integers has at most this many, rounded up to where the arithmetic changes.
    has_fixed_divisor: bool = False
    counts_bare_padding: bool = True  # It may count padding that holds no cells.
    constant_divisor: int = 0  # The divisor of a plain mean of small unsigned integers is compiled in.
    is_sum: bool = False  # Integers are divided by 1, and give another type of integer.

    watch = _Overflow

    @classmethod
    def of(cls, problem: Problem) -> Self:
        is_padded = not problem.padding_mode and any(axis.before or axis.after for axis in problem.axes)
        mean = replace(super().of(problem), has_fixed_divisor=bool(problem.divisor.fixed))
        if problem.missing:
            mean = replace(mean, counts_bare_padding=is_padded and problem.divisor.counts_padding)
        if mean.dtype in FLOAT_DTYPES:
            return mean
        taps = problem.taps_per_window
        bits = (taps - 1).bit_length() + 8 * mean.dtype.itemsize
        if mean._converts_integers:
            if max(taps, abs(problem.divisor.fixed)) <= _MOST_FLOAT32_DIVISOR:
                widths = (16, 23, 32, 52) if mean.dtype.kind in "ub" else (23, 32, 52)
                mean = replace(mean, sum_bits=next((most for most in widths if bits <= most), 64))
            gives_integers = mean.dtype.itemsize < 8 and mean.result_dtype not in FLOAT_DTYPES
            return replace(mean, is_sum=gives_integers and problem.divisor.fixed == 1)
        is_whole_row = problem.axes[2].out == 1  # Then each size of input would compile a kernel.
        if problem.divisor.fixed == taps and mean.dtype.kind == "u" and bits <= 32 and not is_whole_row:
            sum_bits = next(most for most in (16, _MOST_BITS_FOR_A_RECIPROCAL, 32) if bits <= most)
            return replace(mean, sum_bits=sum_bits, constant_divisor=taps)
        return replace(mean, sum_bits=next((most for most in (23, 32, 52) if bits <= most), 64))

    @property
    def _converts_integers(self) -> bool:
        """Return whether the cells are integers or booleans, other than narrow ones that give their own type."""
        return self.can_subtract and (self.converts_to is not None or self.dtype.itemsize == 8)

    @property
    def _needs_float64(self) -> bool:
        """Return whether narrower floats give a result for which a float32 sum would not be exact enough."""
        is_narrow_float = self.dtype in FLOAT_DTYPES and self.dtype.itemsize < 8
        return is_narrow_float and (self.result_dtype == np.float64 or self.result_dtype not in FLOAT_DTYPES)

    @property
    def parts(self) -> tuple[Dtype, ...]:
        if self.can_subtract and self.dtype.itemsize == 8:  # Each half of the cells has its own sum.
            return (np.dtype("int64"),) * 2
        if self.can_subtract:
            return (np.dtype("int16" if self.sum_bits == 16 else "int32" if self.sum_bits <= 32 else "int64"),)
        if self.dtype.itemsize == 8:  # No type is wider, so a second sum is kept of smaller cells.
            return (self.dtype,) * (1 + self.is_careful)
        return (np.dtype("float64" if self.long_chains or self.is_careful or self._needs_float64 else "float32"),)

    @property
    def padding(self) -> float:
        return 0

    @property
    def takes_a_shortcut(self) -> bool:
        return self.dtype in FLOAT_DTYPES and self.dtype != np.float16 and not (self.is_careful or self._needs_float64)

    @property
    def can_subtract(self) -> bool:
        return self.dtype not in FLOAT_DTYPES

    @property
    def reads_lengths(self) -> bool:
        return not self.has_fixed_divisor and self.counts_bare_padding

    def lift(self, cells: Value, positions: Value) -> State:
        if self.can_subtract and self.dtype.itemsize == 8:
            return halves(cells, is_unsigned=self.dtype.kind == "u")
        if self.can_subtract:
            return [Element(cells.code, self.dtype).extended(cells, Element(cells.code, self.parts[0]).working)]
        if not (self.is_careful or self._needs_float64):
            return [cells]  # A few are summed as they are, and widened together when they meet a state.
        return [cells, cells * OVERFLOW_SCALE] if cells.scalar == F64 else [cells.resized(F64)]

    def merge(self, first: State, second: State) -> State:
        if first[0].scalar != second[0].scalar:
            return [first[0].resized(F64) + second[0].resized(F64)]
        return [one + other for one, other in zip(first, second, strict=True)]

    def _divisor(self, windows: Windows, scalar: Any) -> Value:
        def converted(number: Value) -> Value:
            return number.resized(I64) if scalar == I64 else number.cast("sitofp", scalar)

        fixed = windows.parameters.fixed_divisor
        if self.has_fixed_divisor:
            return converted(fixed)
        if windows.counted is not None:
            cells = converted(windows.counted)
            if self.counts_bare_padding:
                padded, real = (converted(own) * converted(shared) for shared, own in map(windows.sizes, (1, 0)))
                cells += padded - real
            return cells.max(1)
        shared, own = windows.sizes(windows.parameters.counts_padding)
        # Each factor is chosen on its own, so that one which a loop does not change is worked out before it.
        is_counted = fixed.equals(0)
        divisor: Value = is_counted.select(converted(own), 1) * converted(is_counted.select(shared, fixed))
        return divisor

    def finish(self, state: State, windows: Windows) -> list[Value]:
        total, element = state[0], Element(state[0].code, self.dtype)
        result = Element(total.code, self.result_dtype)
        if self._converts_integers:
            return [self._converted_mean(state, result, windows)]
        if self.can_subtract:
            return [self._rounded_mean(total, element, windows).resized(element.stored)]
        divisor = self._divisor(windows, total.scalar)
        # A product is faster, and its extra rounding does not show in a narrower result.
        multiplies = total.scalar != element.working and not divisor.lanes and not self._needs_float64
        mean = total * (1.0 / divisor) if multiplies else total / divisor
        if len(state) == 2:
            mean = _is_finite(total).select(mean, state[1] / divisor / OVERFLOW_SCALE)
        return [element.narrow(mean.resized(element.working)) if self.converts_to is None else result.rounded(mean)]

    def _converted_mean(self, state: State, result: Element, windows: Windows) -> Value:
        """Round the exact mean of integers, once, to any type."""
        total, is_unsigned = state[0], self.dtype.kind in "ub"
        if self.sum_bits == 16:
            total = total.cast("zext", I32)
        elif self.sum_bits == 32:
            total = total.cast("zext" if is_unsigned else "sext", I64)
        if self.is_sum:
            top = 2 ** (total.scalar.width - 1)
            return total.max(max(result.lowest, -top)).min(min(result.highest, top - 1)).resized(result.stored)
        if self.sum_bits == 64:
            high, low = state if len(state) == 2 else halves(total, is_unsigned=False)
            return exact_quotient(high, low, self._divisor(windows, I64), result)
        scalar = F32 if self._divides_in_float32 else F64
        real = total.as_float64() if self.sum_bits == 32 else total.cast("sitofp", scalar)
        return result.rounded(real / self._divisor(windows, scalar))

    @property
    def _divides_in_float32(self) -> bool:
        is_narrow_integer = self.result_dtype not in FLOAT_DTYPES and self.result_dtype.itemsize <= 2
        return self.sum_bits <= _EXACT_BITS[F32] and (is_narrow_integer or self.result_dtype == np.float32)

    def _rounded_mean(self, total: Value, element: Element, windows: Windows) -> Value:
        if self.constant_divisor:
            return _quotient_by_constant(total, self.constant_divisor, self.sum_bits)
        scalar = next((scalar for scalar, bits in _EXACT_BITS.items() if self.sum_bits <= bits), I64)
        divisor = self._divisor(windows, scalar)
        if scalar == I64:
            return _nearest_quotient(total, divisor.spread(total.lanes)).max(element.lowest).min(element.highest)
        quotient = total.cast("uitofp" if element.is_unsigned and self.sum_bits == 32 else "sitofp", scalar) / divisor
        return quotient.max(element.lowest).min(element.highest).rounded()

    def finish_instructions(self, lanes: int) -> float:
        registers = self.registers(lanes)
        if self.constant_divisor or self.is_sum:
            return 6 * registers
        if self.can_subtract and self.sum_bits == 64:
            return 40 * lanes  # No vector instruction divides integers.
        if self._converts_integers:
            registers = machine().registers_for(lanes * (4 if self._divides_in_float32 else 8))
        division = registers * machine().vector_bytes / 2.5
        return division + 10 * registers * (self.can_subtract + self.reads_lengths)
