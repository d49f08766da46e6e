"""Holes that are kept, and the holes of convolution and of adaptive pooling, on each back end against the oracle."""

import math

import numpy as np
import pytest

import opserve_kernels as ops
from harness import oracle
from opserve_core.arrays.dtypes import ALL_DTYPES, FLOAT_DTYPES
from opserve_core.operators.depthwise_conv import CONVOLVED_DTYPES
from opserve_kernels import ArgumentError, TensorSpec
from opserve_kernels.lowering.axes import prepare
from opserve_kernels.testing import assert_correct
from tests import problems
from tests.kernels.backends import run
from tests.kernels.strategies import LAYOUTS, Case, laid_out
from tests.kernels.test_output_dtypes import (
    assert_equal,
    assert_means,
    exactly_summed_values,
    generators,
    kinds_of_backend,
    results_of,
    small_case,
)
from tests.kernels.test_windows import DTYPES, PADDING_MODES, RULES, one_of

NAN = math.nan


def case_on_the_grid(rng, may_dilate):
    rank, window = one_of(rng, [1, 2, 2, 3]), []
    for _ in range(rank):
        kernel, dilation = one_of(rng, [1, 2, 3, 3]), one_of(rng, [1, 1, 2]) if may_dilate else 1
        before = int(rng.integers(dilation * (kernel - 1) + 1))
        window.append((kernel, 1, dilation, before, dilation * (kernel - 1) - before))
    planes = one_of(rng, [(1, 1), (2, 1), (1, 3), (1, 9)])
    return Case((*planes, *rng.integers(2, 4, rank - 1).tolist(), one_of(rng, [3, 19, 37])), window)


def with_holes(rng, shape, dtype, share):
    """Return an input in some layout, and its nodata."""
    nodata = one_of(rng, [NAN, NAN, 0.0, -2.0] if dtype in FLOAT_DTYPES else [0, 1])
    x = exactly_summed_values(rng, shape, dtype)
    x[rng.random(shape) < share] = nodata
    return laid_out(x, one_of(rng, LAYOUTS)), nodata


@kinds_of_backend
def test_a_pooling_keeps_the_holes_of_its_input(backend):
    for rng in generators(backend, 3):
        statistic, padding_mode = one_of(rng, list(RULES)), one_of(rng, [None] * 4 + PADDING_MODES)
        case = case_on_the_grid(rng, may_dilate=statistic != "mean")
        x, nodata = with_holes(
            rng, case.shape, one_of(rng, ALL_DTYPES if statistic == "mean" else DTYPES[statistic]), 0.3
        )
        windows = oracle.footprint_windows(case.shape[2:], case.window, padding_mode=padding_mode)
        arguments = case.arguments | {"kernel_size": case.kernel, "padding_mode": padding_mode}
        arguments |= {"nodata": nodata, "holes": "keep"}
        if statistic == "mean":
            del arguments["dilation"]
            arguments["output_dtype"] = "float64"
            filled = [oracle.rounded_means(x, windows, np.dtype("float64"), nodata)]
        else:
            filled = oracle.counted_picks(x, windows, statistic, nodata)
        if statistic in ("max", "min"):
            arguments |= {"return_indices": rng.random() < 0.7, "indices_dtype": one_of(rng, ["int32", "int64"])}
        wanted = [
            oracle.with_holes_kept(x, each, nodata, mark) for each, mark in zip(filled, (nodata, -1), strict=False)
        ]
        into = [one_of(rng, [None, *LAYOUTS]) for _ in range(2)]
        got, *indices = run(backend, RULES[statistic], case.rank, {"input": x}, into, **arguments)
        assert_equal(got, wanted[0])
        for each in indices:
            np.testing.assert_array_equal(each, wanted[1])


@kinds_of_backend
def test_a_convolution_whose_window_holds_a_hole_gives_a_hole(backend):
    for rng in generators(backend, 4):
        padding_mode, keeps = one_of(rng, ["zeros"] * 3 + PADDING_MODES[1:]), rng.random() < 0.4
        case = case_on_the_grid(rng, may_dilate=True) if keeps else small_case(rng, "convolution", padding_mode)
        dtype, filters = one_of(rng, CONVOLVED_DTYPES), case.shape[1] * one_of(rng, [1, 1, 2])
        x, nodata = with_holes(rng, case.shape, dtype, 0.4 / math.prod(case.kernel))
        output_dtype = one_of(rng, [dtype, dtype, np.dtype("float32"), np.dtype("float64")])
        weight = rng.integers(-1, 2, (filters, 1, *case.kernel)).astype(dtype if dtype in FLOAT_DTYPES else "float32")
        want = oracle.rounded_conv(x, weight, None, case.window, padding_mode, output_dtype, nodata)
        want = oracle.with_holes_kept(x, want, nodata, nodata) if keeps else want
        tensors, into = {"input": x, "weight": weight}, [one_of(rng, [None, *LAYOUTS])]
        arguments = case.arguments | {"padding_mode": padding_mode, "output_dtype": output_dtype}
        arguments |= {"nodata": nodata, "holes": "keep" if keeps else "fill"}
        assert_equal(run(backend, problems.depthwise_conv, case.rank, tensors, into, **arguments)[0], want)
        assert_correct(f"depthwise_conv{case.rank}d", {"output": want}, **tensors, **arguments)


