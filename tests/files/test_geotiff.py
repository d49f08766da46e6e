"""A GeoTIFF's result is right, and lies in the right place, by GDAL's word."""

import os
import resource
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import tifffile
import zarr
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from ome_zarr_models.v05 import Image as Image05
from rasterio import Affine
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC
from rasterio.transform import GCPTransformer, RPCTransformer

import opserve_files
import opserve_kernels as ok
from harness.server import OPSERVE, environment
from tests.files.test_microscopy import NAMES, ome_zarr_says
from tests.service.cli.conftest import snapshot

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

HOLED = np.float32([[1, -9999, -9999, -9999], [3, 5, -9999, -9999]])
PLACE = Affine(30, 0, 5e5, 0, -20, 4e6)


def created(cells, name="in.tif", **options):
    """Return a new file that has these bands, and is still open."""
    count, height, width = (cells := cells.reshape(-1, *cells.shape[-2:])).shape
    options = {"crs": "EPSG:32633", "transform": PLACE} | options
    file = rasterio.open(name, "w", "GTiff", width, height, count, dtype=cells.dtype, **options)
    file.write(cells)
    return file


def meant(name):
    """Return a file's bands as GDAL means them, with NaN for holes."""
    with rasterio.open(name) as file:
        scales, offsets = (np.reshape(each, (-1, 1, 1)) for each in (file.scales, file.offsets))
        return file.read(masked=True).astype(float).filled(np.nan) * scales + offsets


def save_map(transform, raster_type="Area"):
    with rasterio.open("in.tif", "w", "GTiff", 4, 2, 2, "EPSG:32633", transform, "float32", -9999) as file:
        file.write(np.stack([HOLED] * 2))
        file.update_tags(AREA_OR_POINT=raster_type, source='a "b" <&> é')
        file.descriptions, file.scales = NAMES, (0.5, 2)


@pytest.mark.parametrize("raster_type", ["Area", "Point"])
@pytest.mark.parametrize("transform", [Affine(30, 0, 5e5, 0, -20, 4e6), Affine(30, 4, 5e5, 3, -20, 4e6)])
def test_a_geotiff_keeps_its_place_and_its_holes(opserve, transform, raster_type):
    save_map(transform, raster_type)
    assert opserve("run avgpool2d --input in.tif -k 2 -o out.tif")[::2] == (0, "")
    assert opserve("run maxpool2d --input in.tif -k 3 -s 2 -p 1 -o padded.tif")[::2] == (0, "")
    with rasterio.open("in.tif") as was, rasterio.open("out.tif") as now, rasterio.open("padded.tif") as padded:
        assert now.read(2).tolist() == [[3, -9999]]
        assert now.transform == Affine(*np.multiply(transform[:6], (2, 2, 1) * 2)) and padded.xy(0, 1) == was.xy(0, 2)
        assert (now.crs, now.nodata, now.descriptions, now.scales) == (was.crs, -9999, tuple(NAMES), (0.5, 2))
        assert was.tags().items() <= now.tags().items()


def test_a_maps_pyramid_is_valid_and_keeps_its_direction(opserve):
    save_map(Affine(30, 0, 5e5, 0, -20, 4e6))
    assert "reference system" in opserve("pyramid --input in.tif --levels 2 -o p.ome.zarr").err
    Image05.from_zarr(zarr.open_group("p.ome.zarr", mode="r"))
    assert opserve("run avgpool2d --input p.ome.zarr -k 2 -o half.zarr")[::2] == (0, "")
    assert ome_zarr_says("half.zarr")[1:3] == ([1, 40, 60], [0, -(4e6 - 20), 5e5 + 30])
    half = zarr.open_group("half.zarr")
    assert half.attrs["ome"]["multiscales"][0]["coordinateTransformations"] == [{"type": "scale", "scale": [1, -1, 1]}]
    np.testing.assert_array_equal(half["0"][:, 0], [[1.5, np.nan], [6, np.nan]])


