"""Pipelines in process, and arrays that lie in files."""

import gc
import tracemalloc
import weakref

import h5py
import numpy as np
import pytest
import zarr

import opserve_kernels as ok
from harness import arithmetic_oracle as oracle
from opserve_core.graph import check
from opserve_core.pieces import sizing
from opserve_kernels.api.devices import backend_for
from tests.compare import assert_identical

X = np.random.default_rng(0).integers(0, 4096, (600, 700)).astype("uint16")


def opening(ops, x):
    return ops.max_pool2d(ops.min_pool2d(x, 5, 1, "same"), 5, 1, "same")


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(sizing, "PIECE_BYTES", 100_000)
    monkeypatch.setattr(sizing, "BYTES_PER_CALL", 1)


@pytest.fixture(params=["map", "big-endian map", "zarr", "hdf5"])
def new_array(request, tmp_path):
    with h5py.File(tmp_path / "all.h5", "w") as file:

        def new_array(name, shape, dtype):
            if request.param == "zarr":
                return zarr.create_array(tmp_path / name, shape=shape, dtype=dtype, chunks=(150, 175))
            if request.param == "hdf5":
                return file.create_dataset(name, shape, dtype)
            is_swapped = request.param == "big-endian map" and name == "x"
            return np.memmap(
                tmp_path / name, np.dtype(dtype).newbyteorder(">") if is_swapped else dtype, "w+", 0, shape
            )

        yield new_array


def test_a_pipeline_equals_its_calls_and_reads_its_arrays_anew():
    x, steps = X.copy(), ok.pipeline()
    opened = opening(steps, steps.input(x))
    peaks, indices = steps.max_pool2d(opened, 4, return_indices=True)
    for _ in range(2):
        want = opening(ok, x)
        results = steps.run(indices, opened, peaks)
        for got, array in zip(results, (ok.max_pool2d(want, 4, return_indices=True)[1], want), strict=False):
            assert_identical(got, array)
        x //= 2


@pytest.mark.parametrize("op", oracle.PYTHON_OPERATORS)
def test_either_side_of_an_operator_may_be_an_array_or_a_number(op):
    x, y = (part % 2 == 0 if op.startswith("logical") else part for part in (X[0], X[1]))
    steps, apply = ok.pipeline(), oracle.PYTHON_OPERATORS[op]
    ref = steps.input(x)
    sides = [(steps.input(y), y), (y, y), (zarr.array(y), y), (y[0].item(),) * 2, (y[0], y[0]), (np.array(y[0]), y[0])]
    for given, value in sides:
        assert_identical(steps.run(apply(ref, given)), oracle.answer(op, x, value))
        assert_identical(steps.run(apply(given, ref)), oracle.answer(op, value, x))


def test_numbers_that_python_holds_equal_get_their_own_plans():
    steps = ok.pipeline()
    numbers = [1, 1.0, True, np.float32(1), np.int32(1), np.array(1, "int64")]
    got = [steps.run(steps.input(X[0]) * number).dtype for number in numbers]
    assert got == [(X[0] * number).dtype for number in numbers]


@pytest.mark.parametrize(
    "dtype", ["float32", "f4", "double", float, bool, np.int16, np.dtype("u1"), "bfloat16"], ids=str
)
def test_astype_takes_a_type_as_numpy_does(dtype):
    steps = ok.pipeline()
    assert_identical(steps.run(steps.input(X[0] % 99).astype(dtype)), (X[0] % 99).astype(dtype))


def test_a_new_number_compiles_nothing():
    steps, kernels = ok.pipeline(), backend_for("cpu").kernels
    steps.run(steps.input(X) - 1)
    compiled = kernels.compiled
    assert_identical(steps.run(steps.input(X) - 2000), np.maximum(X, 2000) - 2000)
    assert kernels.compiled == compiled


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (3, 2, 1, 0)], ids=str)
def test_a_result_keeps_the_memory_order_of_its_input(order):
    x = np.ascontiguousarray(X.reshape(2, 3, 100, 700).transpose(order)).transpose(np.argsort(order))
    steps = ok.pipeline()
    result = steps.run(np.broadcast_to(np.uint16(5000), x.shape) - steps.input(x[:, :, ::-1]) * 2)
    assert result.strides == x.strides


