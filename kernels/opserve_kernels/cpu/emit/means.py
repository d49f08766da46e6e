"""From a window's sum to its mean."""

from collections.abc import Sequence
from typing import Any

from ..jit.code import F32, F64, I64, Value
from ..jit.elements import Element
from .strips import real_bounds, window_start

# For sums of up to this many bits, a quotient in that type lies on the same side of a half as the exact one does.
_EXACT_BITS = {F32: 23, F64: 52}


def _divisor(attributes: Sequence[Value], counted: Sequence[tuple[Any, Value]], is_uneven: bool, scalar: Any) -> Value:
    fixed, counts_padding = attributes

    def converted(number: Value) -> Value:
        return number.resized(I64) if scalar == I64 else number.cast("sitofp", scalar)

    def cells(axis: Any, output: Value) -> Value:
        if is_uneven:
            start, end = real_bounds(axis, output)
        else:
            start = window_start(axis, output)
            end = (start + axis.extent).min(axis.size + counts_padding * axis.after)
            start = start.max(0 - counts_padding * axis.before)
        return (end - start).max(1)  # spare lanes lie past the input, and must not divide by zero

    if not counted:
        return converted(fixed)
    slices, rows, columns = (cells(axis, output) for axis, output in counted)
    # Each factor is chosen on its own, so that one which a loop does not change is worked out before it.
    is_counted = fixed.equals(0)
    divisor: Value = is_counted.select(converted(columns), 1) * converted(is_counted.select(slices * rows, fixed))
    return divisor


def _nearest_quotient(total: Value, divisor: Value) -> Value:
    """Of 64-bit integers, with ties to even."""
    number, by = total.max(0 - total), divisor.max(0 - divisor)
    quotient = number // by
    rest = number - quotient * by
    rounds_up = (rest > by - rest) | (rest.equals(by - rest) & (quotient & 1).equals(1))
    rounded = rounds_up.select(quotient + 1, quotient)
    return (total < 0).equals(divisor < 0).select(rounded, 0 - rounded)


def mean_by_constant(total: Value, divisor: int) -> Value:
    """For unsigned sums that have room for half of the divisor more. LLVM turns the division into a product."""
    raised = total + divisor // 2
    quotient = raised // divisor
    return quotient if divisor % 2 else (raised % divisor).equals(0).select(quotient & ~1, quotient)


def mean_of(
    element: Element,
    total: Value,
    attributes: Sequence[Value],
    counted: Sequence[tuple[Any, Value]],
    is_uneven: bool,
    sum_bits: int,
) -> Value:
    """The mean as it is in memory.

    `counted` pairs each axis with the outputs' place on it, and may be empty if the divisor is fixed. A sum of
    integers has at most `sum_bits`.
    """
    exact_types = (scalar for scalar, bits in _EXACT_BITS.items() if sum_bits <= bits)
    scalar = total.scalar if total.is_real else next(exact_types, I64)
    divisor = _divisor(attributes, counted, is_uneven, scalar)
    if total.is_real:
        # A product is faster, and its extra rounding does not show in a narrower result.
        is_wider = scalar != element.working
        mean = total * (1.0 / divisor) if is_wider and not counted else total / divisor
        return element.narrow(mean.resized(element.working))
    if scalar == I64:
        mean = _nearest_quotient(total, divisor.spread(total.lanes))
        return mean.max(element.lowest).min(element.highest).resized(element.stored)
    quotient = total.cast("uitofp" if element.is_unsigned and sum_bits == 32 else "sitofp", scalar) / divisor
    quotient = quotient.max(element.lowest).min(element.highest)
    rounded = total.code.call("roundeven", quotient.raw.type, [quotient.raw.type], quotient)
    return rounded.cast("fptosi", total.scalar).resized(element.stored)