KEPT = {"nodata": np.nan, "holes": "keep"}
# Each has steps on an image, the same on an array whose holes are NaN, and the size of the result's cells.
JOBS = {
    "max": (lambda s, x: s.max_pool2d(x, 2), lambda a: ok.max_pool2d(a, 2, nodata=np.nan), 2),
    "mean": (lambda s, x: s.avg_pool2d(x, 3, 1, 1), lambda a: ok.avg_pool2d(a, 3, 1, 1, **KEPT), 1),
    "median": (lambda s, x: s.median_pool2d(x, 3, 1, "same"), lambda a: ok.median_pool2d(a, 3, 1, "same", **KEPT), 1),
    "sum": (
        lambda s, x: s.avg_pool2d(x, 2, divisor_override=1),
        lambda a: ok.avg_pool2d(a, 2, divisor_override=1, nodata=np.nan),
        2,
    ),
    "adaptive": (
        lambda s, x: s.adaptive_avg_pool2d(x, (9, 10)),
        lambda a: ok.adaptive_avg_pool2d(a, (9, 10), nodata=np.nan),
        4,
    ),
    "gaussian": (lambda s, x: s.gaussian2d(x, 1), lambda a: ok.gaussian2d(a, 1, **KEPT), 1),
    "deviation": (lambda s, x: s.std_pool2d(x, 2), lambda a: ok.std_pool2d(a, 2, nodata=np.nan), 2),
    "convolution": (
        lambda s, x: s.depthwise_conv2d(x, np.full((2, 1, 2, 2), 0.25), stride=2),
        lambda a: ok.depthwise_conv2d(a, np.full((2, 1, 2, 2), 0.25), stride=2),
        2,
    ),
    "top-hat": (lambda s, x: x - s.min_pool2d(x, 3, 1, 1), lambda a: a - ok.min_pool2d(a, 3, 1, 1, nodata=np.nan), 1),
    "choice": (lambda s, x: s.where(x > 20, 1, x), lambda a: np.where(a > 20, 1, a), 1),
    "peaks": (lambda s, x: x == s.max_pool2d(x, 3, 1, 1), lambda a: a == ok.max_pool2d(a, 3, 1, 1, nodata=np.nan), 1),
}


@pytest.mark.parametrize("job", JOBS)
@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    dtype=st.sampled_from(["uint8", "uint16", "int16", "float32"]),
    holes=st.sampled_from(["value", "mask", "side mask", None]),
    scales=st.sampled_from([(1, 1), (-0.5, -0.5), (2, -0.25)]),
    storage=st.sampled_from(
        [
            {},
            {"compress": "deflate", "predictor": 2},
            {"compress": "lzw", "tiled": True, "blockxsize": 16, "blockysize": 16},
        ]
    ),
    interleave=st.sampled_from(["band", "pixel"]),
    place=st.sampled_from([PLACE, Affine(30, 4, 5e5, 3, -20, 4e6)]),
)
def test_a_result_equals_the_steps_on_what_gdal_reads(opserve, job, dtype, holes, scales, storage, interleave, place):
    on_image, on_array, size = JOBS[job]
    rng = np.random.default_rng(0)
    cells, shown = rng.integers(1, 256, (2, 36, 40)).astype(dtype), (rng.random((36, 40)) > 0.2) & (np.arange(40) < 30)
    options = {"nodata": 0 if holes == "value" else None, "interleave": interleave, "transform": place, **storage}
    Path("in.tif.msk").unlink(missing_ok=True)
    with (
        rasterio.Env(GDAL_TIFF_INTERNAL_MASK=holes != "side mask"),
        created(cells * shown if holes == "value" else cells, **options) as file,
    ):
        file.scales, file.offsets = scales, (0, 0) if scales == (1, 1) else (300, 300)
        if holes in ("mask", "side mask"):
            file.write_mask(shown)
    opserve_files.apply(on_image, "in.tif", "out.tif")
    np.testing.assert_allclose(meant("out.tif"), on_array(meant("in.tif")), atol=max(map(abs, scales)) / 2 + 1e-3)
    with rasterio.open("in.tif") as was, rasterio.open("out.tif") as now:
        assert now.transform.almost_equals(place @ Affine.scale(size)) and now.crs == was.crs
        assert (now.compression, now.profile["tiled"], now.interleaving) == (
            was.compression,
            was.profile["tiled"],
            was.interleaving,
        )


