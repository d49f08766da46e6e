"""Rolling means and medians of long signals, by the algorithms that are made for them."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from harness import oracle
from opserve_core.arrays.dtypes import DTYPES
from opserve_kernels import TensorSpec
from opserve_kernels.cpu.choose import offers
from opserve_kernels.runtime.stopping import StopFlag, Stopped
from tests import problems
from tests.compare import assert_identical, assert_sums_close
from tests.kernels.backends import solve
from tests.kernels.fenced import FencedCpuBackend
from tests.kernels.strategies import laid_out

BACKENDS = {name: FencedCpuBackend(least_taps=0, algorithm=name) for name in ("rolling", "ranks")}


def pooled(algorithm, rule, x, side, padding=(0, 0), **fields):
    problem = rule(1, TensorSpec.of(x), side, 1, [padding], **fields)
    assert algorithm in offers(problem, specialise=True)
    return solve(BACKENDS[algorithm], problem, {"input": x})[0]


@pytest.mark.parametrize(
    ("dtype", "layout", "fields"),
    [
        ("float64", "row_major", {"count_include_pad": False}),
        ("float32", "channels_last", {"count_include_pad": True}),
        ("bfloat16", "reversed", {"divisor_override": 3}),
        ("float64", "crop", {"nodata": 0, "min_count": 2}),
        ("float32", "row_major", {"nodata": np.nan, "count_include_pad": True}),
        ("float32", "row_major", {"padding_mode": "reflect", "count_include_pad": False}),
    ],
)
def test_means_of_any_length_and_padding(dtype, layout, fields):
    rng, options = np.random.default_rng(0), {name: fields[name] for name in fields.keys() - {"padding_mode"}}
    for side, length in [(3, 1), (3, 1100), (17, 2), (17, 1200), (26, 29), (27, 70), (28, 131), (150, 500)]:
        before = int(rng.integers(side))
        after = int(rng.integers(max(0, side - before - length), side))
        x = rng.integers(0, 9, (1, 2, length)).astype(DTYPES[dtype])
        x = laid_out(np.where(x == 0, x.dtype.type(fields.get("nodata", 0)), x), layout)
        window = [(side, 1, 1, before, after)]
        windows = oracle.footprint_windows([length], window, padding_mode=fields.get("padding_mode"))
        want = oracle.counted_means(x, windows, **options)
        assert_sums_close(pooled("rolling", problems.avg_pool, x, side, (before, after), **fields), want, want)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("side", [3, 51, 1002])
def test_a_spike_or_a_nan_changes_no_bit_of_another_window(dtype, side):
    x = np.random.default_rng(0).standard_normal(9001).astype(dtype)
    clean = pooled("rolling", problems.avg_pool, x, side)
    x[[0, 2501, 5002, 9000]] = np.nan, 1e30, np.inf, -np.inf
    windows, got = sliding_window_view(x, side), pooled("rolling", problems.avg_pool, x, side)
    is_clean = (abs(windows) < 100).all(1)
    assert_identical(got[is_clean], clean[is_clean])
    assert_sums_close(got, windows.mean(1, np.float64), abs(windows).mean(1, np.float64))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("side", [3, 51])
def test_a_mean_is_right_where_its_sum_overflows(dtype, side):
    x = np.full(300, np.finfo(dtype).max / 2, dtype)
    np.testing.assert_allclose(pooled("rolling", problems.avg_pool, x, side), x[0], rtol=1e-6)


@pytest.mark.parametrize("dtype", ["int64", "uint64", "float64"])
@pytest.mark.parametrize("alike", [0, 0.01, 0.05, 1], ids="{} alike".format)
@pytest.mark.parametrize("bits", [20, 37, 62])
def test_medians_of_wide_cells_whose_leading_bits_are_alike(dtype, alike, bits):
    rng = np.random.default_rng(0)
    x = np.where(
        rng.random(3000) < alike, 2 ** (bits - 1) + rng.integers(-9, 9, 3000), rng.integers(2**bits, size=3000)
    )
    x[::1000] = 0
    x = x.view(dtype)
    assert_identical(pooled("ranks", problems.median_pool, x, 201), np.sort(sliding_window_view(x, 201))[:, 100])


def test_a_median_of_many_wide_cells_that_are_nearly_in_order():
    rng = np.random.default_rng(0)
    x = (rng.integers(-(2**20), 2**20, 300_001) << 40) + rng.integers(9, size=300_001)
    assert_identical(
        pooled("ranks", problems.median_pool, x, len(x) - 2), np.sort(sliding_window_view(x, len(x) - 2))[:, 149_999]
    )


def test_a_raised_flag_ends_a_rolling_mean():
    x, output, flag = np.ones(5000), np.zeros(4950), StopFlag()
    program = BACKENDS["rolling"].prepare(problems.avg_pool(1, TensorSpec.of(x), 51, 1))
    flag.stop()
    with flag.watched(), pytest.raises(Stopped):
        program.run({"input": x, "output": output})
    assert "rolling" in repr(program.variants) and not output.any()
