"""Medians, modes, footprints, padding modes and missing cells.

The oracle checks NumPy's back end, and that checks each algorithm of the others.
"""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import oracle
from opserve_core.arrays.dtypes import ALL_DTYPES, FLOAT_DTYPES
from opserve_kernels import ArgumentError, TensorSpec
from tests import problems
from tests.compare import assert_identical, assert_sums_close
from tests.kernels import strategies as some
from tests.kernels.backends import each_result
from tests.kernels.strategies import Case, awkward_values, laid_out, ordinary_values
from tests.kernels.test_algorithms import assert_all_identical, backends, reference, small_units  # noqa: F401

NAN = math.nan
RULES = {
    "max": problems.max_pool,
    "min": problems.min_pool,
    "mean": problems.avg_pool,
    "median": problems.median_pool,
    "mode": problems.mode_pool,
}
DTYPES = dict.fromkeys(RULES, ALL_DTYPES) | {
    "mean": some.DTYPES_THAT_MEANS_KEEP,
    "mode": [dtype for dtype in ALL_DTYPES if dtype not in FLOAT_DTYPES],
}
FOOTPRINTS = [None, "disc", "random", "sparse"]
PADDING_MODES = [None, "zeros", "reflect", "symmetric", "replicate", "circular"]
MISSING = [None, "nodata", "min_count"]
DIVISORS = [
    {},
    {"count_include_pad": True},
    {"count_include_pad": True},
    {"count_include_pad": False},
    {"divisor_override": -7},
]


def one_of(rng, options):
    return options[rng.integers(len(options))]


