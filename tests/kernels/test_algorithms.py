"""Every algorithm that applies, forced in turn, on windows of every size and on any number of threads.

NumPy's back end, which the oracle checks, gives the answer.
"""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opserve_core.arrays.dtypes import FLOAT_DTYPES
from opserve_core.operators.depthwise_conv import CONVOLVED_DTYPES
from opserve_core.statistics.mean import Mean
from opserve_kernels import TensorSpec
from opserve_kernels.cpu.algorithms.staged import convolution
from opserve_kernels.cpu.algorithms.sweep import sweep_pass
from opserve_kernels.cpu.choose import offers
from opserve_kernels.cpu.statistics import statistic_over_boxes
from opserve_kernels.reference.backend import NumpyBackend
from opserve_kernels.runtime import threads
from tests import problems
from tests.compare import assert_identical, assert_sums_close
from tests.effort import every_other_if_quick
from tests.kernels import strategies as some
from tests.kernels.backends import each_result, run
from tests.kernels.strategies import awkward_values, laid_out, ordinary_values

backends = pytest.mark.parametrize(
    "backend", ["llvm", "emulated-cuda", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)


@st.composite
def cases(draw, dilations=(1,)):
    """A shape, and a window's arguments."""
    is_small = draw(st.booleans())
    rank = draw(st.sampled_from([2, 2, 1, 3]))
    longest = {1: 700, 2: 48, 3: 13}[rank]
    shape, axes = [draw(st.sampled_from([1, 1, 2])), draw(st.sampled_from([1, 1, 3, 3, 4, 21]))], []
    for _ in range(rank):
        size, dilation = draw(st.integers(longest // 3, longest)), draw(st.sampled_from(dilations))
        kernel = draw(
            st.sampled_from([3, 2, 3, 4, min(size, 7), 1] if is_small else [size // 2, size // 3, size, 2, 1])
        )
        kernel = max(1, kernel // dilation)
        stride = draw(st.sampled_from([1, 1, 1, 2, 3, 9, kernel, kernel + 2]))
        padding = [draw(st.sampled_from([0, kernel // 2, dilation * (kernel - 1)])) for _ in range(2)]
        shape.append(size)
        axes.append((kernel, stride, padding, dilation))
    arguments = dict(zip(("kernel_size", "stride", "padding", "dilation"), zip(*axes, strict=True), strict=True))
    return shape, arguments | {"ceil_mode": draw(st.booleans())}


@pytest.fixture(autouse=True)
def small_units(monkeypatch):
    """Shrink the units, so that small tensors have several."""
    monkeypatch.setattr(sweep_pass, "LIVE_BYTES", 4096)
    monkeypatch.setattr(sweep_pass, "LONG_LIVE_BYTES", 4096)  # AMD's processors go by this one.
    monkeypatch.setattr(sweep_pass, "UNIT_BYTES", 1024)
    monkeypatch.setattr(sweep_pass, "LEAST_UNIT_WINDOWS", 1)
    monkeypatch.setattr(convolution, "BUDGET_BYTES", 4096)
    monkeypatch.setattr(threads, "LEAST_COST_A_THREAD", 1)
    monkeypatch.setattr(threads, "_threads", 3)


@pytest.mark.parametrize("needs_long_runs", [False, True])
def test_small_units_cut_a_short_row_on_any_processor(monkeypatch, needs_long_runs):
    processor = dataclasses.replace(sweep_pass.machine(), needs_long_runs=needs_long_runs)
    monkeypatch.setattr(sweep_pass, "machine", lambda: processor)
    problem = problems.max_pool(1, TensorSpec([700]), 5, 1, 2)
    tensors = [problem.volume("input"), problem.volume("output")]
    assert sweep_pass.SweepPass(statistic_over_boxes(problem), problem, problem.axes, tensors).units > 1


def sprinkled(rng, shape, dtype):
    """Ordinary values with a few awkward ones, since a large window of those alone has a dull result."""
    return np.where(rng.random(shape) < 0.003, awkward_values(rng, shape, dtype), ordinary_values(rng, shape, dtype))


def reference(rule, x, **arguments):
    return run(NumpyBackend(), rule, x.ndim - 2, {"input": x}, (), **arguments)


def assert_all_identical(backend, rule, x, into=(), **arguments):
    wanted = reference(rule, x, **arguments)
    for results in each_result(backend, rule, x.ndim - 2, {"input": x}, into, **arguments):
        for got, want in zip(results, wanted, strict=True):
            assert_identical(got, want)


@backends
@given(
    case=cases(dilations=(1, 1, 1, 2, 3)),
    dtype=some.dtypes,
    rule=st.sampled_from([problems.max_pool, problems.min_pool]),
    layouts=some.input_layouts("input"),
    into=st.just(()) | some.output_layouts,
    return_indices=st.booleans(),
    rng=some.generators,
)
def test_extremes(backend, case, dtype, rule, layouts, into, return_indices, rng):
    shape, arguments = case
    for values in (ordinary_values, sprinkled, awkward_values):
        x = laid_out(values(rng, shape, dtype), layouts["input"])
        assert_all_identical(backend, rule, x, into, **arguments, return_indices=return_indices)


@backends
@given(
    case=cases(),
    dtype=st.sampled_from([np.dtype("float32"), np.dtype("uint8"), *Mean.dtypes]),
    layouts=some.input_layouts("input"),
    into=st.just(()) | some.output_layouts,
    kind=st.sampled_from([{}, {}, {"count_include_pad": False}, {"divisor_override": -7}, "adaptive"]),
    rng=some.generators,
)
def test_means(backend, case, dtype, layouts, into, kind, rng):
    shape, arguments = case
    if kind == "adaptive":
        rule, arguments = problems.adaptive_avg_pool, {"output_size": arguments["stride"]}
    else:
        rule, arguments = problems.avg_pool, {name: arguments[name] for name in arguments.keys() - {"dilation"}} | kind
    x = laid_out((awkward_values if dtype.kind in "iub" else sprinkled)(rng, shape, dtype), layouts["input"])
    if dtype.kind in "iub":
        assert_all_identical(backend, rule, x, into, **arguments)
        return
    (exact,), (magnitude,) = (reference(rule, wide, **arguments) for wide in (x.astype(float), abs(x.astype(float))))
    for (got,) in each_result(backend, rule, x.ndim - 2, {"input": x}, into, **arguments):
        assert_sums_close(got, exact, abs(magnitude))


@pytest.mark.parametrize("backend", ["llvm"], indirect=True)
@settings(max_examples=settings.default.max_examples // 2)
@given(
    case=cases(dilations=(1, 1, 1, 2)),
    dtype=st.sampled_from([np.dtype("float32"), *CONVOLVED_DTYPES]),
    layouts=some.input_layouts("input", "weight", "bias"),
    into=st.just(()) | some.output_layouts,
    mode=st.sampled_from(["zeros", "zeros", "reflect", "symmetric", "replicate", "circular"]),
    rng=some.generators,
)
def test_convolutions(backend, case, dtype, layouts, into, mode, rng):
    """Of small whole numbers, whose sums are exact in any order."""
    shape, window = case
    arguments = {name: window[name] for name in ("stride", "padding", "dilation")} | {"padding_mode": mode}
    sizes = {"weight": (shape[1], 1, *window["kernel_size"]), "bias": shape[1]}
    weight_dtype = dtype if dtype in FLOAT_DTYPES else "float32"
    tensors = {"input": rng.integers(9, size=shape).astype(dtype)}
    tensors |= {name: rng.integers(-2, 3, size).astype(weight_dtype) for name, size in sizes.items()}
    tensors = {name: laid_out(array, layouts[name]) for name, array in tensors.items()}
    (want,) = run(NumpyBackend(), problems.depthwise_conv, len(shape) - 2, tensors, (), **arguments)
    for (got,) in each_result(backend, problems.depthwise_conv, len(shape) - 2, tensors, into, **arguments):
        np.testing.assert_array_equal(got, want, strict=True)


@backends
@pytest.mark.parametrize(("dtype", "huge"), [("float32", 2e38), ("bfloat16", 2e38), ("float64", 1.5e308)])
@pytest.mark.parametrize("kernel", every_other_if_quick([(1, 1, 32), (1, 4, 4), (4, 4, 4), (1, 32, 3)]), ids=str)
def test_a_mean_of_finite_cells_never_overflows(backend, dtype, huge, kernel):
    x = np.full((1, 2, 4, 32, 96), huge, dtype)
    x[0, 1, :, :, np.arange(96) % 32 >= 16] *= -1
    size = float(x.flat[0])
    (exact,) = reference(problems.avg_pool, np.sign(x.astype(float)), kernel_size=kernel, stride=1)
    for (got,) in each_result(backend, problems.avg_pool, 3, {"input": x}, (), kernel_size=kernel, stride=1):
        np.testing.assert_allclose(got.astype(float) / size, exact, atol=1e-2 if dtype == "bfloat16" else 1e-6)
    np.testing.assert_allclose(reference(problems.avg_pool, x, kernel_size=kernel)[0][0, 0].astype(float), size)


@backends
@pytest.mark.parametrize(
    "layouts", every_other_if_quick([("channels_last", "row_major"), ("fortran", None), ("row_major", "channels_last")])
)
def test_a_volumes_two_passes_may_have_different_layouts(backend, layouts):
    x = laid_out(ordinary_values(np.random.default_rng(0), (1, 3, 12, 12, 10), "int16"), layouts[0])
    window = {"kernel_size": (9, 8, 5), "stride": 1, "padding": (4, 4, 2), "output_layout": layouts[1]}
    for rule, options in ((problems.avg_pool, {}), (problems.max_pool, {"return_indices": True})):
        assert_all_identical(backend, rule, x, **window, **options)


@pytest.mark.parametrize("backend", ["llvm"], indirect=True)
@pytest.mark.parametrize("window", [(9, 1, 4), (40, 40, 0)], ids=["rolling", "whole"])
def test_a_window_across_many_channels(backend, window):
    x = laid_out(sprinkled(np.random.default_rng(0), (2, 300, 40), np.dtype("float32")).round(), "channels_last")
    arguments = dict(zip(("kernel_size", "stride", "padding"), window, strict=True))
    assert_all_identical(backend, problems.max_pool, x, **arguments)
    assert_all_identical(backend, problems.avg_pool, x, **arguments, nodata=0, count_include_pad=False)


@backends
@pytest.mark.parametrize("stride", [1, 3, 21])
def test_the_gradient_of_a_large_mean(backend, stride):
    window = {
        "input_shape": (1, 2, 70, 90),
        "kernel_size": 20,
        "stride": stride,
        "padding": 7,
        "count_include_pad": False,
    }
    shape = (1, 2, *((size - 6) // stride + 1 for size in (70, 90)))
    tensors = {"grad_output": np.random.default_rng(0).random(shape, np.float32)}
    (got,), (want,) = (
        run(each, problems.avg_pool_backward, 2, tensors, (), **window) for each in (backend, NumpyBackend())
    )
    assert_sums_close(got, want.astype(np.float64), want)


@pytest.mark.parametrize("backend", ["llvm"], indirect=True)
@pytest.mark.parametrize("rule", [problems.max_pool, problems.min_pool], ids=["max", "min"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_last_nan_wins_with_its_own_bits(backend, rule, dtype):
    bits, rng = f"u{np.dtype(dtype).itemsize}", np.random.default_rng(0)
    x = ordinary_values(rng, (1, 1, 60, 70), dtype)
    nans = (np.array([np.nan, -np.nan], dtype).view(bits) + np.array([[0], [1], [5]], bits)).view(dtype)
    x.flat[rng.integers(x.size, size=12)] = nans.ravel()
    (want,) = reference(rule, x, kernel_size=25, stride=1)
    for (got,) in each_result(backend, rule, 2, {"input": x}, (), kernel_size=25, stride=1):
        np.testing.assert_array_equal(got.view(bits), want.view(bits))


@backends
def test_a_huge_value_stays_in_the_windows_that_hold_it(backend):
    x = np.full((1, 1, 400, 60), 0.1, np.float32)
    x[0, 0, 3, 3], x[0, 0, 9, 55] = 1e30, np.nan
    (means,) = run(backend, problems.avg_pool, 2, {"input": x}, (), kernel_size=(301, 31), stride=1)
    np.testing.assert_allclose(means[0, 0, 10:], 0.1, rtol=1e-6)
    np.testing.assert_allclose(means[0, 0, :, 4:25], 0.1, rtol=1e-6)


@pytest.mark.parametrize("backend", ["llvm"], indirect=True)
@pytest.mark.parametrize(
    ("dtype", "kernel"), [("uint8", 2), ("uint8", 16), ("uint8", 17), ("uint8", 127), ("uint16", 7), ("uint16", 256)]
)
def test_a_constant_divisor_rounds_as_any_other_does(backend, dtype, kernel):
    top = np.iinfo(dtype).max
    x = np.random.default_rng(0).integers(top - 1, top, (1, 1, kernel + 2, 900), dtype, endpoint=True)
    x[..., : kernel + 9] = top
    x[..., -kernel - 9 :] = top - np.arange(kernel + 9) % 2  # ties, or as near as an odd divisor comes
    assert_all_identical(backend, problems.avg_pool, x, kernel_size=kernel, stride=(2, 7))


@pytest.mark.parametrize("backend", ["llvm"], indirect=True)
@pytest.mark.parametrize(
    ("dtype", "channels", "block"),
    [("uint8", 1, (2, 2, 2)), ("uint16", 3, (1, 3, 6)), ("float32", 1, (1, 1, 10)), ("float16", 2, (1, 12, 5))],
)
def test_blocks_are_merged_a_vector_at_a_time(backend, dtype, channels, block):
    rng, shape = np.random.default_rng(0), (1, channels, 4, 25, 1301)
    for values in (ordinary_values, sprinkled):
        x = laid_out(values(rng, shape, np.dtype(dtype)), "channels_last")
        problem = problems.max_pool(3, TensorSpec.of(x), block, return_indices=True)
        assert offers(problem, specialise=True)["sweep"].blueprints[0].variant.along.block_taps == block[2]
        assert_all_identical(backend, problems.max_pool, x, kernel_size=block, return_indices=True)
    whole_numbers = laid_out(rng.integers(20, size=shape).astype(dtype), "channels_last")  # whose sums are exact
    assert_all_identical(backend, problems.avg_pool, whole_numbers, kernel_size=block)