@kinds_of_backend
def test_adaptive_pooling_leaves_holes_out(backend):
    for rng in generators(backend, 5):
        shape = case_on_the_grid(rng, may_dilate=False).shape
        outs = [one_of(rng, [1, 2, 7, size + 2]) for size in shape[2:]]
        x, nodata = with_holes(rng, shape, one_of(rng, ALL_DTYPES), 0.5)
        windows = {cell: (positions, 0) for cell, positions in oracle.adaptive_windows(shape[2:], outs).items()}
        missing = {"nodata": nodata, "min_count": one_of(rng, [1, 1, 3])}
        if rng.random() < 0.5:
            want = oracle.rounded_means(x, windows, oracle.mean_dtype(x.dtype), **missing)
            for (got,) in results_of(backend, problems.adaptive_avg_pool, {"input": x}, output_size=outs, **missing):
                assert_means(got, want, x)
            continue
        wanted, arguments = (
            oracle.counted_picks(x, windows, "max", **missing),
            {"output_size": outs, "return_indices": True},
        )
        for results in results_of(backend, problems.adaptive_max_pool, {"input": x}, **arguments, **missing):
            for got, want in zip(results, wanted, strict=True):
                assert_equal(got, want)


@pytest.mark.parametrize("backend", ["llvm", "emulated-cuda"], indirect=True)
def test_no_step_falls_to_the_reference(backend):
    x, weight = TensorSpec((512, 512), "int16"), TensorSpec((1, 1, 3, 3))
    plain, holed = (
        prepare(problems.depthwise_conv(2, x, weight, padding="same", **options), backend)
        for options in ({}, {"nodata": -9999, "holes": "keep"})
    )
    assert len(holed.variants) == len(plain.variants) + 3  # They find, pool and mark the holes.


@kinds_of_backend
def test_a_convolution_keeps_a_hole_that_its_window_steps_over(backend):
    tensors = {"input": np.int16([1, 2, -9, 4, 5, 6]), "weight": np.ones((1, 1, 2), np.float32)}
    for holes, wanted in (("fill", [2, -9, 6, -9, 10, 5]), ("keep", [2, -9, -9, -9, 10, 5])):
        (got,) = run(backend, problems.depthwise_conv, 1, tensors, (), padding=1, dilation=2, nodata=-9, holes=holes)
        assert got.tolist() == wanted


def test_holes_are_kept_along_any_axes():
    x = np.random.default_rng(0).integers(0, 3, (2, 5, 3, 20000), np.int16)
    filled, kept = (ops.max_pool1d(x, 3, 1, "same", nodata=0, holes=holes, axes=1) for holes in ("fill", "keep"))
    np.testing.assert_array_equal(kept, np.where(x == 0, 0, filled))


@pytest.mark.parametrize(("holes", "medians"), [(None, [5, 5, 5, 0]), ("fill", [5, 5, 5, 0]), ("keep", [5, 5, 0, 0])])
def test_an_array_is_filled_by_default(holes, medians):
    assert ops.median_pool1d(np.uint8([5, 5, 0, 0]), 3, 1, "same", nodata=0, holes=holes).tolist() == medians


@pytest.mark.parametrize(
    ("cells", "weights", "options", "wanted"),
    [
        ([1, -9, 3, 4, 5], [0, 1, 0], {"nodata": -9}, [-9, -9, -9, 4, 5]),  # A zero weight reads its cell too.
        ([1, 2, 3], [1, 1, 1], {"nodata": 0}, [3, 6, 5]),  # A padded zero is no hole.
        ([-9, 2, 3, 4], [1, 1, 1], {"nodata": -9, "padding_mode": "circular"}, [-9, -9, 9, -9]),
        ([1, 1, 1], [1, 1, 1], {"nodata": 2}, [3, 3, 3]),  # A sum of 2 moves up.
    ],
)
def test_worked_convolutions(cells, weights, options, wanted):
    assert ops.depthwise_conv1d(np.int16(cells), np.float32([[weights]]), padding=1, **options).tolist() == wanted


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stride": 1, "nodata": 0, "holes": "keep"}, r"sizes go from \[4\] to \[2\]"),
        (
            {"stride": 2, "padding": [[2, 3]], "padding_mode": "reflect", "nodata": 0, "holes": "keep"},
            "stride is not 1",
        ),
        ({"stride": 1, "padding": "same", "holes": "keep"}, "needs nodata"),
        ({"nodata": 0, "holes": True}, 'use "fill" or "keep"'),
    ],
)
def test_refusals(options, words):
    with pytest.raises(ArgumentError, match=words) as refusal:
        ops.max_pool1d(np.zeros(4, np.uint8), 3, **options)
    assert refusal.value.field == "holes"


def test_assert_correct_explains_holes():
    call = {"input": np.int16([5, 5, 0, 0]), "padding": "same", "stride": 1, "nodata": 0}
    with pytest.raises(AssertionError, match=r'(?s)input\[2\] = 0 is a hole.*right with holes="fill"'):
        assert_correct("medianpool1d", {"output": np.int16([5, 5, 5, 0])}, **call, kernel_size=3, holes="keep")
    with pytest.raises(AssertionError, match=r"(?s)output\[1\] is 10; it must be 0.*\(0\) \* 1.0"):
        assert_correct(
            "depthwise_conv1d", {"output": np.int16([10, 10, 0, 0])}, **call, weight=np.ones((1, 1, 3), "f4")
        )
