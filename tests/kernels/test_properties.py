"""Every back end against the oracle, over geometry, dtypes, layouts and special values."""

import functools
import math
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import oracle
from opserve_kernels import ArgumentError
from tests import problems
from tests.compare import assert_identical, assert_sums_close
from tests.kernels import strategies as some
from tests.kernels.backends import run
from tests.kernels.strategies import awkward_values, laid_out, ordinary_values


@given(
    case=some.cases(pooling=True),
    dtype=some.dtypes,
    layouts=some.input_layouts("input"),
    into=some.output_layouts,
    ceil_mode=st.booleans(),
    index_dtype=st.sampled_from(["int64", "int32", None]),
    extreme=st.sampled_from([(problems.max_pool, operator.gt), (problems.min_pool, operator.lt)]),
    rng=some.generators,
)
def test_pool(backend, case, dtype, layouts, into, ceil_mode, index_dtype, extreme, rng):
    rule, beats = extreme
    options = {"return_indices": True, "indices_dtype": index_dtype} if index_dtype else {}
    options |= case.arguments | {"kernel_size": case.kernel, "ceil_mode": ceil_mode}
    for values in (ordinary_values, awkward_values, awkward_values):
        x = laid_out(values(rng, case.shape, dtype), layouts["input"])
        got = run(backend, rule, case.rank, {"input": x}, into, **options)
        output, indices = oracle.max_pool(x, case.window, ceil_mode, beats)
        assert_identical(got[0], output)
        if index_dtype:
            assert_identical(got[1], indices.astype(index_dtype))


@given(
    case=some.cases(pooling=True),
    dtype=some.float_dtypes,
    layouts=some.input_layouts("grad_output", "indices"),
    into=some.output_layouts,
    ceil_mode=st.booleans(),
    index_dtype=some.index_dtypes,
    rng=some.generators,
)
def test_pool_backward(backend, case, dtype, layouts, into, ceil_mode, index_dtype, rng):
    indices = oracle.max_pool(rng.standard_normal(case.shape), case.window, ceil_mode)[1].astype(index_dtype)
    # An index must stay within its own window, so only whole planes of them can repeat.
    may_repeat = () if "overlapping" in layouts["indices"].steps else (0, 1)
    indices = laid_out(indices, layouts["indices"], may_repeat)
    gradient = laid_out(ordinary_values(rng, indices.shape, dtype), layouts["grad_output"])
    tensors = {"grad_output": gradient, "indices": indices}
    options = case.arguments | {"input_shape": case.shape, "kernel_size": case.kernel, "ceil_mode": ceil_mode}
    (got,) = run(backend, problems.max_pool_backward, case.rank, tensors, into, **options)
    assert got.dtype == dtype
    assert_sums_close(got, *(oracle.max_pool_backward(g, indices, case.shape) for g in (gradient, abs(gradient))))

    for _ in range(8):
        at = tuple(int(rng.integers(length)) for length in indices.shape)
        taps = {flat for _, flat in oracle.taps_of(at[2:], case.shape[2:], case.window)}
        near = int(indices[at] + rng.integers(-2, 3) + rng.integers(-1, 2) * case.shape[-1])
        if near not in taps:
            tensors["indices"] = laid_out(indices.copy(), layouts["indices"], may_repeat=())
            tensors["indices"][at] = near
            with pytest.raises(ArgumentError) as refusal:
                run(backend, problems.max_pool_backward, case.rank, tensors, into, **options)
            assert f"{near} at indices{list(at)}" in str(refusal.value)


@given(
    case=some.cases(pooling=True),
    dtype=some.dtypes,
    layouts=some.input_layouts("input", "indices", "grad_output"),
    into=some.output_layouts,
    index_dtype=some.index_dtypes,
    scrambled=st.booleans(),
    rng=some.generators,
)
def test_unpool_and_its_backward(backend, case, dtype, layouts, into, index_dtype, scrambled, rng):
    sizes = case.shape[2:]
    indices = oracle.max_pool(rng.standard_normal(case.shape), case.window)[1]
    if scrambled:
        indices = rng.integers(math.prod(sizes), size=indices.shape)
    indices = laid_out(indices.astype(index_dtype), layouts["indices"])
    x = laid_out(awkward_values(rng, indices.shape, dtype), layouts["input"])
    x[...] = np.where(rng.random(x.shape) < 0.8, ordinary_values(rng, x.shape, dtype), x)
    gradient = laid_out(ordinary_values(rng, case.shape, dtype), layouts["grad_output"])
    calls = [
        lambda: run(backend, problems.max_unpool, case.rank, {"input": x, "indices": indices}, into, output_size=sizes),
        lambda: run(
            backend, problems.max_unpool_backward, case.rank, {"grad_output": gradient, "indices": indices}, into
        ),
    ]
    assert_identical(calls[0]()[0], oracle.max_unpool(x, indices, sizes))
    assert_identical(calls[1]()[0], oracle.max_unpool_backward(gradient, indices))

    at = tuple(int(rng.integers(length)) for length in indices.shape)
    limits = np.iinfo(index_dtype)
    for bad in (-1, math.prod(sizes), limits.min, limits.max, min(2**32, limits.max)):
        indices[at] = bad
        first = np.argwhere(indices == bad)[0].tolist()  # of the cells that share its address
        for call in calls:
            with pytest.raises(ArgumentError) as refusal:
                call()
            assert f"{bad} at indices{first}" in str(refusal.value)
            assert refusal.value.field == "indices"