def drawn_case(rng, statistic, planes, outs, kernel, padding_mode):
    """With about these numbers of outputs."""
    sizes, window = [], []
    is_dense, is_blocks = rng.random() < 0.5, rng.random() < 0.3
    for out, length in zip(outs, kernel, strict=True):
        stride = 1 if is_dense else length if is_blocks else one_of(rng, [1, 2, 2, 3])
        dilation = 1 if statistic == "mean" or is_dense or is_blocks else one_of(rng, [1, 1, 2, 3])
        extent = dilation * (length - 1) + 1
        widest = extent + 2 if padding_mode else extent - 1
        before, after = (one_of(rng, [0, extent // 2, extent // 2, widest]) for _ in range(2))
        size = (out - 1) * stride + extent - before - after + int(rng.integers(stride))
        sizes.append(max(1 if padding_mode else dilation, size))
        window.append((length, stride, dilation, before, after))
    return Case((*planes, *sizes), window)


def drawn_footprint(rng, kind, kernel):
    if kind in (None, "disc"):
        return kind
    footprint = rng.random(kernel) < (0.7 if kind == "random" else 0.1)
    footprint[tuple(length // 2 for length in kernel)] |= rng.random() < 0.7 or not footprint.any()
    return footprint


def drawn_missing(rng, kind, dtype, taps):
    if kind is None:
        return {}
    if dtype in FLOAT_DTYPES:
        values = [NAN, NAN, NAN, 0.0, 2.0, -1.5, math.inf, -math.inf]
    else:
        values = [False, True] if dtype.kind == "b" else [0, 0, 1, np.iinfo(dtype).min, np.iinfo(dtype).max]
    min_count = one_of(rng, [2, taps // 4 + 1, taps // 2 + 1, taps]) if kind == "min_count" else 1
    return {"nodata": one_of(rng, values), "min_count": min_count}


def varied_values(rng, shape, dtype):
    """They use all of an integer's bits. Floats are ordinary, with a few awkward ones."""
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return np.where(rng.random(shape) < 0.003, awkward_values(rng, shape, dtype), ordinary_values(rng, shape, dtype))


def inputs(rng, shape, dtype, nodata=None, **_):
    for values, share_missing in ((ordinary_values, 0.5), (varied_values, 0.05), (awkward_values, 0.2)):
        x = values(rng, shape, dtype)
        if nodata is not None:
            x[rng.random(shape) < share_missing] = nodata
            x[..., : rng.integers(shape[-1]) // 2] = nodata  # a hole that can hold whole windows
        yield x


def arguments_of(rng, statistic, case, footprint, padding_mode):
    arguments = case.arguments | {"kernel_size": case.kernel, "ceil_mode": rng.random() < 0.4}
    if statistic == "mean":
        del arguments["dilation"]
    return arguments | {"footprint": drawn_footprint(rng, footprint, case.kernel), "padding_mode": padding_mode}


def assert_means_close(got, exact, x, kernel_size, nodata=None, divisor_override=None, **_):
    """`exact` is the float64 answer."""
    cells = x.astype(float)
    magnitude = np.abs(cells[np.isfinite(cells)]).max(initial=0)
    magnitude *= math.prod(kernel_size) / abs(divisor_override) if divisor_override else 1
    if nodata is not None:
        np.testing.assert_array_equal(got.astype(float) == nodata, exact == nodata)
        neighbour = oracle.next_value(nodata, got.dtype)
        with np.errstate(invalid="ignore"):
            has_moved = (got.astype(float) == neighbour) & (abs(exact - nodata) <= abs(exact - neighbour))
        got = np.where(has_moved, got.dtype.type(nodata), got)
    assert_sums_close(got, exact, magnitude)


@pytest.mark.parametrize("statistic", RULES)
def test_the_reference_follows_the_rules_in_every_combination(statistic):
    rng, rule = np.random.default_rng(list(statistic.encode())), RULES[statistic]
    for footprint, padding_mode, missing in itertools.product(FOOTPRINTS, PADDING_MODES, MISSING * 2):
        rank, dtype = one_of(rng, [1, 2, 2, 3]), one_of(rng, DTYPES[statistic])
        kernel = [one_of(rng, [1, 3, 3, 5] if footprint == "disc" else [1, 2, 3, 4]) for _ in range(rank)]
        outs = rng.integers(1, [0, 12, 6, 4][rank], rank).tolist()
        case = drawn_case(rng, statistic, one_of(rng, [(1, 2), (2, 1)]), outs, kernel, padding_mode)
        arguments = arguments_of(rng, statistic, case, footprint, padding_mode)
        options = drawn_missing(rng, missing, dtype, math.prod(kernel))
        options |= one_of(rng, DIVISORS) if statistic == "mean" else {}
        try:
            shaping = (arguments[name] for name in ("ceil_mode", "footprint", "padding_mode"))
            windows = oracle.footprint_windows(case.shape[2:], case.window, *shaping)
        except oracle.Refused:
            with pytest.raises(ArgumentError, match="nothing but padding"):
                reference(rule, np.zeros(case.shape, dtype), **arguments)
            continue
        for x in inputs(rng, case.shape, dtype, **options):
            same_dtype = {"output_dtype": dtype} if statistic == "mean" else {}
            (got,) = reference(rule, x, **arguments, **options, **same_dtype)
            if statistic != "mean":
                wanted = oracle.counted_picks(x, windows, statistic, **options)
                assert_identical(got, wanted[0])
            elif dtype in FLOAT_DTYPES:
                assert_means_close(got, oracle.counted_means(x, windows, **options), x, kernel, **options)
            else:
                assert_identical(got, oracle.counted_means(x, windows, **options))
            if statistic in ("max", "min"):
                results = reference(rule, x, **arguments, **options, return_indices=True)
                for got, want in zip(results, wanted, strict=True):
                    assert_identical(got, want)


GAPPY, LABELS = np.float32([1, NAN, 3, NAN, NAN, NAN]), np.uint8([7, 3, 7, 3, 0, 0, 0, 5])


@pytest.mark.parametrize(
    ("statistic", "cells", "window", "options", "wanted"),
    [
        ("median", np.int16([5, 1, 4, 2, 9]), (4, 1, 0), {}, [2, 2]),
        ("median", np.int16([5, 1, 4, 2, 9]), (3, 1, 1), {}, [1, 4, 2, 4, 2]),
        ("median", np.float16([0.0, -0.0, 0.0, 0.0, NAN, 1]), (2, 2, 0), {}, [-0.0, 0.0, NAN]),
        ("mode", LABELS, (4, 4, 0), {}, [3, 0]),
        ("mode", LABELS, (4, 4, 0), {"nodata": 0}, [3, 5]),
        ("max", np.int8([1, 2, 4]), (1, 1, 2), {"padding_mode": "symmetric"}, [2, 1, 1, 2, 4, 4, 2]),
        ("max", np.int8([1, 2, 4]), (1, 1, 2), {"padding_mode": "reflect"}, [4, 2, 1, 2, 4, 2, 1]),
        ("max", np.int8([1, 2, 4]), (1, 1, 2), {"padding_mode": "replicate"}, [1, 1, 1, 2, 4, 4, 4]),
        ("max", np.int8([1, 2, 4]), (1, 1, 2), {"padding_mode": "circular"}, [2, 4, 1, 2, 4, 1, 2]),
        ("max", np.int8([1, 2, 4, 3]), (3, 1, 0), {"footprint": [1, 1, 0]}, [2, 4]),
        ("mean", GAPPY, (3, 1, 0), {"nodata": NAN}, [2, 3, 3, NAN]),
        ("mean", GAPPY, (3, 1, 0), {"nodata": NAN, "min_count": 2}, [2, NAN, NAN, NAN]),
        ("mean", np.int8([-1, 1]), (2, 2, 0), {"nodata": 0}, [1]),
        ("mean", np.float16([-1, 1]), (2, 2, 0), {"nodata": 0}, [2**-24]),
        (
            "mean",
            np.uint8([200, 200]),
            (2, 2, 0),
            {"nodata": 255, "divisor_override": 1, "output_dtype": "uint8"},
            [254],
        ),
    ],
)
@backends
def test_worked_examples(backend, statistic, cells, window, options, wanted):
    arguments = dict(zip(("kernel_size", "stride", "padding"), window, strict=True)) | options
    assert_identical(
        reference(RULES[statistic], cells[None, None], **arguments)[0][0, 0], np.array(wanted, cells.dtype)
    )
    assert_all_identical(backend, RULES[statistic], cells[None, None], **arguments)


@pytest.mark.parametrize(
    ("statistic", "dtype", "options", "field"),
    [
        ("mode", "float32", {}, "input"),
        ("max", "uint8", {"kernel_size": 4, "footprint": "disc"}, "footprint"),
        ("max", "uint8", {"footprint": [1, 1]}, "footprint"),
        ("max", "uint8", {"footprint": [1, 0, 0], "padding": 1}, "footprint"),
        ("mean", "uint8", {"nodata": -1}, "nodata"),
        ("mean", "uint8", {"nodata": NAN}, "nodata"),
        ("median", "uint8", {"min_count": 2}, "min_count"),
        ("median", "uint8", {"padding_mode": "mirror"}, "padding_mode"),
    ],
)
def test_refusals(statistic, dtype, options, field):
    with pytest.raises(ArgumentError) as refusal:
        reference(RULES[statistic], np.zeros((1, 1, 8), dtype), **{"kernel_size": 3} | options)
    assert refusal.value.field == field


def wide_case(rng, statistic, footprint, padding_mode, most_taps):
    """Small or large windows, over rows of several vectors if that takes no more than `most_taps`."""
    rank = one_of(rng, [2, 2, 2, 1, 3])
    large = {1: [16, 33, 90], 2: [7, 8, 11, 17], 3: [3, 4, 5]}[rank]
    lengths = one_of(rng, [[3, 3, 2, 2, 1, 4, 5], [3, 3, 2, 5], large])
    kernel = [one_of(rng, lengths) | (footprint == "disc") for _ in range(rank)]
    kernel = one_of(rng, [kernel, kernel[:1] * rank])
    shape = [one_of(rng, [1, 1, 2]), one_of(rng, [1, 1, 1, 3, 3, 4, 21, 70])]
    shape += [*rng.integers(1, 40 if rank == 2 else 9, rank - 1).tolist(), one_of(rng, [5, 67, 131, 200, 333])]
    while math.prod(shape) * math.prod(kernel) > most_taps and max(shape[2:]) > 1:
        spare = np.subtract(shape[2:], 1) / [*[1] * (rank - 1), 24]  # the width gives way last
        shape[2 + spare.argmax()] = shape[2 + spare.argmax()] * 2 // 3
    return drawn_case(rng, statistic, shape[:2], shape[2:], kernel, padding_mode)


def drawn_calls(rng, backend, statistic, layout):
    """Several inputs, with the same arguments."""
    dtype = one_of(rng, [*DTYPES[statistic], *map(np.dtype, ["uint8", "uint16"] * 2)])
    dtype = np.dtype("float32") if statistic != "mode" and rng.random() < 0.2 else dtype
    while True:
        footprint, padding_mode = one_of(rng, [None, *FOOTPRINTS]), one_of(rng, [None, None, *PADDING_MODES])
        case = wide_case(rng, statistic, footprint, padding_mode, 600_000 if backend.device == "cpu" else 30_000)
        arguments = arguments_of(rng, statistic, case, footprint, padding_mode)
        try:
            RULES[statistic](case.rank, TensorSpec(case.shape, dtype), **arguments)
            break
        except ArgumentError as refusal:
            assert "nothing but padding" in str(refusal)
    arguments |= drawn_missing(rng, one_of(rng, [None, *MISSING]), dtype, math.prod(case.kernel))
    return [(laid_out(x, layout), arguments) for x in inputs(rng, case.shape, dtype, **arguments)]


def on_drawn_layouts(test):
    """Each example compiles several kernels, so there are fewer than usual."""
    # Hypothesis repeats a seed with other layouts, so the layouts go into the seed.
    examples = st.tuples(some.input_layouts("input"), st.just(()) | some.output_layouts, st.integers(0, 2**32)).map(
        lambda drawn: (drawn[0]["input"], drawn[1], np.random.default_rng(list(repr(drawn).encode())))
    )
    return backends(settings(max_examples=settings.default.max_examples * 5 // 12)(given(example=examples)(test)))


@on_drawn_layouts
def test_extremes(backend, example):
    layout, into, rng = example
    statistic = one_of(rng, ["max", "min"])
    indices = one_of(rng, [{}, {"return_indices": True, "indices_dtype": one_of(rng, ["int32", "int64"])}])
    for x, arguments in drawn_calls(rng, backend, statistic, layout):
        assert_all_identical(backend, RULES[statistic], x, into, **arguments, **indices)


@on_drawn_layouts
def test_means(backend, example):
    layout, into, rng = example
    divisor = one_of(rng, DIVISORS)
    for x, arguments in drawn_calls(rng, backend, "mean", layout):
        if x.dtype not in FLOAT_DTYPES:
            assert_all_identical(backend, problems.avg_pool, x, into, **arguments, **divisor)
            continue
        (exact,) = reference(problems.avg_pool, x.astype(float), **arguments, **divisor)
        for (got,) in each_result(backend, problems.avg_pool, x.ndim - 2, {"input": x}, into, **arguments, **divisor):
            assert_means_close(got, exact, x, **arguments, **divisor)


@on_drawn_layouts
def test_medians(backend, example):
    layout, into, rng = example
    for x, arguments in drawn_calls(rng, backend, "median", layout):
        assert_all_identical(backend, problems.median_pool, x, into, **arguments)


@on_drawn_layouts
def test_modes(backend, example):
    layout, into, rng = example
    for x, arguments in drawn_calls(rng, backend, "mode", layout):
        assert_all_identical(backend, problems.mode_pool, x, into, **arguments)


@backends
@pytest.mark.parametrize("padding_mode", [None, "zeros", "symmetric"])
def test_a_large_box_with_holes(backend, padding_mode):
    arguments = {"kernel_size": (19, 150), "stride": (2, 7), "padding": (9, 75), "ceil_mode": True}
    arguments |= {"padding_mode": padding_mode, "nodata": -1, "min_count": 600}
    for x in inputs(np.random.default_rng(0), (1, 2, 22, 170), np.dtype("int16"), **arguments):
        assert_all_identical(backend, problems.avg_pool, x, **arguments)
        assert_all_identical(backend, problems.min_pool, x, **arguments, return_indices=True)


@backends
@pytest.mark.parametrize("statistic", ["median", "mode"])
@pytest.mark.parametrize(
    ("dtype", "kernel", "others_end"), [("uint8", (1, 300), 50), ("uint8", (260, 270), 30), ("int16", (260, 270), 30)]
)
def test_counts_do_not_overflow(backend, statistic, dtype, kernel, others_end):
    """A count of the sevens that wrapped at 8 or 16 bits would lose to the others'."""
    x = np.full((1, 1, kernel[0] + 1, kernel[1] + 2), 7, dtype)
    x[..., 10:14], x[..., 20:others_end] = 3, 90
    for (got,) in each_result(backend, RULES[statistic], 2, {"input": x}, (), kernel_size=kernel, stride=1):
        assert_identical(got, np.full((1, 1, 2, 3), 7, dtype))