def test_tiles_that_are_left_out_are_holes(opserve):
    tiles = {"tiled": True, "blockxsize": 16, "blockysize": 16, "sparse_ok": True}
    with rasterio.open("in.tif", "w", "GTiff", 32, 16, 1, "EPSG:32633", PLACE, "int16", 32767, **tiles) as file:
        file.write(np.full((1, 16, 16), 5, "int16"), window=((0, 16), (0, 16)))
    assert opserve("run minpool2d --input in.tif -k 16 -o o.tif")[::2] == (0, "")
    np.testing.assert_array_equal(meant("o.tif"), [[[5, np.nan]]])


@pytest.mark.parametrize(
    ("tag", "cells", "flags", "mean"),
    [
        ("-3.40282e+38", [3, 6, 9, np.finfo("float32").min], "", 6),
        ("-9999", [1, np.nan, -9999, 3], "--nodata nan", 2),
        ("-9999", [1, 2, -9999, 4], "--nodata none", -2498),
    ],
)
def test_holes_are_gdals_and_the_flags(opserve, tag, cells, flags, mean):
    tifffile.imwrite("in.tif", np.float32([cells]), extratags=[(42113, "s", 0, tag)])
    assert opserve(f"run avgpool2d --input in.tif -k 1,4 {flags} -o o.tif")[::2] == (0, "")
    assert meant("o.tif").item() == mean


def test_colours_are_weighed_by_an_alpha_band(opserve, where):
    created(np.tile(np.uint8([255, 0]), (4, 100, 100)), photometric="rgb", alpha="YES").close()
    assert opserve(f"run avgpool2d --input in.tif -k 2 -o o.tif {where}")[::2] == (0, "")
    with rasterio.open("o.tif") as now:
        assert (now.read().T == [255, 255, 255, 128]).all() and now.colorinterp[3].name == "alpha"


def test_a_mask_stays_a_mask_and_marks_holes_in_other_formats(opserve, where):
    cells = np.tile(np.uint8([[0, 99, 99, 99], [254, 99, 99, 99]]), (64, 64))
    with created(cells) as file:
        file.write_mask(cells != 99)
    for name in ("o.tif", "o.png", "o.npy"):
        outcome = opserve(f"run avgpool2d --input in.tif -k 2 -o {name} {where}")
    assert "missing value, which is -32768" in outcome.err and np.load("o.npy")[0, :2].tolist() == [127, -32768]
    for name in ("o.tif", "o.png"):
        with rasterio.open(name) as now:
            assert now.dtypes[0] == "uint8" and now.read(1, masked=True)[0, :2].tolist() == [127, None]


def test_a_world_file_control_points_and_a_camera_model_are_rescaled(opserve):
    cells, line = np.ones((40, 60), "uint8"), "run avgpool2d -k 2,3 -o o.tif --input"
    tifffile.imwrite("world.tif", cells)
    Path("world.tfw").write_text("30\n0\n0\n-20\n500015\n3999990\n")
    assert opserve(f"{line} world.tif")[::2] == (0, "")
    with rasterio.open("o.tif") as now:
        assert now.transform == PLACE @ Affine.scale(3, 2)
    points = [
        GroundControlPoint(row, column, 10 + column / 99, 50 - row / 99) for row, column in ((0, 0), (40, 6), (8, 60))
    ]
    one, east, north = np.eye(20)[:3].tolist()
    camera = RPC(0, 1, 50, 1, one, north, 20, 20, 10, 1, one, east, 30, 30)
    created(cells, "points.tif", gcps=points, crs="EPSG:4326", transform=None, rpcs=camera).close()
    assert opserve(f"{line} points.tif")[::2] == (0, "")
    with rasterio.open("points.tif") as was, rasterio.open("o.tif") as now:
        for transformer, said in (
            (GCPTransformer, lambda file: file.gcps[0]),
            (RPCTransformer, lambda file: file.rpcs),
        ):
            np.testing.assert_allclose(
                transformer(said(now)).xy(5, 4, offset="ul"), transformer(said(was)).xy(10, 12, offset="ul")
            )