@given(
    case=some.adaptive_cases(),
    dtype=some.dtypes,
    layouts=some.input_layouts("input", "grad_output", "indices"),
    into=some.output_layouts,
    index_dtype=some.index_dtypes,
    rng=some.generators,
)
def test_adaptive_max_pool_and_its_backward(backend, case, dtype, layouts, into, index_dtype, rng):
    shape, outs = case
    windows, rank = oracle.adaptive_windows(shape[2:], outs), len(outs)
    for values, return_indices in ((awkward_values, False), (awkward_values, True), (ordinary_values, True)):
        x = laid_out(values(rng, shape, dtype), layouts["input"])
        options = {"output_size": outs, "return_indices": return_indices, "indices_dtype": index_dtype}
        results = run(backend, problems.adaptive_max_pool, rank, {"input": x}, into, **options)
        output, indices = oracle.picks(x, windows)
        for got, want in zip(results, (output, indices.astype(index_dtype)), strict=False):
            assert_identical(got, want)

    gradient = laid_out(ordinary_values(rng, indices.shape, "float32"), layouts["grad_output"])
    tensors = {"grad_output": gradient, "indices": laid_out(indices.astype(index_dtype), layouts["indices"], ())}
    (got,) = run(backend, problems.adaptive_max_pool_backward, rank, tensors, into, input_shape=shape)
    assert_sums_close(got, *(oracle.max_pool_backward(g, indices, shape) for g in (gradient, abs(gradient))))

    at = tuple(int(rng.integers(length)) for length in indices.shape)
    for near in {windows[at[2:]][0] - 1, windows[at[2:]][-1] + 1}:
        tensors["indices"][at] = near
        with pytest.raises(ArgumentError) as refusal:
            run(backend, problems.adaptive_max_pool_backward, rank, tensors, into, input_shape=shape)
        assert f"{near} at indices{list(at)}" in str(refusal.value)


def conv_tensors(rng, case, dtype, multiplier, layouts, special):
    channels = case.shape[1] * multiplier
    shapes = {
        "grad_output": (case.shape[0], channels, *oracle.out_shape(case.shape[2:], case.window)),
        "input": case.shape,
        "weight": (channels, 1, *case.kernel),
        "bias": (channels,),
    }
    tensors = {name: ordinary_values(rng, shape, dtype) for name, shape in shapes.items()}
    if special:
        tensors[special].flat[rng.integers(tensors[special].size)] = rng.choice([np.inf, np.nan])
    return {name: laid_out(array, layouts[name]) for name, array in tensors.items()}


conv_cases = functools.partial(
    given,
    case=some.cases(pooling=False),
    multiplier=st.sampled_from([1, 1, 1, 2, 3]),
    layouts=some.input_layouts("input", "weight", "bias", "grad_output"),
    into=some.output_layouts,
    special=st.sampled_from([None, None, None, "input", "weight", "grad_output"]),
    mode=st.sampled_from(["zeros", "zeros", "zeros", "reflect", "symmetric", "circular", "replicate"]),
    rng=some.generators,
)


@conv_cases(dtype=some.float_dtypes)
def test_conv(backend, case, dtype, multiplier, layouts, into, special, mode, rng):
    tensors = conv_tensors(rng, case, dtype, multiplier, layouts, special)
    tensors = {name: tensors[name] for name in ["input", "weight", "bias"][: rng.choice([2, 3])]}
    (got,) = run(backend, problems.depthwise_conv, case.rank, tensors, into, **case.arguments, padding_mode=mode)
    x, weight, bias = (*tensors.values(), None)[:3]
    magnitude = oracle.depthwise_conv(abs(x), abs(weight), bias if bias is None else abs(bias), case.window, mode)
    assert got.dtype == dtype
    assert_sums_close(got, oracle.depthwise_conv(x, weight, bias, case.window, mode), magnitude)


@settings(max_examples=settings.default.max_examples // 3)
@conv_cases(dtype=st.sampled_from(["uint8", "int8", "uint16", "int16"]).map(np.dtype))
def test_conv_of_integers(backend, case, dtype, multiplier, layouts, into, special, mode, rng):
    floats = conv_tensors(rng, case, "float32", multiplier, layouts, special)
    # Sums of quarters are exact in any order, and often tie.
    weight, bias = (laid_out(np.rint(floats[name] * 2) / 4, layouts[name]) for name in ("weight", "bias"))
    for values in (ordinary_values, awkward_values):
        x = laid_out(values(rng, case.shape, dtype), layouts["input"])
        tensors = {"input": x, "weight": weight, "bias": bias}
        (got,) = run(backend, problems.depthwise_conv, case.rank, tensors, into, **case.arguments, padding_mode=mode)
        sums = np.nan_to_num(oracle.depthwise_conv(x, weight, bias, case.window, mode))
        assert_identical(got, np.rint(sums).clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype))


@conv_cases(dtype=some.float_dtypes)
def test_conv_backward(backend, case, dtype, multiplier, layouts, into, special, mode, rng):
    tensors = conv_tensors(rng, case, dtype, multiplier, layouts, special)
    del tensors["bias"]
    results = run(
        backend, problems.depthwise_conv_backward, case.rank, tensors, into, **case.arguments, padding_mode=mode
    )
    exact = oracle.depthwise_conv_backward(*tensors.values(), case.window, mode)
    magnitudes = oracle.depthwise_conv_backward(*map(abs, tensors.values()), case.window, mode)
    for got, want, magnitude in zip(results, exact, magnitudes, strict=True):
        assert got.dtype == dtype
        assert_sums_close(got, want, magnitude)
