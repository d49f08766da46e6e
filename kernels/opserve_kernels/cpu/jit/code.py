"""This module is a small language over LLVM's builder. Kernels are written in it as arithmetic on scalars and vectors.

Integers are signed, addresses are integers, and a scalar that meets a vector is spread over its lanes.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir

from opserve_kernels.runtime.buffers import CACHE_LINE

from .machine import machine

BIT, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
POINTER = ir.PointerType()
_TURNS_BETWEEN_CHECKS = 1 << 16
# Near these a float has no fraction, and its bits count up as the number does.
_WHOLE_FLOAT32, _WHOLE_FLOAT64 = 1.5 * 2**23, 1.5 * 2**52

Operand: TypeAlias = "Value | int | float"


@functools.lru_cache(4096)
def _shared_constant(scalar: Any, integer: int) -> Any:
    """Return a cached constant.

    A new object for each lane would make the garbage collector, which holds the GIL, take long.
    """
    return scalar(integer)


def _suffix(kind: Any) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{_suffix(kind.element)}"
    return "p0" if kind == POINTER else str(kind.intrinsic_name)


def _arithmetic(integer: str, real: str = "", swap: bool = False) -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        left, right = self.code.unify(other, self) if swap else self.code.unify(self, other)
        return self.code.emit(real if left.is_real else integer, left, right)

    return apply


def _comparison(sign: str, integer: str = "icmp_signed") -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        left, right = self.code.unify(self, other)
        return self.code.emit("fcmp_ordered" if left.is_real else integer, sign, left, right)

    return apply


class Value:
    def __init__(self, code: "Code", raw: Any) -> None:
        self.code, self.raw = code, raw
        self.lanes: int = getattr(raw.type, "count", 0)
        self.scalar = raw.type.element if self.lanes else raw.type
        self.is_real = not isinstance(self.scalar, ir.IntType)

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", swap=True)
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")  # Neither side may be negative.
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", swap=True)
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("lshr")
    __lt__, __le__, __gt__, __ge__, equals = map(_comparison, ["<", "<=", ">", ">=", "=="])
    within = _comparison("<", "icmp_unsigned")  # 0 <= self < other

    def __invert__(self) -> "Value":
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while it is being emitted")

    def cast(self, instruction: str, scalar: Any) -> "Value":
        return self.code.emit(instruction, self, ir.VectorType(scalar, self.lanes) if self.lanes else scalar)

    def resized(self, scalar: Any) -> "Value":
        """Return the same number in a wider or narrower type."""
        if scalar == self.scalar:
            return self
        if self.is_real:
            return self.cast("fpext" if scalar == F64 else "fptrunc", scalar)
        return self.cast("sext" if scalar.width > self.scalar.width else "trunc", scalar)

    def spread(self, lanes: int) -> "Value":
        if self.lanes == lanes:
            return self
        if self.lanes == 1:
            return self.pick([0] * lanes)
        single = self.code.emit("insert_element", ir.Constant(ir.VectorType(self.scalar, 1), None), self, I32(0))
        return single.pick([0] * lanes)

    def pick(self, lanes: Iterable[int]) -> "Value":
        """Return a vector of these lanes. The lanes just past the end hold zero."""
        return self.code.emit("shuffle_vector", self, ir.Constant(self.raw.type, None), self.code.vector(I32, lanes))

    def joined(self, *others: "Value") -> "Value":
        """Return these vectors of one type, end to end."""
        whole = self
        for other in others:
            lengthened = other.pick(min(lane, other.lanes) for lane in range(whole.lanes))
            all_lanes = self.code.vector(I32, range(whole.lanes + other.lanes))
            whole = self.code.emit("shuffle_vector", whole, lengthened, all_lanes)
        return whole

    def select(self, yes: Operand, no: Operand) -> "Value":
        first, second = self.code.unify(yes, no)
        lanes = max(self.lanes, first.lanes)
        return self.code.emit("select", self.spread(lanes), first.spread(lanes), second.spread(lanes))

    def min(self, other: Operand) -> "Value":
        return (self < other).select(self, other)

    def max(self, other: Operand) -> "Value":
        return (self > other).select(self, other)

    def unsigned_min(self, other: Operand) -> "Value":
        return self.within(other).select(self, other)

    def sign_bits(self) -> "Value":
        """Return all ones where an integer is negative, else zero."""
        return self.code.emit("ashr", *self.code.unify(self, self.scalar.width - 1))

    def divided(self, divisor: "Value") -> tuple["Value", "Value"]:
        """Return the floor quotient and the remainder of whole float64 numbers below 2^50, by a reciprocal."""
        quotient = (self + 0.5) * (1.0 / divisor)
        quotient = self.code.call("floor", quotient.raw.type, [quotient.raw.type], quotient)
        return quotient, self - quotient * divisor

    def rounded(self) -> "Value":
        """Round to an integer of the same size, with ties to even. The number is below 2^22 or, in float64, 2^51."""
        offset, integer = (_WHOLE_FLOAT64, I64) if self.scalar == F64 else (_WHOLE_FLOAT32, I32)
        shifted, zero = self.code.unify(self + offset, offset)
        return shifted.cast("bitcast", integer) - zero.cast("bitcast", integer)

    def as_float64(self) -> "Value":
        """Convert an integer whose magnitude is below 2^51."""
        offset = self.code.constant(F64, _WHOLE_FLOAT64)
        return (self.resized(I64) + offset.cast("bitcast", I64)).cast("bitcast", F64) - offset

    def either_nan(self, other: "Value") -> "Value":
        return self.code.emit("fcmp_unordered", "uno", self, other)

    def plus_product(self, left: Operand, right: Operand) -> "Value":
        return self.code.call("fmuladd", self.raw.type, [self.raw.type], *self.code.unify(left, right, self))

    def square_root(self) -> "Value":
        return self.code.call("sqrt", self.raw.type, [self.raw.type], self)

    def reduced(self, operation: str) -> "Value":
        """Combine all lanes into one, by the operation that LLVM has under this name."""
        return self.code.call(f"vector.reduce.{operation}", self.scalar, [self.raw.type], self) if self.lanes else self

    def ones(self) -> "Value":
        """Return how many bits of an integer are set."""
        return self.code.emit("ctpop", self)

    def as_count(self) -> "Value":
        """Return an unsigned integer, or a truth as 0 or 1, in 64 bits."""
        return self.cast("zext", I64)

    def bits(self) -> "Value":
        """Return a mask as one integer, with a bit for each lane."""
        return self.code.emit("bitcast", self, ir.IntType(self.lanes))

    def any(self) -> "Value":
        return self.reduced("or")

    def all(self) -> "Value":
        return self.reduced("and")

    @property
    def is_all_true(self) -> bool:
        """Return whether every lane is known to be true while the kernel is emitted."""
        return self.raw == self.code.constant(BIT, 1, self.lanes).raw if isinstance(self.raw, ir.Constant) else False

    def true_span(self) -> tuple["Value", "Value"]:
        """Return a mask's first true lane, and the one after its last."""
        to_integer = "zext" if self.lanes < 64 else "trunc"
        before, after = (self.code.emit(count, self.bits(), BIT(0)).cast(to_integer, I64) for count in ("cttz", "ctlz"))
        return before, self.lanes - after

    def total(self) -> "Value":
        """Return the sum of the lanes, in a fixed order."""
        if self.lanes == 1:
            return self.code.emit("extract_element", self, I32(0))
        half = self.lanes // 2
        return (self.pick(range(half)) + self.pick(range(half, self.lanes))).total()


