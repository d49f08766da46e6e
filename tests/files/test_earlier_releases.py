"""What earlier releases wrote still opens, whole. Each file in the archive is named after the commit that wrote it."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
import rasterio
import xarray as xr
import zarr

from tests.files.test_microscopy import ome_zarr_says

CELLS = np.arange(144).reshape(2, 3, 4, 6)
UNPACKED = np.where(np.arange(24).reshape(4, 6) == 0, np.nan, CELLS[0] / 2)
COPY = "run maxpool2d -k 1 --input"


@pytest.fixture(autouse=True)
def extracted(opserve):
    with zipfile.ZipFile(Path(__file__).with_name("earlier_releases.zip")) as archive:
        archive.extractall()


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        *((name, CELLS) for name in ("69a2ef5.npz:output", "8ea687f.npy", "8ea687f.zarr:output", "8ea687f.tif")),
        *((name, CELLS % 24) for name in ("69a2ef5.npz:indices", "8ea687f.zarr/indices")),
        ("8ea687f.png", CELLS[0].transpose(1, 2, 0)),
        *((name, CELLS) for name in ("15ede6d.ome.tif", "15ede6d-imagej.tif")),
        ("15ede6d.ome.zarr", CELLS.swapaxes(0, 1)),
        ("15ede6d.ome.zarr/labels/cells", CELLS[0, 0]),
        ("15ede6d-geo.tif", UNPACKED.transpose(1, 2, 0)),
        *(
            (f"15ede6d-{name}", UNPACKED)
            for name in ("maps.tif", "xarray2.zarr", "xarray3.zarr", "indices.zarr:output")
        ),
        ("15ede6d-map.ome.zarr", UNPACKED),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_cells_are_read(opserve, name, cells):
    assert opserve(f"{COPY} {name} -o o.npy").status == 0
    np.testing.assert_array_equal(np.load("o.npy"), cells)


@pytest.mark.parametrize("name", ["15ede6d.ome.tif", "15ede6d-imagej.tif", "15ede6d.ome.zarr"])
def test_sizes_and_channels_are_read(opserve, name):
    assert opserve(f"{COPY} {name} -o o.ome.zarr").status == 0
    if "imagej" not in name:
        assert ome_zarr_says("o.ome.zarr")[3] == ["a", "b", "c"]
    (level, *_) = zarr.open_group("o.ome.zarr").attrs["ome"]["multiscales"][0]["datasets"]
    assert level["coordinateTransformations"][0]["scale"] == [1, 1, 0.25, 0.25]


@pytest.mark.parametrize(("name", "corner"), [("15ede6d-geo.tif", (5e5, 4e6)), ("15ede6d-maps.tif", (-0.5, 4.5))])
def test_a_maps_place_is_read(opserve, name, corner):
    assert opserve(f"{COPY} {name} -o o.tif").status == 0
    with rasterio.open("o.tif") as now:
        assert (now.xy(0, 0, offset="ul"), now.nodata, now.scales[0]) == (corner, -9999, 0.5)


@pytest.mark.parametrize("name", ["15ede6d-xarray2.zarr", "15ede6d-xarray3.zarr"])
def test_a_group_is_added_to_and_its_result_is_replaced(opserve, name):
    for member in ("same", "same"):
        assert opserve(f"{COPY} {name}/t -o {name}/{member}")[::2] == (0, "")
    assert opserve(f"{COPY} {name}/same -o {name}/t")[::2] == (0, "")
    group = xr.open_zarr(name, chunks=None, consolidated=False)
    np.testing.assert_array_equal(group.t, UNPACKED)
    assert set(group.variables) == {"t", "same", "time", "lat", "lon"} and group.t.units == "K"