@pytest.mark.parametrize("shape", [(3, 20, 30), (2, 3, 20, 30)], ids=str)
def test_only_the_returned_result_takes_the_output_layout(shape):
    x = X.ravel()[: np.prod(shape)].reshape(shape)
    steps = ok.pipeline(output_layout="channels_last")
    top_hat = (x - opening(steps, x)) * 2
    assert steps.run(top_hat).strides == ok.max_pool2d(x, 1, output_layout="channels_last").strides
    checked = check(steps._graph_of(top_hat), {"input_0": ok.TensorSpec.of(x)})
    assert checked.results["step_2.output"] == ok.TensorSpec.of(x)


def test_a_top_hat_of_a_colour_picture_is_never_transposed():
    x, steps = X.reshape(200, 700, 3), ok.pipeline(data_format="HWC")
    top_hat = (x - opening(steps, x)).astype("uint16")
    checked = check(steps._graph_of(top_hat), {"input_0": ok.TensorSpec.of(x)})
    assert set(checked.tensors.values()) == {ok.TensorSpec.of(x)}
    assert_identical(steps.run(top_hat), x - np.moveaxis(opening(ok, np.moveaxis(x, -1, 0)), 0, -1))


def test_arithmetic_writes_over_only_what_nothing_else_needs():
    x, steps = X.astype("uint8"), ok.pipeline()
    kept, doubled = x.copy(), steps.input(x) * 2
    less = doubled - 1
    results = less, ((doubled + less) > 300 - doubled) & (less * less == 255)
    checked = check(steps._graph_of(*results), {"input_0": ok.TensorSpec.of(x)})
    overwritten = [checked.overwritten_by(at) for at in range(len(checked.steps))]
    assert overwritten == [None, None, None, doubled.name, "step_2.output", None, "step_5.output", "step_4.output"]
    wide = (kept.astype(int) * 2).clip(0, 255)
    wide_less = (wide - 1).clip(0)
    got = steps.run(*results)
    assert_identical(got[0], wide_less.astype("uint8"))
    assert_identical(got[1], ((wide + wide_less).clip(0, 255) > (300 - wide).clip(0, 255)) & (wide_less > 15))
    assert_identical(x, kept)


def test_a_later_step_reads_a_result_from_the_callers_array():
    steps, out = ok.pipeline(), np.zeros(X.shape[::-1], X.dtype).T
    eroded = steps.min_pool2d(X, 5, 1, "same")
    first, second = steps.run(eroded, steps.max_pool2d(eroded, 5, 1, "same"), out=(out, None))
    assert first is out
    assert_identical(second, opening(ok, X))


def test_a_pipeline_lets_go_of_its_arrays_without_a_garbage_collection():
    x, steps = X.copy(), ok.pipeline()
    held = weakref.ref(x)
    gc.disable()
    try:
        steps.run(x - opening(steps, x))
        del x, steps
        assert held() is None
    finally:
        gc.enable()