class Variable:
    """A variable is a value that changes across loops and branches. LLVM keeps it in a register."""

    def __init__(self, first: Value) -> None:
        self._code = first.code
        self._slot = first.code.allocate(first.raw.type)
        self.value = first

    @property
    def value(self) -> Value:
        return self._code.emit("load", self._slot)

    @value.setter
    def value(self, new: Value) -> None:
        self._code.emit("store", new, self._slot)


class Flags:
    """Flags remember whether any lane of any mask was true.

    Without mask registers, narrower lanes would have to be packed.
    """

    def __init__(self, code: "Code", lanes: int, lane_bytes: int) -> None:
        self._scalar = BIT if machine().masks_are_free else ir.IntType(8 * lane_bytes)
        self._raised = Variable(code.constant(self._scalar, 0, lanes))

    def add(self, mask: Value) -> None:
        self._raised.value |= mask.resized(self._scalar)

    def any(self) -> Value:
        return ~self._raised.value.any().equals(0)


class Variables:
    """These are several variables that change together."""

    def __init__(self, first: Iterable[Value]) -> None:
        self._variables = list(map(Variable, first))

    @property
    def values(self) -> list[Value]:
        return [variable.value for variable in self._variables]

    @values.setter
    def values(self, new: Iterable[Value]) -> None:
        for variable, value in zip(self._variables, new, strict=True):
            variable.value = value


