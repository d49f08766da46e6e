"""OME-TIFF, ImageJ's files and OME-Zarr keep their sizes, positions and channels."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from ome_zarr_models import open_ome_zarr
from PIL import Image

import opserve_files
import opserve_kernels as ok
from opserve_core.pieces import sizing
from tests.compare import assert_identical
from tests.service.cli.conftest import snapshot

STACK = np.random.default_rng(0).integers(0, 60_000, (4, 2, 8, 12), "uint16")  # ZCYX
NAMES = ["DAPI", "GFP <&> é"]


def save_ome_tiff():
    sizes = {"PhysicalSizeX": 0.25, "PhysicalSizeY": 500, "PhysicalSizeYUnit": "nm", "PhysicalSizeZ": 2}
    said = {"Channel": {"Name": NAMES, "Color": [65535, -16776961]}, "MapAnnotation": {"mouse": "7"}}
    tifffile.imwrite("in.ome.tif", STACK, metadata={"axes": "ZCYX", **sizes, **said})


def ome_zarr_says(name):
    image = open_ome_zarr(zarr.open_group(name, mode="r")).ome_attributes
    scale, translation = image.multiscales[0].datasets[0].coordinateTransformations
    channels = image.model_dump()["omero"]["channels"]
    axes = [(axis.name, axis.unit) for axis in image.multiscales[0].axes]
    return axes, scale.scale, translation.translation, [channel["label"] for channel in channels]


def test_an_ome_tiff_keeps_its_sizes_and_channels(opserve):
    save_ome_tiff()
    assert opserve("run avgpool3d --input in.ome.tif -k 2 -o half.tif")[::2] == (0, "")
    assert opserve("run medianpool2d --input half.tif -k 3 -s 1 -p same -o out.tif")[::2] == (0, "")
    said = tifffile.xml2dict(tifffile.tiffcomment("out.tif"))["OME"]
    pixels = said["Image"]["Pixels"]
    sizes = [(pixels[f"PhysicalSize{letter}"], pixels.get(f"PhysicalSize{letter}Unit", "µm")) for letter in "ZYX"]
    assert sizes == [(4, "µm"), (1000, "nm"), (0.5, "µm")]
    assert [(plane["PositionZ"], plane["PositionX"]) for plane in pixels["Plane"]] == [(1, 0.125)] * 2 + [
        (5, 0.125)
    ] * 2
    assert [(channel["Name"], channel["Color"]) for channel in pixels["Channel"]] == [
        (NAMES[0], 65535),
        (NAMES[1], -16776961),
    ]
    assert "mouse" in str(said["StructuredAnnotations"])
    dropped = "cell sizes and origin; channel names; channel attributes; attributes"
    assert (
        opserve("run avgpool2d --input out.tif -k 1 -o o.npy").err
        == f"note: o.npy does not keep the input's {dropped}.\n"
    )


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_the_result_of_an_ome_image_is_one(opserve, where, zarr_format):
    save_ome_tiff()
    zarr.create_group("g.zarr", zarr_format=zarr_format)
    for _ in range(2):  # opserve's own result is replaced
        assert opserve(f"run maxpool2d --input in.ome.tif -k 2 --return-indices -o g.zarr/half {where}")[::2] == (0, "")
    axes = [("c", None), ("z", "micrometer"), ("y", "nanometer"), ("x", "micrometer")]
    assert ome_zarr_says("g.zarr/half") == (axes, [1, 2, 1000, 0.5], [0, 0, 250, 0.125], NAMES)
    assert_identical(zarr.open_array("g.zarr/half/output")[...], ok.max_pool2d(STACK, 2).swapaxes(0, 1))
    assert opserve("run maxunpool2d --input g.zarr/half --indices g.zarr/half -k 2 -o back.zarr")[::2] == (0, "")
    assert ome_zarr_says("back.zarr") == (axes, [1, 2, 500, 0.25], [0] * 4, NAMES)
    assert zarr.open_group("back.zarr").attrs["mouse"] == "7"


def test_a_plain_zarr_name_gives_a_lone_array_in_the_files_order(opserve):
    save_ome_tiff()
    assert "cell sizes" in opserve("run avgpool2d --input in.ome.tif -k 2 -o out.zarr").err
    assert_identical(zarr.open_array("out.zarr")[...], ok.avg_pool2d(STACK, 2))


def test_an_imagej_stack_keeps_its_calibration(opserve):
    green = np.outer([0, 1, 0], range(256)).astype("uint8")
    said = {"unit": "um", "spacing": 2.0, "Labels": NAMES * 4, "LUTs": [green] * 2, "Ranges": (0.0, 9.0, 1.0, 8.0)}
    tifffile.imwrite("in.tif", STACK, imagej=True, resolution=(4, 2), metadata={"axes": "ZCYX", **said})
    assert opserve("run avgpool3d --input in.tif -k 2 -o out.tif")[::2] == (0, "")
    with tifffile.TiffFile("out.tif") as tiff:
        now = tiff.imagej_metadata
        assert tiff.pages.first.resolution == (2, 1)
    assert [now[key] for key in ("unit", "spacing", "xorigin", "Labels")] == ["um", 4, -0.25, NAMES * 2]
    assert now["Ranges"] == said["Ranges"] and np.array_equal(now["LUTs"], said["LUTs"])
    assert opserve("run avgpool3d --input in.tif -k 2 -o out.ome.zarr")[::2] == (0, "")
    assert "[2, 4, 4, 6]" in opserve("run avgpool2d --input in.tif -k 2 -o planes.ome.zarr").out  # as it is stored
    assert ome_zarr_says("out.ome.zarr")[1:] == ([1, 4, 1, 0.5], [0, 1, 0.25, 0.125], NAMES)


def test_a_picture_is_known_by_its_content(opserve):
    tifffile.imwrite("in.ome.btf", STACK, bigtiff=True, byteorder=">", metadata={"axes": "ZCYX"})
    Image.new("L", (8, 6)).save("download.png", "JPEG")
    assert "[4, 2, 4, 6]" in opserve("run maxpool2d --input in.ome.btf:0 -k 2 -o o.tif").out
    assert "[3, 4]" in opserve("run maxpool2d --input download.png -k 2 -o o.png").out


def test_a_tiff_with_a_resolution_but_no_x_opens(opserve):
    tifffile.imwrite("in.tif", STACK[0, 0], resolution=(300, 300), metadata={"axes": "QQ"})
    status, _, err = opserve("run maxpool2d --input in.tif -k 1 -o o.npy")
    assert (status, err) == (0, "note: o.npy does not keep the input's resolution.\n")


def test_one_of_several_series_is_picked_by_name_or_number(opserve):
    with tifffile.TiffWriter("in.ome.tif") as tiff:
        for name, size in (("well A", 1), ("well B", 3)):
            said = {"axes": "ZCYX", "Name": name, "PhysicalSizeX": size, "MapAnnotation": {f"dose{size}": "1"}}
            tiff.write(STACK // size, metadata=said)
    line = "run avgpool2d -k 2 --input"
    assert "add :NAME to pick one of well A [4, 2, 8, 12], well B" in opserve(f"{line} in.ome.tif -o o.tif").err
    for name in ("'well B'", "1"):
        assert opserve(f"{line} in.ome.tif:{name} -o o.tif")[::2] == (0, "")
        assert_identical(tifffile.imread("o.tif"), ok.avg_pool2d(STACK // 3, 2))
        said = tifffile.tiffcomment("o.tif")
        assert 'PhysicalSizeX="6.0"' in said and "dose3" in said and "dose1" not in said
    assert "lose an input" in opserve(f"{line} in.ome.tif:1 -o in.ome.tif").err


@pytest.mark.parametrize("options", [{"byteorder": ">"}, {"compression": "zlib", "tile": (16, 16)}, {"append": True}])
def test_a_large_tiff_is_never_read_whole_and_a_broken_one_is_refused(opserve, where, monkeypatch, options):
    volume = np.tile(STACK[:, 0], (3, 8, 5))
    for part in volume if "append" in options else [volume]:
        tifffile.imwrite("in.tif", part, **options)
    assert volume.nbytes > sizing.PIECE_BYTES
    with monkeypatch.context() as patch:
        patch.delattr(tifffile.TiffPageSeries, "asarray")
        assert opserve(f"run maxpool3d --input in.tif -k 3 -s 1 -o out.tif {where}")[::2] == (0, "")
    assert_identical(tifffile.imread("out.tif"), ok.max_pool3d(volume, 3, 1))

    Path("in.tif").write_bytes(Path("in.tif").read_bytes()[: Path("in.tif").stat().st_size // 2])
    before = snapshot()
    status, _, err = opserve("run maxpool3d --input in.tif -k 1 -o out.tif")
    assert (status, err.count("\n"), snapshot()) == (2, 1, before) and "cut short" in err


def planes_of(name):
    return tifffile.xml2dict(tifffile.tiffcomment(name))["OME"]["Image"]["Pixels"]["Plane"]


def test_planes_keep_their_positions_and_times_unless_they_are_pooled(opserve):
    planes = {"PositionZ": [10, 8, 6, 4], "DeltaT": [0, 0.1, 0.3, 0.4], "ExposureTime": [5] * 4}
    tifffile.imwrite("in.ome.tif", STACK[:, 0], metadata={"axes": "ZYX", "PhysicalSizeZ": 2, "Plane": planes})
    assert opserve("run medianpool2d --input in.ome.tif -k 3 -s 1 -p same -o same.tif")[::2] == (0, "")
    assert planes_of("same.tif") == planes_of("in.ome.tif")
    assert opserve("run avgpool3d --input in.ome.tif -k 2 -o half.tif")[::2] == (0, "")
    assert [(plane["PositionZ"], plane["ExposureTime"]) for plane in planes_of("half.tif")] == [(9, 5), (5, 5)]


def test_stage_positions_keep_the_pixel_size_and_a_megametre_is_no_millimetre(opserve):
    said = {"axes": "RZYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 2, "PhysicalSizeYUnit": "Mm"}
    tifffile.imwrite("in.ome.tif", STACK, metadata=said)
    assert opserve("run maxpool2d --input in.ome.tif -k 2 -o o.tif")[::2] == (0, "")
    with tifffile.TiffFile("o.tif") as now:
        assert now.series[0].axes == "RZYX" and 'PhysicalSizeX="1.0"' in now.ome_metadata
        assert_identical(now.asarray(), ok.max_pool2d(STACK, 2))
    assert opserve("pyramid --input in.ome.tif -o p.zarr").status == 0
    assert zarr.open_group("p.zarr").attrs["ome"]["multiscales"][0]["axes"][-2]["unit"] == "megameter"


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    axes=st.sampled_from(["YX", "ZYX", "CZYX", "TZCYX", "YXS", "ZSYX"]),
    dtype=st.sampled_from(["uint8", "int16", "float32"]),
    compression=st.sampled_from([None, "zlib", "lzw", "zstd"]),
    predictor=st.booleans(),
    tile=st.sampled_from([None, (16, 32)]),
    overviews=st.integers(0, 2),
    is_ome=st.booleans(),
    function=st.sampled_from(["max_pool2d", "avg_pool2d", "median_pool2d"]),
)
def test_a_stacks_result_is_right_and_is_stored_as_it_is(
    opserve, axes, dtype, compression, predictor, tile, overviews, is_ome, function
):
    cells = (
        np.random.default_rng(0)
        .integers(0, 99, [{"Y": 37, "X": 50, "S": 3}.get(each, 2) for each in axes])
        .astype(dtype)
    )
    stored = {"compression": compression, "predictor": bool(compression and predictor), "tile": tile}
    stored |= {"photometric": "rgb", "planarconfig": "contig" if axes[-1] == "S" else "separate"} if "S" in axes else {}
    with tifffile.TiffWriter("in.tif", ome=is_ome) as tiff:
        tiff.write(cells, subifds=overviews, metadata={"axes": axes}, **stored)
        for level in range(1, overviews + 1):
            tiff.write(
                cells[tuple(slice(None, None, 2**level if each in "YX" else 1) for each in axes)],
                subfiletype=1,
                **stored,
            )
    opserve_files.apply(lambda steps, x: getattr(steps, function)(x, 2), "in.tif", "out.tif")
    with tifffile.TiffFile("in.tif") as was, tifffile.TiffFile("out.tif") as now:
        places = [axes.index("Y"), axes.index("X")]
        assert_identical(want := now.asarray(), getattr(ok, function)(cells, 2, axes=places))
        levels = [level for series in now.series for level in series.levels]
        assert (now.is_ome, now.series[0].axes, len(levels)) == (is_ome, axes, overviews + 1)
        for name in ("compression", "predictor", "tilewidth", "tilelength", "photometric"):
            assert getattr(now.pages[0], name) == getattr(was.pages[0], name)
        if overviews:
            assert_identical(levels[1].asarray(), ok.avg_pool2d(want, 2, ceil_mode=True, axes=places))


@pytest.mark.parametrize("options", [{}, {"imagej": True}, {"ome": True}])
def test_a_compressed_result_may_be_one_cell_wide(opserve, options):
    tifffile.imwrite("in.tif", STACK, compression="zlib", metadata={"axes": "ZCYX"}, **options)
    assert opserve("run maxpool2d --input in.tif -k 1,12 -o o.tif").status == 0
    assert_identical(tifffile.imread("o.tif"), STACK.max(-1, keepdims=True))
