"""A `DataArray` gives a `DataArray`, which equals xarray's own result, in process, in the SDK and with Dask."""

import asyncio

import numpy as np
import pytest
import xarray as xr

import opserve_kernels as ok
from opserve_client import AsyncClient, Client
from opserve_client.dask import lazy

_CELLS = np.random.default_rng(0).normal(size=(9, 6, 8))
RAIN = xr.DataArray(
    np.where(_CELLS > 1, np.nan, _CELLS),
    {"time": xr.date_range("2020-01-01", periods=9), "lat": np.arange(50, 47, -0.5), "lon": np.arange(8), "height": 2},
    ["time", "lat", "lon"],
    "rain",
    {"units": "mm"},
)


@pytest.fixture
def client(server_url):
    with Client(server_url) as client:
        yield client


@pytest.fixture(params=["in process", "client", "dask"])
def ops(request):
    return {"in process": ok, "dask": lazy(ok)}.get(request.param) or request.getfixturevalue("client")


def assert_same(got, want):
    xr.testing.assert_allclose(got, want)
    assert (got.name, got.attrs) == (RAIN.name, RAIN.attrs)


@pytest.mark.parametrize("order", [("time", "lat", "lon"), ("lon", "time", "lat")])
def test_dimensions_choose_the_axes_and_coordinates_follow(ops, order):
    rain = RAIN.transpose(*order)
    assert_same(ops.avg_pool2d(rain, 2), rain.coarsen(lat=2, lon=2).mean())
    assert_same(ops.max_pool1d(rain, 2, axes="time"), rain.coarsen(time=2, boundary="trim").max())
    trailing = rain.rolling(time=4, min_periods=2).std()
    assert_same(ops.std_pool1d(rain, 4, 1, [(3, 0)], axes="time", min_count=2, holes="fill"), trailing)
    assert_same(
        ops.depthwise_conv2d(rain, np.full((1, 1, 2, 2), 0.25), stride=2), rain.coarsen(lat=2, lon=2).reduce(np.mean)
    )


def test_holes_stay_on_the_grid_and_a_flat_array_stays_flat(ops):
    flat = RAIN * 0 + 900
    xr.testing.assert_allclose(ops.avg_pool2d(flat, 3, 1, 1), flat)
    xr.testing.assert_allclose(ops.gaussian2d(flat, 1.5), flat)
    xr.testing.assert_equal(ops.avg_pool2d(flat.fillna(900), 3, 1, 1, holes="keep"), flat.fillna(900))


@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_missing_values_and_packing_in_the_attributes_count(ops, dtype):
    cells = np.array([1, -9999, 3, 5], dtype)
    mean = ops.avg_pool1d(xr.DataArray(cells, dims="x", attrs={"_FillValue": -9999}), 4)
    assert (mean.values.tolist(), mean.dtype, mean.attrs) == ([3], dtype, {"_FillValue": -9999})
    packed = xr.DataArray(cells, dims="x", attrs={"_FillValue": -9999, "scale_factor": -0.5, "add_offset": 1.0})
    xr.testing.assert_equal(ops.max_pool1d(packed, 2), xr.DataArray([0.5, -0.5], dims="x"))
    assert ops.avg_pool1d(packed, 4, nodata=5).values.tolist() == [0]
    assert ops.min_pool1d(packed.drop_attrs().assign_attrs(nodata=-9999), 4, nodata="none").values.tolist() == [-9999]


def test_a_lazy_result_is_not_yet_computed():
    result = lazy(ok).avg_pool2d(RAIN.chunk(lat=2), 2)
    assert result.chunks
    assert_same(result, RAIN.coarsen(lat=2, lon=2).mean())


def test_a_pipeline_keeps_holes_and_a_real_result_never_becomes_one(client):
    counts = xr.DataArray(np.uint16([5, 5, 0, 9]), dims="x", attrs={"_FillValue": 0})
    for ops in (ok, client):
        x = (steps := ops.pipeline()).input(counts)
        flat = x - steps.min_pool1d(x, 3, 1, "same")
        results = steps.run(
            flat, flat != 7, steps.avg_pool1d(flat + 2, 4), steps.where(x == x, x, 7), (x / 2).astype("uint8")
        )
        decoded = [xr.decode_cf(each.to_dataset(name="v")).v.fillna(-1).values.tolist() for each in results]
        assert decoded == [[0, 0, -1, 0], [True, True, False, True], [2], [5, 5, 7, 9], [2, 2, -1, 4]]


def test_indices_targets_and_an_async_client(client, server_url):
    async def pooled():
        async with AsyncClient(server_url) as other:
            return await other.max_pool2d(RAIN, 2)

    want = RAIN.coarsen(lat=2, lon=2).max()
    assert_same(asyncio.run(pooled()), want)
    for ops in (ok, client):
        output, indices = ops.max_pool2d(RAIN.fillna(0), 2, return_indices=True)
        back = ops.max_unpool2d(output, indices, 2)
        assert back.coords.equals(RAIN.coords) and not indices.attrs
        out = np.empty(want.shape)
        assert ops.max_pool2d(RAIN, 2, out=out) is out
        np.testing.assert_array_equal(out, want)


def test_what_is_ambiguous_is_refused(client):
    for ops in (ok, client):
        with pytest.raises(ok.ArgumentError, match="time, lat, lon"):
            ops.avg_pool3d(RAIN, 2)
        with pytest.raises(ok.ArgumentError, match="did you mean 'time'"):
            ops.avg_pool1d(RAIN, 2, axes="tme")
        square, steps = RAIN[0, :, :6], ops.pipeline()
        with pytest.raises(ok.ArgumentError, match="transpose"):
            steps.run(steps.input(square) - square.T)