@pytest.mark.parametrize("is_cloud_optimised", [False, True])
def test_a_smoothed_coast_is_right_at_every_zoom_and_old_side_files_go(opserve, is_cloud_optimised):
    cells = np.where(np.arange(1024) < 512, np.full((600, 1), 900), -9999).astype("int16")
    with created(cells, nodata=-9999, compress="deflate", tiled=True) as file:
        file.build_overviews([2, 4])
    if is_cloud_optimised:
        rasterio.shutil.copy("in.tif", "cog.tif", driver="COG")
        os.replace("cog.tif", "in.tif")
    created(cells * 0, "o.tif").close()
    with rasterio.Env(TIFF_USE_OVR=True), rasterio.open("o.tif", "r+") as old:
        old.build_overviews([2])
    Path("o.tif.aux.xml").write_text("<PAMDataset/>")
    assert opserve("run avgpool2d --input in.tif -k 5 -s 1 -p same -o o.tif")[::2] == (0, "")
    assert sorted(os.listdir()) == ["in.tif", "o.tif"] and os.path.getsize("o.tif") < 1.5 * os.path.getsize("in.tif")
    with rasterio.open("o.tif") as now:
        assert now.overviews(1) == [2, 4] and ("LAYOUT" in now.tags(ns="IMAGE_STRUCTURE")) == is_cloud_optimised
        for zoom in (1, 2, 4):
            np.testing.assert_array_equal(now.read(1, out_shape=(600 // zoom, 1024 // zoom)), cells[::zoom, ::zoom])


def test_a_stack_of_maps_keeps_its_place_and_its_holes(opserve):
    tags = [(33550, "d", 3, (30, 20, 0)), (33922, "d", 6, (0, 0, 0, 5e5, 4e6, 0)), (42113, "s", 0, "-9999")]
    tifffile.imwrite(
        "in.tif", np.stack([HOLED] * 5), photometric="minisblack", metadata={"axes": "TYX"}, extratags=tags
    )
    assert opserve("run avgpool2d --input in.tif -k 2 -o o.tif")[::2] == (0, "")
    with rasterio.open("o.tif") as now:
        assert (now.transform, now.nodata) == (PLACE @ Affine.scale(2), -9999)
    assert tifffile.imread("o.tif").tolist() == [[[3, -9999]]] * 5


def test_what_gdal_should_not_open_or_no_operator_takes_is_one_line(opserve):
    created(np.ones((4, 4), "complex64"), "complex.tif", nodata=0).close()
    created(np.ones((4, 4), "uint8")).close()
    Path("in.tif.msk").write_text('<VRTDataset rasterXSize="4" rasterYSize="4"/>')
    for name, cause in (("complex.tif", "complex64"), ("in.tif", "in.tif.msk is no TIFF")):
        status, _, err = opserve(f"run avgpool2d --input {name} -k 2 -o o.tif")
        assert (status, err.count("\n")) == (2, 1) and cause in err


def test_a_file_that_cannot_be_finished_replaces_nothing(opserve):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize("o.tif") - 50, resource.RLIM_INFINITY))

    created(np.random.default_rng(0).integers(0, 256, (300, 300), "uint8"), compress="deflate").close()
    line = "run maxpool2d --input in.tif -k 1 -o o.tif"
    assert opserve(line).status == 0
    before = snapshot()
    done = subprocess.run(
        [*OPSERVE, *line.split()], env=environment(), preexec_fn=limit_files, capture_output=True, text=True
    )
    assert (done.returncode, snapshot()) == (2, before) and "--output o.tif" in done.stderr


def test_the_mean_of_a_palette_with_holes_is_of_its_colours_under_a_mask(opserve):
    with created(np.uint8([[1, 2, 0, 0], [0, 0, 0, 0]]), nodata=0, photometric="palette") as file:
        file.write_colormap(1, {0: (9, 9, 9), 1: (200, 0, 0), 2: (0, 100, 0)})
    assert opserve("run avgpool2d --input in.tif -k 2 -o o.tif")[::2] == (0, "")
    with rasterio.open("o.tif") as now:
        assert (now.dtypes[0], now.read(masked=True).T.tolist()) == ("uint8", [[[100, 50, 0]], [[None] * 3]])


def test_a_sum_that_equals_the_missing_value_is_real(opserve):
    created(np.uint8([[200, 55, 255, 255]]), nodata=255).close()
    assert opserve("run avgpool2d --input in.tif -k 1,2 --divisor-override 1 -o o.tif")[::2] == (0, "")
    np.testing.assert_array_equal(meant("o.tif"), [[[255, np.nan]]])
