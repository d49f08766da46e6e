"""This module divides sums of integers that are too large for float64, and rounds the exact quotient once.

A sum is `high * 2**32 + low`, in two vectors of 64-bit integers. A divisor's magnitude is at most 2**53.
"""

from ..jit.code import BIT, F64, I64, Value, Variable, Variables
from ..jit.elements import Element

LOW_HALF = 0xFFFFFFFF
# Below these, a float64 quotient lies on the same side of every narrower type's ties as the exact one does.
SMALL_SUM_BITS, SMALL_DIVISOR = 52, 2**28


def halves(number: Value, is_unsigned: bool) -> list[Value]:
    """Return the high and the low half of 64-bit integers."""
    high = number >> 32 if is_unsigned else number.code.emit("ashr", *number.code.unify(number, 32))
    return [high, number & LOW_HALF]


def _next_byte(quotient: Value, rest: Value, digits: Value, divisor: Value) -> list[Value]:
    """Do one step of a long division, which brings down the top byte of `digits`."""
    rest = (rest << 8) | (digits >> 56)
    byte = rest // divisor
    return [(quotient << 8) | byte, rest - byte * divisor, digits << 8]


def _as_integer(division: list[Value], divisor: Value, is_negative: Value, result: Element) -> Value:
    code, lanes = divisor.code, divisor.lanes
    state, overflows = Variables(division), Variable(code.constant(BIT, 0, lanes))
    with code.loop(0, 4):
        quotient, rest, digits = state.values
        overflows.value |= ~quotient.within(2**56)
        state.values = _next_byte(quotient, rest, digits, divisor)
    quotient, rest, _ = state.values
    rounds_up = (rest > divisor - rest) | (rest.equals(divisor - rest) & (quotient & 1).equals(1))
    limit = is_negative.select(code.constant(I64, -result.lowest, lanes), result.highest)
    magnitude = (overflows.value | ~quotient.within(limit)).select(limit, rounds_up.select(quotient + 1, quotient))
    return is_negative.select(0 - magnitude, magnitude).resized(result.stored)


def _as_float(division: list[Value], divisor: Value, is_negative: Value, result: Element) -> Value:
    code = divisor.code
    state = Variables([*division, code.constant(F64, 2.0**32, divisor.lanes)])

    def needs_more_bits() -> Value:
        quotient, rest, digits, _ = state.values
        return quotient.within(2**55) & ~(quotient | rest | digits).equals(0)

    with code.repeat_while(lambda: needs_more_bits().any()):
        goes_on, (quotient, rest, digits, scale) = needs_more_bits(), state.values
        stepped = [*_next_byte(quotient, rest, digits, divisor), scale / 256]
        state.values = list(map(goes_on.select, stepped, state.values))
    quotient, rest, digits, scale = state.values
    # A last bit of 1 stands for all that is left over, so that no later rounding takes the quotient for a tie.
    quotient |= (~(rest | digits).equals(0)).cast("zext", I64)
    if result.size < 8:  # The same is done at a bit that float64 keeps.
        quotient = (quotient & 0x3FF).equals(0).select(quotient, (quotient & ~0x3FF) | 0x400)
    return result.rounded(quotient.cast("sitofp", F64) * is_negative.select(0 - scale, scale))


def _long_division(high: Value, low: Value, divisor: Value, result: Element) -> Value:
    is_negative, borrows = (high < 0) ^ (divisor < 0), (~low.equals(0)).cast("zext", I64)
    high, low = (high < 0).select(0 - high - borrows, high), (high < 0).select(0 - low, low)
    divisor = divisor.max(0 - divisor)
    quotient = high // divisor
    division = [quotient, high - quotient * divisor, low << 32]
    return (_as_float if result.is_real else _as_integer)(division, divisor, is_negative, result)


def exact_quotient(high: Value, low: Value, divisor: Value, result: Element) -> Value:
    """Return the quotients in the result's type. Where all lanes are small, one float64 division gives them."""
    code, divisor = high.code, divisor.spread(high.lanes)
    high, low = high + (low >> 32), low & LOW_HALF
    most_high = 2 ** (SMALL_SUM_BITS - 2 - 32)  # `as_float64` takes a little less.
    is_small = (high + most_high).within(2 * most_high) & (divisor + SMALL_DIVISOR).within(2 * SMALL_DIVISOR)
    quotient = Variable(result.rounded(((high << 32) | low).as_float64() / divisor.as_float64()))
    with code.when(~is_small.all()):
        quotient.value = _long_division(high, low, divisor, result)
    return quotient.value
