"""This module moves a dtype between memory and registers.

Half types are 16-bit integers in memory and float32 in registers.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from opserve_core.arrays.dtypes import BFLOAT16, BOOL, FLOAT_DTYPES, limits

from .code import F16, F32, F64, I16, I32, I64, Code, Value, Variable
from .machine import machine


class Spacings(NamedTuple):
    """A spacing counts the elements between a tensor's neighbouring lanes. It is 0 if known only at run time."""

    source: int
    target: int
    indices: int


def takes_masks(dtype: np.dtype[Any], lanes: int) -> bool:
    """Return whether a masked access is fast. Otherwise LLVM unrolls it into a branch for each of many lanes."""
    return dtype.itemsize >= 4 or lanes <= 8 or machine().masks_are_free


class Element:
    def __init__(self, code: Code, dtype: np.dtype[Any]) -> None:
        self.code, self.dtype, self.size = code, dtype, dtype.itemsize
        self.is_real = dtype in FLOAT_DTYPES
        self.is_half = self.is_real and self.size == 2
        self.working = (F64 if self.size == 8 else F32) if self.is_real else ir.IntType(8 * self.size)
        self.stored = I16 if self.is_half else self.working
        self.lowest, self.highest = limits(dtype)
        self.is_unsigned = self.lowest == 0

    def raw(self, number: float, lanes: int) -> Value:
        """Return a constant as it is in memory."""
        if self.is_half:
            number = int(np.array(number, self.dtype).view(np.int16))
        return self.code.constant(self.stored, number, lanes)

    def widen(self, stored: Value) -> Value:
        if self.dtype == BOOL:  # Any byte but 0 is true.
            return stored.unsigned_min(1)
        if self.dtype == BFLOAT16:
            return (stored.cast("zext", I32) << 16).cast("bitcast", F32)
        if not self.is_half:
            return stored
        wide = stored.cast("bitcast", F16).cast("fpext", F32)
        if machine().compares_float16:
            return wide
        # Without this fence, LLVM would narrow each comparison, and then have to convert both of its sides again.
        return self.code.call("arithmetic.fence", wide.raw.type, [wide.raw.type], wide)

    def narrow(self, working: Value, *, exact: bool = False) -> Value:
        """Round to nearest even. `exact` promises that the value came from this type."""
        if self.dtype == BFLOAT16:
            bits = working.cast("bitcast", I32)
            if not exact:
                bits = working.either_nan(working).select(0x7FC00000, bits + 0x7FFF + ((bits >> 16) & 1))
            return (bits >> 16).resized(I16)
        return working.cast("fptrunc", F16).cast("bitcast", I16) if self.is_half else working

    def rounded(self, real: Value) -> Value:
        """Round a float32 or a float64 to this type, once, and return it as it is in memory.

        Ties go to even. An integer saturates, and NaN gives it 0. One of 32 bits or more must come from a float64.
        """
        if self.is_real:
            return self.narrow(
                _as_odd_float32(real) if self.is_half and real.scalar == F64 else real.resized(self.working)
            )
        if self.size == 8:
            whole, kind = self.code.call("rint", real.raw.type, [real.raw.type], real), ir.VectorType(I64, real.lanes)
            return self.code.call(
                "fptoui.sat" if self.is_unsigned else "fptosi.sat", kind, [kind, real.raw.type], whole
            )
        within = real.either_nan(real).select(0, real).max(self.lowest).min(self.highest)
        return within.rounded().resized(self.stored)

    def greater(self, left: Value, right: Value) -> Value:
        return right.within(left) if self.is_unsigned else left > right

    def extended(self, working: Value, scalar: Any) -> Value:
        """Return the same number in a type that is at least as wide."""
        return working.cast("zext", scalar) if self.is_unsigned else working.resized(scalar)

    def gather(self, addresses: Value, mask: Value, fill: float = 0) -> Value:
        return self.widen(self.code.load_masked(addresses, mask, self.raw(fill, mask.lanes)))

    def read(self, address: Value, mask: Value, spacing: int, pitch: Value, fill: float = 0) -> Value:
        """Read lanes that are `spacing` elements apart or, if that is 0, `pitch` bytes apart. Masked lanes hold `fill`.

        Here and in `write`, the lanes that the mask lets through are neighbours.
        """
        code, lanes = self.code, mask.lanes
        if spacing == 1 and mask.is_all_true:
            return self.widen(code.load(address, self.stored, lanes))
        if not spacing and self.size >= 4:
            return self.gather(code.vector(I64, range(lanes)) * pitch + address, mask, fill)
        if spacing and takes_masks(self.dtype, lanes * spacing):
            stored = code.load_masked(address, _spaced(mask, spacing), self.raw(fill, lanes * spacing))
            return self.widen(stored.pick(range(0, lanes * spacing, spacing)))
        cells = Variable(self.raw(fill, lanes))
        with code.either(mask.all() & int(spacing == 1), likely=spacing == 1) as (whole, partial):
            with whole:
                cells.value = code.load(address, self.stored, lanes)
            with partial:
                staged = self._staged(cells.value)
                self._copy_lanes(mask, spacing, pitch, address, staged, is_read=True)
                cells.value = code.load(staged, self.stored, lanes)
        return self.widen(cells.value)

    def write(self, address: Value, mask: Value, spacing: int, pitch: Value, stored: Value) -> None:
        code = self.code
        if spacing == 1 and mask.is_all_true:
            code.store(address, stored)
        elif spacing and machine().masks_are_free:
            code.store_masked(address, _spaced(mask, spacing), _spaced(stored, spacing))
        else:
            with code.either(mask.all() & int(spacing == 1), likely=spacing == 1) as (whole, partial):
                with whole:
                    code.store(address, stored)
                with partial:
                    if spacing and takes_masks(self.dtype, mask.lanes * spacing):
                        code.store_masked(address, _spaced(mask, spacing), _spaced(stored, spacing))
                    else:
                        self._copy_lanes(mask, spacing, pitch, address, self._staged(stored), is_read=False)

    def _staged(self, stored: Value) -> Value:
        address = self.code.stack(stored.lanes * self.size)
        self.code.store(address, stored)
        return address

    def _copy_lanes(self, mask: Value, spacing: int, pitch: Value, tensor: Value, stack: Value, is_read: bool) -> None:
        code, (first, end) = self.code, mask.true_span()

        def ends(lane: Value) -> tuple[Value, Value]:
            in_tensor, on_stack = tensor + lane * (spacing * self.size or pitch), stack + lane * self.size
            return (on_stack, in_tensor) if is_read else (in_tensor, on_stack)

        def copy(lane: Value, count: int) -> None:
            target, source = ends(lane)
            code.store(target, code.load(source, self.stored, count))

        if spacing != 1:
            with code.loop(first, end) as lane:
                copy(lane, 1)
            return
        # Not all lanes are taken, so two copies of some power of two, which may overlap, cover them.
        for count in (1 << bit for bit in range((mask.lanes - 1).bit_length())):
            with code.when((end - first - count).within(count)):
                copy(first, count)
                copy(end - count, count)


