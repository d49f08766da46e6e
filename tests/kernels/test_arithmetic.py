"""Each step of arithmetic on each back end, against NumPy and Python's exact numbers."""

import itertools
import math

import numpy as np
import pytest

from harness import arithmetic_oracle as oracle
from opserve_core.arrays.dtypes import ALL_DTYPES, BOOL, FLOAT_DTYPES, limits
from opserve_core.operators import ARITHMETIC_STEPS
from opserve_core.operators.operands import plain_number
from opserve_kernels import ArgumentError, TensorSpec
from tests.compare import assert_identical
from tests.effort import is_quick
from tests.kernels.backends import BACKENDS, backend_named, solve
from tests.kernels.strategies import EDGES, LAYOUTS, laid_out, with_outputs

BINARY = [name for name in ARITHMETIC_STEPS if name not in ("astype", "logical_and", "logical_or")]
WHOLE_NUMBERS = [0, 1, -1, 2, 100, 127, 200, 255, -128, -200, 300, 70000, -(2**31), 2**32, -(2**63), 2**63, 2**64 - 1]
NUMBERS = [*WHOLE_NUMBERS, True, False, 0.5, -0.0, 0.1, 2.0, 1e10, 1e300, 5e-324, math.inf, -math.inf, math.nan]
# These lie at or beside the ties and the limits of some type.
TIES = [0.5, 1.5, 2.5, -0.5, -1.5, 127.5, 254.5, 255.5, -128.5, 2049, 65519.99, 65520, 257 + 2**-30, 2**31 - 0.5, 2**63]
LONG_TIES = [2**24 + 1, 2**24 + 2**16 + 1, 2**53 + 1, 2**60 + 2**36 + 1, 2**60 + 2**52 + 1, 2**60 + 2**52, 2**32]


# The general back ends add nothing here: one leaves arithmetic to the reference, and the other has the same kernel.
@pytest.fixture(params=[each for each in BACKENDS if not each.values[0].endswith("general")])
def backend(request):
    return backend_named(request.param)


def cells(rng, shape, dtype, has_nan=True):
    """Return random bits, mixed with small numbers, the type's extremes and ties."""
    if dtype == BOOL:
        return rng.choice(np.uint8([0, 0, 0, 1, 2, 255]), shape).view(bool)
    values = rng.integers(0, 256, (*shape, dtype.itemsize), np.uint8).view(dtype)[..., 0]
    with np.errstate(all="ignore"):
        if dtype in FLOAT_DTYPES:
            subnormals = np.array([1, 3], f"u{dtype.itemsize}").view(dtype)
            special = np.array([0.0, -0.0, 1, -2, 0.1, np.inf, -np.inf, np.nan, *subnormals, *TIES], float).astype(
                dtype
            )
        else:
            low, high = limits(dtype)
            wanted = [low, low + 1, high - 1, high, 0, 1, -1, 2, -2, 3, 100, *LONG_TIES, *(-tie for tie in LONG_TIES)]
            special = np.array([value for value in wanted if low <= value <= high], dtype)
        values = np.where(rng.random(shape) < 0.6, rng.choice(special, shape), values)
        return values if has_nan else np.where(values != values, np.zeros((), dtype), values)


def check_step(backend, op, output_layout=None, **fields):
    arrays = {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}
    numbers = {name: plain_number(value, name) for name, value in fields.items() if name not in (*arrays, "dtype")}
    specs = {name: TensorSpec.of(array) for name, array in arrays.items()}
    problem, outputs = with_outputs(ARITHMETIC_STEPS[op].problem(**fields | numbers | specs), [output_layout])
    [got] = solve(backend, problem, arrays, outputs)
    try:
        assert_identical(got, oracle.answer(op, **fields))
    except AssertionError as error:
        error.add_note(f"{op} of {specs} and {numbers}, giving {problem.outputs}")
        raise


def some_of(cases, backend, rng, most_compiled):
    """Return a sample of the cases, which is smaller where each needs a kernel of its own, and in a quick run."""
    cases, compiles_each = list(cases), backend.device == "cpu" and backend.kernels is not None
    count = (most_compiled if compiles_each else 200) * (1 if is_quick() else 4)
    return [cases[at] for at in rng.permutation(len(cases))[:count]]


def condition_for(op, rng, shape):
    return {"condition": cells(rng, shape, BOOL)} if op == "where" else {}


def test_two_tensors_of_any_types(backend):
    rng = np.random.default_rng(0)
    for op, left, right in some_of(itertools.product(BINARY, ALL_DTYPES, ALL_DTYPES), backend, rng, 25):
        sides = {"input": cells(rng, [150], left), "other": cells(rng, [150], right)}
        check_step(backend, op, **sides, **condition_for(op, rng, [150]))


