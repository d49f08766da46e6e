"""Lazy calls, on Dask's local schedulers."""

import pickle

import dask
import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opserve_kernels
from opserve_client import AsyncClient, Client, InvalidArgumentError
from opserve_client.dask import lazy
from opserve_core.operators import Operators
from tests.compare import assert_identical
from tests.drawn_calls import FORWARD_FAMILIES, Call, assert_same_results, calls, run_whole

VOLUME = np.random.default_rng(0).integers(0, 50, (20, 30, 40)).astype("uint16")


def _run_on_numpy(operator, call):
    options = {name: value for name, value in call.options().items() if value is not None}
    results = tuple(run_whole(Call(operator, call.tensors(), options)).values())
    return results if len(results) > 1 else results[0]


NUMPY = Operators(_run_on_numpy)  # so that no kernel is compiled for each odd window


def chunked(data, array):
    """Ragged chunks, of which some are empty or one cell long."""
    cuts = [sorted(data.draw(st.lists(st.integers(0, length), max_size=2))) for length in array.shape]
    return da.from_array(array, [tuple(np.diff([0, *at, n]).tolist()) for at, n in zip(cuts, array.shape, strict=True)])


@pytest.mark.parametrize("family", FORWARD_FAMILIES)
@settings(max_examples=20)
@given(data=st.data())
def test_any_chunking_gives_the_whole_calls_results(family, data):
    call = data.draw(calls(family, in_windows=True))
    results = call.on(lazy(NUMPY), **{name: chunked(data, array) for name, array in call.tensors.items()})
    [computed] = dask.compute(results, scheduler="sync")
    assert_same_results(call, computed)
    for name, array in results.items():
        last = array.blocks[(-1,) * array.ndim]
        assert (array.shape, array.dtype) == (computed[name].shape, computed[name].dtype)
        assert last.compute(scheduler="sync").shape == last.shape


def test_chunks_smaller_than_the_halo_keep_their_shapes(server_url):
    volume, want = da.from_array(VOLUME, (3, 30, 21)), opserve_kernels.max_pool3d(VOLUME, 9, 1, 4)
    with Client(server_url) as client:
        for ops in (opserve_kernels, client):
            peaks = lazy(ops).max_pool3d(volume, 9, 1, 4)
            assert peaks.chunks == volume.chunks
            assert_identical(pickle.loads(pickle.dumps(peaks)).compute(), want)


def test_adaptive_windows_that_never_repeat_keep_their_chunks():
    sizes = 7, 11, 13
    results = lazy(NUMPY).adaptive_max_pool3d(da.from_array(VOLUME, 10), sizes, return_indices=True)
    for got, want in zip(results, NUMPY.adaptive_max_pool3d(VOLUME, sizes, return_indices=True), strict=True):
        assert got.numblocks == (2, 3, 4)
        assert_identical(got.compute(scheduler="sync"), want)


def test_only_the_chunks_that_a_result_needs_are_computed():
    read = []

    def note(block, block_id):
        read.append(block_id)
        return block

    source = da.from_array(VOLUME, (5, 30, 40)).map_blocks(note, meta=VOLUME[:0, :0, :0])
    pooled = lazy(NUMPY).max_pool3d(source, 3, 1, 1)
    assert read == []
    pooled[:5].compute()
    assert sorted(read) == [(0, 0, 0), (1, 0, 0)]


def test_a_name_depends_on_the_call_alone():
    def name(ops=opserve_kernels, array=VOLUME, kernel=2):
        return lazy(ops).avg_pool3d(array, kernel).name

    assert name() == name()
    assert len({name(), name(kernel=3), name(array=VOLUME + 1), name(ops=Client()), name(ops=Client("other:1"))}) == 5


def test_unpooling_refuses_an_index_outside_its_window_unless_planes_stay_whole():
    values, indices = opserve_kernels.max_pool3d(VOLUME, 2, return_indices=True)
    indices[0, 0, 0] = VOLUME.size - 1
    values, want = da.from_array(values, 5), opserve_kernels.max_unpool3d(values, indices, 2)
    with pytest.raises(ValueError, match=r"indices\[0, 0, 0\] is outside its window"):
        lazy(NUMPY).max_unpool3d(values, indices, 2).compute()
    assert_identical(lazy(NUMPY).max_unpool3d(values, indices, output_size=VOLUME.shape).compute(), want)


def test_an_empty_batch():
    assert lazy(NUMPY).max_pool2d(da.zeros((0, 2, 8, 8), chunks=4), 2).compute().shape == (0, 2, 4, 4)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda ops, x: ops.max_pool3d(x, 99), "output would be empty"),
        (lambda ops, x: ops.max_pool1d(x[x > 3], 2), "compute_chunk_sizes"),
        (lambda ops, x: ops.max_pool3d(x, 1, out=VOLUME), "takes no out="),
        (lambda ops, x: ops.avg_pool3d_backward(x, x.shape, 1), "not lazy"),
        (lambda ops, x: lazy(AsyncClient()), "cannot await"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(call, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        call(lazy(opserve_kernels), da.from_array(VOLUME, 8))