class ConvolvedInteger(Element):
    """An integer that a convolution reads is float32 in registers."""

    def __init__(self, code: Code, dtype: np.dtype[Any]) -> None:
        super().__init__(code, dtype)
        self.working = F32

    def widen(self, stored: Value) -> Value:
        return self.extended(stored, I32).cast("sitofp", F32)


def convolved_element(code: Code, dtype: np.dtype[Any]) -> Element:
    return (Element if dtype in FLOAT_DTYPES else ConvolvedInteger)(code, dtype)


def _as_odd_float32(wide: Value) -> Value:
    """Round to the neighbour whose last bit is 1, which is no tie of a narrower type, so rounding again is right."""
    nearest = wide.resized(F32)
    bits, back = nearest.cast("bitcast", I32), nearest.resized(F64)
    went_down, went_up = back < wide, back > wide
    went_away_from_zero = (wide < 0).select(went_down, went_up)
    truncated = went_away_from_zero.select(bits - 1, bits)
    return (went_down | went_up).select(truncated | 1, bits).cast("bitcast", F32)


def _spaced(vector: Value, spacing: int) -> Value:
    """Return the lanes `spacing` apart, with zeros between."""
    return vector.pick(vector.lanes if at % spacing else at // spacing for at in range(vector.lanes * spacing))


def fixed_spacing(stride: int) -> int:
    """Return the `spacing` for lanes `stride` elements apart. Past 2, a gather beats wide loads and shuffles."""
    return stride if stride in (1, 2) else 0
