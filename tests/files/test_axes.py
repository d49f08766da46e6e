"""A file's axis names decide what is pooled."""

import numpy as np
import pytest
import tifffile
import zarr

from tests.compare import assert_identical


def cells(shape):
    return np.random.default_rng(0).integers(0, 60_000, shape, "uint16")


def halved(array, axes):
    for axis in axes:
        array = np.maximum.reduceat(array, range(0, array.shape[axis], 2), axis)
    return array


@pytest.mark.parametrize(
    ("axes", "shape", "pooled"),
    [
        ("ZYX", (6, 8, 10), "ZYX"),
        ("ZYX", (6, 8, 10), "YX"),
        ("QYX", (6, 8, 10), "QYX"),
        ("SYX", (3, 8, 10), "YX"),
        ("ZYXS", (6, 8, 10, 3), "ZYX"),
        ("ZYXS", (6, 8, 10, 3), "YX"),
        ("ZCYX", (6, 2, 8, 10), "ZYX"),
        ("TRYX", (6, 2, 8, 10), "YX"),
        ("TZCYX", (2, 6, 2, 8, 10), "ZYX"),
        ("TZCYX", (2, 6, 2, 8, 10), "YX"),
    ],
)
def test_a_tiff_keeps_its_axes(opserve, axes, shape, pooled):
    colours = {"photometric": "rgb", "planarconfig": "contig" if axes[-1] == "S" else "separate"} if "S" in axes else {}
    tifffile.imwrite("in.tif", cells(shape), metadata={"axes": axes}, compression="lzw", **colours)
    assert opserve(f"run maxpool{len(pooled)}d --input in.tif -k 2 -o out.tiff")[::2] == (0, "")
    with tifffile.TiffFile("out.tiff") as written:
        assert written.series[0].axes == axes
        assert_identical(written.asarray(), halved(cells(shape), map(axes.index, pooled)))


@pytest.mark.parametrize(
    ("names", "pooled"),
    [
        ("z c y x", [0, 2, 3]),
        ("y x band", [0, 1]),
        ("lat lon valid_time", [0, 1]),
        ("time channel", [0]),
        ("frequency time", [0, 1]),
        ("a b channel", [0, 1]),
        ("dim_0 dim_1 dim_2", [0, 1, 2]),
    ],
)
def test_a_zarr_array_keeps_its_axes(opserve, where, names, pooled):
    names = tuple(names.split())
    array = cells((10, 6, 20, 30)[: len(names)])
    zarr.create_array("in.zarr", data=array, chunks=(4,) * array.ndim, dimension_names=names)
    for output in ("o.zarr", "o.npy", "o.npz"):
        line = f"run maxpool{len(pooled)}d --input in.zarr -k 2 --no-return-indices -o {output} {where}"
        assert opserve(line)[::2] == (0, "")
    for result in (zarr.open_array("o.zarr")[...], np.load("o.npy"), np.load("o.npz")["output"]):
        assert_identical(result, halved(array, pooled))
    assert zarr.open_array("o.zarr").metadata.dimension_names == names


def test_window_values_follow_a_zarr_arrays_own_order(opserve):
    zarr.create_array("in.zarr", data=cells((8, 8, 8)), dimension_names="xyz")
    assert "[4, 2, 8]" in opserve("run avgpool3d --input in.zarr -k 2,4,1 -o o.npy").out


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("named.zarr", "c, y, x"),
        ("xarray.zarr", "time, lat, lon"),
        ("ome4.zarr:0", "c, y, x"),
        ("ome5.zarr/0", "c, y, x"),
        ("TYX.tif", "TYX"),
        ("CYX.tif", "CYX"),
        ("RYX.tif", "RYX"),
        ("ome4.zarr/from_tiff", "c, y, x"),
    ],
)
def test_channels_and_times_are_depth_only_by_data_format(opserve, source, names):
    array = cells((6, 8, 10))
    zarr.create_array("named.zarr", data=array, dimension_names="cyx")
    zarr.create_array("xarray.zarr", data=array, zarr_format=2).attrs["_ARRAY_DIMENSIONS"] = ["time", "lat", "lon"]
    ome = {"multiscales": [{"axes": [{"name": name} for name in "cyx"], "datasets": [{"path": "0"}]}]}
    zarr.create_group("ome4.zarr", zarr_format=2, attributes=ome).create_array("0", data=array)
    zarr.create_group("ome5.zarr", attributes={"ome": ome}).create_array("0", data=array)
    for axes in ("TYX", "CYX", "RYX"):
        tifffile.imwrite(f"{axes}.tif", array, metadata={"axes": axes})
    opserve("run avgpool2d --input CYX.tif -k 1 -o ome4.zarr/from_tiff")

    line = f"run maxpool3d --input {source} -k 2 -o o.npy"
    status, _, err = opserve(line)
    assert status == 2 and f"its axes {names}," in err and "--data-format" in err
    assert opserve(f"{line} --data-format DHW")[::2] == (0, "")
    assert_identical(np.load("o.npy"), halved(array, range(3)))
