"""Pipelines in process, and arrays that lie in files."""

import tracemalloc

import h5py
import numpy as np
import pytest
import zarr

import opserve_kernels as ok
from opserve_core.pieces import sizing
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


def test_a_later_step_reads_a_result_from_the_callers_array():
    steps, out = ok.pipeline(), np.zeros(X.shape[::-1], X.dtype).T
    eroded = steps.min_pool2d(X, 5, 1, "same")
    first, second = steps.run(eroded, steps.max_pool2d(eroded, 5, 1, "same"), out=(out, None))
    assert first is out
    assert_identical(second, opening(ok, X))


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
        (lambda steps, ref: ref == X, "no values yet"),
        (lambda steps, ref: X == ref, "no values yet"),  # noqa: SIM300
        (lambda steps, ref: X > ref, "no values yet"),  # noqa: SIM300
        (lambda steps, ref: np.where(ref, 1, 0), "no values yet"),
        (lambda steps, ref: bool(ref), "no values yet"),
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
    opened = opening(steps, x)
    steps.run(opened, out=out)  # It compiles the kernels, which takes memory too.
    out[...] = 0
    tracemalloc.start()
    try:
        assert steps.run(opened, out=out) is out
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < large.nbytes
    assert_identical(np.asarray(out[...]), opening(ok, large))


def test_large_intermediates_are_cut_and_the_result_keeps_its_layout(small_pieces):
    x, steps = np.moveaxis(np.stack([X, X[::-1]], -1), -1, 0), ok.pipeline()
    got, want = steps.run(opening(steps, x)), opening(ok, x)
    assert got.strides == want.strides
    assert_identical(got, want)