@pytest.mark.parametrize("op", ["add", "subtract", "multiply"])
def test_integers_of_one_type_saturate(backend, op):
    rng = np.random.default_rng(1)
    for dtype in some_of([dtype for dtype in ALL_DTYPES if dtype not in FLOAT_DTYPES], backend, rng, 3):
        check_step(backend, op, input=cells(rng, [300], dtype), other=cells(rng, [300], dtype))


@pytest.mark.parametrize("op", ["logical_and", "logical_or"])
def test_any_byte_but_zero_is_true(backend, op):
    rng = np.random.default_rng(2)
    for other in (cells(rng, [99], BOOL), True, np.False_):
        check_step(backend, op, input=cells(rng, [99], BOOL), other=other)


def test_a_number_on_either_side(backend):
    rng = np.random.default_rng(3)
    for op, dtype, sides in some_of(
        itertools.product(BINARY, ALL_DTYPES, [("input", "other"), ("other", "input")]), backend, rng, 12
    ):
        typed = cells(rng, [1], ALL_DTYPES[rng.integers(len(ALL_DTYPES))])[0]
        for number in (typed, *(NUMBERS[at] for at in rng.choice(len(NUMBERS), 2 if is_quick() else 8, False))):
            operands = dict(zip(sides, (cells(rng, [70], dtype), number), strict=True))
            check_step(backend, op, **operands, **condition_for(op, rng, [70]))


@pytest.mark.parametrize(
    ("op", "input", "other"),
    [
        ("add", "uint8", 300),
        ("subtract", "uint8", -1),
        ("subtract", 300, "uint8"),
        ("greater", "uint8", -1),
        ("multiply", "int8", 200),
        ("add", "int64", 2**63),
        ("subtract", "uint64", -(2**63)),
        ("multiply", "int64", 2**64 - 1),
        ("less", "uint64", "int64"),
        ("where", "uint8", -5),
        ("where", 1, 0.5),
    ],
)
def test_an_integer_past_the_type_gives_the_exact_answer(backend, op, input, other):
    rng = np.random.default_rng(4)
    input, other = (cells(rng, [200], np.dtype(side)) if isinstance(side, str) else side for side in (input, other))
    check_step(backend, op, input=input, other=other, **condition_for(op, rng, [200]))


def test_astype_rounds_once_and_saturates(backend):
    rng = np.random.default_rng(5)
    rounded_twice_by_numpy = [("int64", "bfloat16"), ("uint32", "bfloat16"), ("float64", "bfloat16")]
    for source, target in rounded_twice_by_numpy + some_of(itertools.product(ALL_DTYPES, ALL_DTYPES), backend, rng, 20):
        source, target = np.dtype(source), np.dtype(target)
        check_step(backend, "astype", input=cells(rng, [150], source, target.kind not in "iu"), dtype=target)


@pytest.mark.parametrize("place", [0, 77, 99])
def test_astype_refuses_nan_for_an_integer_type(backend, place):
    values = np.ones(100, np.float32)
    values[place] = np.nan
    with pytest.raises(ArgumentError, match="astype: input has a NaN, which uint8 cannot hold"):
        check_step(backend, "astype", input=values, dtype="uint8")


def test_any_number_of_axes_with_any_strides(backend):
    rng = np.random.default_rng(6)

    def anywhere(array):
        order = rng.permutation(array.ndim) if rng.random() < 0.4 else np.arange(array.ndim)
        return laid_out(array.transpose(order), rng.choice(LAYOUTS)).transpose(np.argsort(order))

    for turn in range(27 if is_quick() else 180):
        shape = rng.integers(1, 4, turn % 8 + 1)
        shape[rng.integers(len(shape))] = rng.choice(EDGES if len(shape) < 6 else [2, 9])
        dtype = np.dtype(["uint8", "float32"][turn % 2])
        input, other = (anywhere(cells(rng, shape, dtype)) for _ in range(2))
        if turn % 3 == 0:
            other = np.broadcast_to(other[tuple(slice(rng.choice([1, length])) for length in shape)], shape)
        check_step(backend, "subtract", rng.choice([None, None, *LAYOUTS]), input=input, other=other)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1, 1), (3, 20000), (300, 170)], ids=str)
def test_no_axes_no_cells_and_several_units(backend, shape):
    rng = np.random.default_rng(7)
    input, other = (np.array(rng.random(shape), np.float32, order=order) for order in "CF")
    check_step(backend, "subtract", input=input, other=other)
