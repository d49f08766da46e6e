"""The result of a labelled Zarr array is right, and lies in the right place, by xarray's word."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import rasterio
import xarray as xr
import zarr
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import opserve_files
from opserve_core.pieces.storage import Storage
from tests.files.test_geotiff import HOLED, PLACE, created
from tests.service.cli.conftest import snapshot

pytestmark = pytest.mark.filterwarnings(
    "ignore:Consolidated metadata", "ignore:Failed to open Zarr store with consolidated"
)


def opened(name):
    return xr.open_zarr(name, chunks=None).load()


def test_gdal_unpacks_the_values_that_xarray_packed(opserve):
    packing = {"dtype": "int16", "scale_factor": 0.5, "add_offset": 3.0, "_FillValue": -1}
    rain = xr.Dataset({"rain": (("y", "x"), [[4.0, 6], [np.nan, 8]])}, {"y": [9.0, 7], "x": [1.0, 3]})
    rain.to_zarr("in.zarr", encoding={"rain": packing})
    assert opserve("run avgpool2d --input in.zarr -k 2 -o o.tif").status == 0
    with rasterio.open("o.tif") as now:
        assert (now.read(1) * now.scales + now.offsets).tolist() == [[6]]


def test_a_datasets_attributes_are_named_when_the_result_leaves_its_group(opserve):
    xr.Dataset({"rain": (("y", "x"), HOLED)}, attrs={"title": "Rain"}).to_zarr("in.zarr")
    line = "run avgpool2d --input in.zarr -k 1 -o"
    assert opserve(f"{line} o.zarr/rain").err == "note: o.zarr/rain does not keep the input's group attributes.\n"
    assert opserve(f"{line} in.zarr/same")[::2] == (0, "")


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_xarray_reads_its_coordinates_attributes_and_holes_back(opserve, zarr_format, dtype):
    labels = {"time": np.array(["2020-01-02"], "M8[ns]"), "lat": [50.0, 49], "lon": ("lon", [0, 1, 2, 6], {"a": "b"})}
    rain = xr.DataArray(HOLED[None].astype(dtype), labels | {"height": 2}, list(labels), attrs={"units": "mm"})
    rain.to_dataset(name="rain").to_zarr("in.zarr", zarr_format=zarr_format, encoding={"rain": {"_FillValue": -9999}})
    for output, size in (("out.zarr/rain", 1), ("out.zarr/rain", 2), ("in.zarr/half", 2)):
        assert opserve(f"run avgpool2d --input in.zarr -k {size} -o {output}")[::2] == (0, "")
    want = xr.open_zarr("in.zarr", chunks=None).rain.coarsen(lat=2, lon=2).mean()
    alone = xr.open_zarr("out.zarr", chunks=None, consolidated=False).rain
    beside = xr.open_zarr("in.zarr", chunks=None).half.rename(lat_half="lat", lon_half="lon")
    for result in (alone, beside):
        xr.testing.assert_equal(result, want)
        assert (result.units, result.lon.a) == ("mm", "b")
    assert "coordinates" in opserve("run avgpool2d --input in.zarr:rain -k 2 -o lone.zarr").err


PACKED = {"dtype": "int16", "_FillValue": -32767}


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    encoding=st.sampled_from(
        [
            {},
            {"_FillValue": -9999.0},
            {"missing_value": 1e20, "_FillValue": 1e20},
            PACKED | {"scale_factor": -0.01},
            PACKED | {"scale_factor": 0.5, "add_offset": 30.0},
        ]
    ),
    zarr_format=st.sampled_from([2, 3]),
    order=st.permutations(["time", "lat", "lon"]),
    method=st.sampled_from(["max", "min", "mean", "sum"]),
    size=st.integers(1, 3),
)
def test_a_result_equals_coarsen(opserve, encoding, zarr_format, order, method, size):
    rng = np.random.default_rng(0)
    cells = np.where(rng.random((2, 6, 12)) < 0.4, np.nan, rng.integers(-99, 99, (2, 6, 12)))
    labels = {
        "time": np.array(["2020-01-01", "2020-03-01"], "M8[ns]"),
        "lat": 50 - np.arange(6) / 4,
        "lon": np.arange(12),
    }
    wind = xr.DataArray(cells, labels, list(labels), attrs={"units": "m/s"}).transpose(*order)
    wind.to_dataset(name="u").to_zarr("in.zarr", mode="w", zarr_format=zarr_format, encoding={"u": encoding})
    function = {"max": "max_pool2d", "min": "min_pool2d"}.get(method, "avg_pool2d")
    options = {"divisor_override": 1} if method == "sum" else {}
    opserve_files.apply(lambda steps, x: getattr(steps, function)(x, size, **options), "in.zarr", "out.zarr/u")
    windows = opened("in.zarr").u.coarsen(lat=size, lon=size)
    want, got = getattr(windows, method)().where(windows.count() > 0), opened("out.zarr").u
    xr.testing.assert_allclose(got, want, atol=abs(encoding.get("scale_factor", 0)) / 2 + 1e-9)
    assert got.units == "m/s" and got.encoding.get("scale_factor") == (
        None if method == "sum" else encoding.get("scale_factor")
    )


@pytest.mark.parametrize(
    "said", [{"nodata": -9999}, {"_FillValue": 5, "missing_value": -9999}, {"missing_value": [5, -9999]}]
)
@pytest.mark.parametrize("names", [None, ("y", "x")])
def test_every_missing_value_is_left_out(opserve, said, names):
    zarr.create_array("in.zarr", data=np.int16([[1, -9999], [3, 5]]), dimension_names=names, attributes=said)
    assert opserve("run avgpool2d --input in.zarr -k 2 -o o.npy").status == 0
    assert np.load("o.npy").item() == (3 if "nodata" in said else 2)


def test_a_trailing_mean_of_stations_goes_along_time_and_keeps_its_dates(opserve):
    days = xr.date_range("2020-01-01", periods=9)
    rain = xr.DataArray(np.arange(18.0).reshape(9, 2), {"time": days, "station": ["a", "b"]}, ["time", "station"])
    rain.to_dataset(name="rain").to_zarr("g.zarr")
    assert opserve("run avgpool1d --input g.zarr -k 7 -s 1 -p 6:0 -o g.zarr/weekly")[::2] == (0, "")
    xr.testing.assert_equal(opened("g.zarr").weekly, rain.rolling(time=7, min_periods=1).mean())


def test_longitudes_go_the_short_way_round_and_unpooled_axes_keep_their_bounds(opserve):
    time = ("time", [0], {"units": "days since 2020-01-01", "bounds": "time_bnds"})
    variables = {"t": (("time", "lat", "lon"), np.ones((1, 2, 4))), "time_bnds": (("time", "nv"), [[0, 1]])}
    xr.Dataset(variables, {"time": time, "lat": [1, 0], "lon": [179.5, -179.5, -178.5, -177.5]}).to_zarr("in.zarr")
    assert opserve("run maxpool2d --input in.zarr -k 2 -o o.zarr/t")[::2] == (0, "")
    assert opened("o.zarr").t.lon.values.tolist() == [180, -178]
    xr.testing.assert_equal(opened("o.zarr").time_bnds, opened("in.zarr").time_bnds)


def test_a_maps_transform_follows_its_cells_into_its_own_group_and_between_formats(opserve):
    created(np.ones((4, 4), "float32")).close()
    assert opserve("run maxpool2d --input in.tif -k 1 -o g.zarr/dem").status == 0
    group = zarr.open_group("g.zarr")
    group["spatial_ref"].attrs["GeoTransform"] = " ".join(map(str, PLACE.to_gdal()))
    group["dem"].attrs.update({"res": [30, 20], "STATISTICS_MEAN": 1, "long_name": "height"})
    assert opserve("run avgpool2d --input g.zarr -k 2 -o g.zarr/half")[::2] == (0, "")
    both = opened("g.zarr")
    assert both[both.dem.grid_mapping].GeoTransform.split()[1] == "30.0"
    assert both[both.half.grid_mapping].GeoTransform == "500000.0 60.0 0.0 4000000.0 0.0 -40.0"
    assert both.half.long_name == "height" and not {"res", "STATISTICS_MEAN"} & set(both.half.attrs)
    assert opserve("run maxpool2d --input g.zarr/half -k 1 -o o.tif").status == 0
    with rasterio.open("o.tif") as now:
        assert (now.crs, now.transform) == ("EPSG:32633", PLACE @ PLACE.scale(2))


@pytest.fixture(params=[2, 3])
def store(opserve, request):
    cells = xr.DataArray(np.arange(64.0).reshape(8, 8), {"y": np.arange(8), "x": np.arange(8)}, ["y", "x"])
    cells.to_dataset(name="t").to_zarr("g.zarr", zarr_format=request.param)
    return cells


def check_coarsened(store, name, size):
    result = opened("g.zarr")[name]
    xr.testing.assert_equal(
        result.rename(dict(zip(result.dims, "yx", strict=True))), store.coarsen(y=size, x=size).mean()
    )


def test_a_disk_that_fills_up_at_any_write_leaves_the_group_unchanged(opserve, store, monkeypatch):
    async def fill_disk(self, key, value, write=zarr.storage.LocalStore.set):
        if not writes_left:
            raise OSError(28, "No space left on device")
        writes_left.pop()
        await write(self, key, value)

    assert opserve("run avgpool2d -k 2 --input g.zarr/t -o g.zarr/a").status == 0
    before, line = snapshot(), "run avgpool2d -k 4 --input g.zarr/t -o g.zarr/a"
    shutil.copytree("g.zarr", "../copy.zarr", dirs_exist_ok=True)
    monkeypatch.setattr(zarr.storage.LocalStore, "set", fill_disk)
    writes_left = [None] * 999
    assert opserve(line.replace("g.zarr", "../copy.zarr")).status == 0
    shutil.rmtree("../copy.zarr")
    count = 999 - len(writes_left)
    for allowed in {0, count // 3, count // 2, count - 3, count - 1}:
        writes_left = [None] * allowed
        assert (opserve(line).status, snapshot()) == (2, before)
    writes_left = [None] * 999
    assert opserve(line).status == 0
    check_coarsened(store, "a", 4)


def test_runs_into_one_group_keep_their_own_coordinates_and_list_no_temporary_folder(store, monkeypatch):
    def halve(name, size):
        opserve_files.apply(lambda steps, x: steps.avg_pool2d(x, size), "g.zarr/t", f"g.zarr/{name}")

    def run_another_meanwhile(*arguments, write=Storage.write):
        monkeypatch.setattr(Storage, "write", write)
        write(*arguments)
        halve("b", 4)
        assert set(opened("g.zarr").data_vars) == {"t", "b"}

    monkeypatch.setattr(Storage, "write", run_another_meanwhile)
    halve("a", 2)
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(halve, "cde", (2, 4, 8)))
    for name, size in zip("abcde", (2, 4, 2, 4, 8), strict=True):
        check_coarsened(store, name, size)
    assert not list(Path().rglob(".opserve-*"))


def test_a_replaced_result_takes_its_own_coordinates_with_it(opserve):
    grid = {"lat": (("y", "x"), np.arange(16.0).reshape(4, 4)), "name": ("x", list("abcd"))}
    (cells := xr.DataArray(np.ones((4, 4)), grid, ["y", "x"])).to_dataset(name="t").to_zarr("in.zarr", zarr_format=2)
    assert opserve("run avgpool2d --input in.zarr -k 1 -o o.zarr/t")[::2] == (0, "")
    assert "coordinate name" in opserve("run avgpool2d --input in.zarr -k 2 -o o.zarr/t").err
    xr.testing.assert_equal(opened("o.zarr"), cells.drop_vars("name").coarsen(y=2, x=2).mean().to_dataset(name="t"))


def test_between_any_two_renames_a_group_is_true(opserve, store, monkeypatch):
    def rename_and_look(*paths, rename=Path.rename):
        renamed = rename(*paths)
        if "a" in (group := opened("g.zarr")):
            check_coarsened(store, "a", 8 // len(group.a))
        seen.append(group.t.equals(store))
        return renamed

    assert opserve("run avgpool2d -k 2 --input g.zarr/t -o g.zarr/a").status == 0
    seen = []
    monkeypatch.setattr(Path, "rename", rename_and_look)
    assert opserve("run avgpool2d -k 4 --input g.zarr/t -o g.zarr/a").status == 0
    assert len(seen) > 1 and all(seen) and zarr.open_consolidated("g.zarr")["a"].shape == (2, 2)