def test_a_step_keeps_the_options_that_it_was_given():
    steps, kernel = ok.pipeline(), [2, 2]
    halved = steps.max_pool2d(X, kernel)
    kernel[0] = 3
    assert steps.run(halved).shape == (300, 350)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda steps, ref: steps.run(ref, out=X), "pipeline: out overlaps input_0"),
        (lambda steps, ref: steps.run(ref, out=X[1:].copy()), "out has shape"),
        (lambda steps, ref: steps.run(ref, out=(X.copy(), X.copy())), "one array for each"),
        (lambda steps, ref: steps.run(ref, ref, out=(X.copy(), X.copy())), "only once"),
        (lambda steps, ref: steps.run(steps.input(X)), "must come from a step"),
        (lambda steps, ref: steps.run(steps.max_pool2d(ref, 999)), r"step_2.*would be empty"),
        (lambda steps, ref: ok.pipeline().max_pool2d(ref, 2), "this pipeline"),
        (lambda steps, ref: ok.max_pool2d(ref, 2), "no values yet"),
        (lambda steps, ref: np.where(ref, 1, 0), "no values yet"),
        (lambda steps, ref: bool(ref), "no values yet"),
        (lambda steps, ref: 0 < ref < 9, r"not true or false; write \(a < x\) & \(x < b\)"),
        (lambda steps, ref: -ref, "no step for -x; write 0 - x"),
        (lambda steps, ref: ~ref, "no step for ~x"),
        (lambda steps, ref: abs(ref), r"no step for abs\(x\)"),
        (lambda steps, ref: ref + "2", "add: other must be an array of numbers, not str"),
        (lambda steps, ref: ref * None, "multiply: other must be an array of numbers, not NoneType"),
        (lambda steps, ref: ref + 2**64, "more than 64 bits; write it as a float"),
        (lambda steps, ref: ref + np.complex64(1), "other has dtype 'complex64'"),
        (lambda steps, ref: steps.run(ref + 1j), "other has dtype complex128"),
        (lambda steps, ref: ref + np.ma.masked, "other is masked"),
        (lambda steps, ref: ref - ok.pipeline().input(X), "subtract: other must come from a step of this pipeline"),
        (lambda steps, ref: ref.astype("half-float"), "astype: dtype 'half-float' is unknown"),
        (lambda steps, ref: steps.run(ref - X[0]), r"other has shape \[700\]; it must be \[600, 700\].*not broadcast"),
        (lambda steps, ref: steps.run(ref & ref), "logical_and: input has dtype uint16, but it must be bool"),
        (lambda steps, ref: steps.run((ref > 0) | 1), "logical_or: other is 1, but it must be bool"),
        (lambda steps, ref: steps.run(steps.where(ref, 1, 0)), "condition has dtype uint16"),
        (lambda steps, ref: steps.run(steps.where(True, 1, 0)), "only numbers"),
        (lambda steps, ref: steps.run((ref * np.nan).astype("int32")), r"step_3.*has a NaN, which int32 cannot hold"),
    ],
)
def test_misuse_is_refused(mistake, cause):
    steps = ok.pipeline()
    with pytest.raises(ok.ArgumentError, match=cause):
        mistake(steps, opening(steps, X))


def test_a_call_reads_and_writes_arrays_in_files(new_array, small_pieces):
    x, out, indices = (
        new_array("x", X.shape, X.dtype),
        new_array("y", (300, 350), X.dtype),
        new_array("i", (300, 350), "i4"),
    )
    x[...] = X
    want = ok.max_pool2d(X, 3, 2, 1, return_indices=True, indices_dtype="int32")
    got = ok.max_pool2d(x, 3, 2, 1, return_indices=True, out=out, indices=indices)
    assert got[0] is out and got[1] is indices
    np.testing.assert_array_equal([out[...], indices[...]], want)
    assert_identical(ok.max_pool2d(x, 3, 2, 1), want[0])
    with pytest.raises(ok.ArgumentError, match="out overlaps input"):
        ok.max_pool2d(out, 1, out=out)


def test_a_pipeline_from_file_to_file_holds_a_few_pieces(new_array, small_pieces):
    large = np.tile(X, (3, 1))
    x, out, steps = new_array("x", large.shape, X.dtype), new_array("y", large.shape, X.dtype), ok.pipeline()
    x[...] = large
    top_hat = x - opening(steps, x)
    steps.run(top_hat, out=out)  # It compiles the kernels, which takes memory too.
    out[...] = 0
    tracemalloc.start()
    try:
        assert steps.run(top_hat, out=out) is out
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < large.nbytes
    assert_identical(np.asarray(out[...]), large - opening(ok, large))


def test_large_intermediates_are_cut_and_the_result_keeps_its_layout(small_pieces):
    x, steps = np.moveaxis(np.stack([X, X[::-1]], -1), -1, 0), ok.pipeline()
    got, want = steps.run(opening(steps, x)), opening(ok, x)
    assert got.strides == want.strides
    assert_identical(got, want)