class Code:
    """This is the kernel that is being emitted."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def emit(self, instruction: str, *operands: Any) -> Value:
        return Value(self, getattr(self.builder, instruction)(*(getattr(item, "raw", item) for item in operands)))

    def call(self, name: str, result: Any, overloads: Sequence[Any], *arguments: Any) -> Value:
        raws = [getattr(argument, "raw", argument) for argument in arguments]
        signature = ir.FunctionType(result, [raw.type for raw in raws])
        name = ".".join(["llvm", name, *map(_suffix, overloads)])
        module = self.builder.module
        return self.emit("call", module.globals.get(name) or ir.Function(module, signature, name), raws)

    def call_address(self, address: Operand, *arguments: Operand) -> None:
        """Call a C function that takes integers."""
        function, *words = (word.raw for word in self.unify(address, *arguments))
        signature = ir.FunctionType(I64, [I64] * len(words))
        self.builder.call(self.builder.inttoptr(function, signature.as_pointer()), words)

    def integer(self, number: int) -> Value:
        return self.constant(I64, number)

    def constant(self, scalar: Any, number: float, lanes: int = 0) -> Value:
        if not lanes:
            return Value(self, scalar(number))
        return Value(self, ir.Constant(ir.VectorType(scalar, lanes), [scalar(number)] * lanes))

    def vector(self, scalar: Any, integers: Iterable[int]) -> Value:
        entries = [_shared_constant(scalar, integer) for integer in integers]
        return Value(self, ir.Constant(ir.VectorType(scalar, len(entries)), entries))

    def unify(self, *operands: Operand) -> list[Value]:
        """Return the operands in one type: that of the first vector among them, else of the first value."""
        values = [operand for operand in operands if isinstance(operand, Value)] or [self.constant(I64, 0)]
        model = max(values, key=lambda value: value.lanes)
        return [
            operand.resized(model.scalar).spread(model.lanes)
            if isinstance(operand, Value)
            else self.constant(model.scalar, operand, model.lanes)
            for operand in operands
        ]

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        start, stop, step = self.unify(start, stop, step)
        counter = Variable(start)
        with self.repeat_while(lambda: counter.value < stop):
            yield (at := counter.value)
            counter.value = at + step

    @contextmanager
    def stoppable_loop(self, start: Operand, stop: Operand, step: int = 1) -> Iterator[Value]:
        """Emit a loop whose body is too short to afford `return_if_stopped` at every turn."""
        stretch = step * _TURNS_BETWEEN_CHECKS
        with self.loop(start, stop, stretch) as first:
            self.return_if_stopped()
            with self.loop(first, (first + stretch).min(stop), step) as at:
                yield at

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, end = (self.builder.append_basic_block(name) for name in ("test", "body", "end"))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().raw, body, end)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(end)

    def first_lanes(self, count: Value, lanes: int) -> Value:
        return self.vector(I16, range(lanes)) < count.max(0).min(lanes)

    def each_vector(self, count: Value, lanes: int, body: Callable[[Value, Value], object], step: int = 0) -> None:
        """Call `body(offset, mask)` over `count` elements. Only the last calls have masks, which can be slow."""
        step = step or lanes
        whole = (count - lanes + step).max(0) // step * step
        with self.loop(0, whole, step) as offset:
            body(offset, self.constant(BIT, 1, lanes))
        if step == lanes:
            with self.when(whole < count):
                body(whole, self.first_lanes(count - whole, lanes))
        else:
            with self.loop(whole, count, step) as offset:
                body(offset, self.first_lanes(count - offset, lanes))

    def return_if_stopped(self) -> None:
        """Leave the kernel if its stop flag, which is its first argument, is raised.

        Every loop that can run for long has this inside it.
        """
        stop_flag = self.builder.inttoptr(self.builder.function.args[0], POINTER)
        raised = self.builder.load_atomic(stop_flag, "monotonic", 1, typ=I8)
        with self.when(~Value(self, raised).equals(0), likely=False):
            self.leave()

    def leave(self) -> None:
        self.builder.ret(I64(0))

    @contextmanager
    def odometer(self, start: Value, stop: Value, extents: Sequence[Value]) -> Iterator[list[Value]]:
        """Yield cells `start` to `stop` of a row-major grid, as coordinates, with no division after the first."""
        digits: list[Variable] = []
        rest = start
        for extent in reversed(extents):
            digits.insert(0, Variable(rest % extent))
            rest //= extent
        with self.loop(start, stop):
            yield [digit.value for digit in digits]
            carry = self.constant(BIT, 1)
            for digit, extent in zip(reversed(digits), reversed(extents), strict=True):
                moved = digit.value + carry.cast("zext", I64)
                carry = moved.equals(extent)
                digit.value = carry.select(0, moved)

    def when(self, condition: Value, likely: bool | None = None) -> Any:
        return self.builder.if_then(condition.raw, likely)

    def either(self, condition: Value, likely: bool | None = None) -> Any:
        return self.builder.if_else(condition.raw, likely)

    def allocate(self, kind: Any, count: int | None = None) -> Any:
        """Take room on the stack, once at the kernel's start, however often this place runs."""
        with self.builder.goto_entry_block():
            return self.builder.alloca(kind, count)

    def stack(self, nbytes: int) -> Value:
        """Return the address of scratch memory that starts on a cache line."""
        slot = self.allocate(I8, nbytes)
        slot.align = CACHE_LINE
        return self.emit("ptrtoint", slot, I64)

    def load(self, address: Value, scalar: Any = I64, lanes: int = 0) -> Value:
        kind = ir.VectorType(scalar, lanes) if lanes else scalar
        return Value(self, self.builder.load(address.cast("inttoptr", POINTER).raw, align=1, typ=kind))

    def store(self, address: Value, value: Value) -> None:
        self.builder.store(value.raw, address.cast("inttoptr", POINTER).raw, align=1)

    def store_streaming(self, address: Value, line: Value) -> None:
        store = self.builder.store(line.raw, address.cast("inttoptr", POINTER).raw, align=CACHE_LINE)
        store.set_metadata("nontemporal", self.builder.module.add_metadata([I32(1)]))

    def load_masked(self, address: Value, mask: Value, others: Value) -> Value:
        """Load from one address or, for a vector of them, gather. Masked lanes touch no memory."""
        pointer, kind = address.cast("inttoptr", POINTER), others.raw.type
        name = "masked.gather" if address.lanes else "masked.load"
        return self.call(name, kind, [kind, pointer.raw.type], pointer, I32(1), mask, others)

    def store_masked(self, address: Value, mask: Value, value: Value) -> None:
        pointer = address.cast("inttoptr", POINTER)
        name = "masked.scatter" if address.lanes else "masked.store"
        self.call(name, ir.VoidType(), [value.raw.type, pointer.raw.type], value, pointer, I32(1), mask)

    def clear(self, address: Value, count: Value) -> None:
        self.call("memset", ir.VoidType(), [POINTER, I64], address.cast("inttoptr", POINTER), I8(0), count, BIT(0))

    def prefetch(self, address: Value, *, write: bool = False) -> None:
        locality, data = I32(3 if write else 2), I32(1)
        self.call(
            "prefetch", ir.VoidType(), [POINTER], address.cast("inttoptr", POINTER), I32(int(write)), locality, data
        )
