"""What a file says of its cells is in the result too, by the word of the tools that people read it with."""

from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
import xarray as xr
import zarr
from ome_zarr_models import open_ome_zarr
from ome_zarr_models.v05 import Image as Image05
from PIL import Image, ImageCms, PngImagePlugin
from rasterio import Affine

import opserve_kernels as ok
from opserve_core.pieces import sizing
from tests.compare import assert_identical
from tests.service.cli.conftest import snapshot

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

STACK = np.random.default_rng(0).integers(0, 60_000, (4, 2, 8, 12), "uint16")  # ZCYX
HOLED = np.float32([[1, -9999, -9999, -9999], [3, 5, -9999, -9999]])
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
    sizes = [(pixels[f"PhysicalSize{letter}"], pixels[f"PhysicalSize{letter}Unit"]) for letter in "ZYX"]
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
        assert opserve(f"run maxpool2d --input in.ome.tif -k 2 -o g.zarr/half {where}")[::2] == (0, "")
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
    assert "place on the map" in opserve("pyramid --input in.tif --levels 2 -o p.ome.zarr").err
    Image05.from_zarr(zarr.open_group("p.ome.zarr", mode="r"))
    assert opserve("run avgpool2d --input p.ome.zarr -k 2 -o half.zarr")[::2] == (0, "")
    assert ome_zarr_says("half.zarr")[1:3] == ([1, 40, 60], [0, -(4e6 - 20), 5e5 + 30])
    half = zarr.open_group("half.zarr")
    assert half.attrs["ome"]["multiscales"][0]["coordinateTransformations"] == [{"type": "scale", "scale": [1, -1, 1]}]
    assert half["0"][0].tolist() == [[3, -9999]]


def test_gdal_unpacks_the_values_that_xarray_packed(opserve):
    packing = {"dtype": "int16", "scale_factor": 0.5, "add_offset": 3.0, "_FillValue": -1}
    rain = xr.Dataset({"rain": (("y", "x"), [[4.0, 6], [np.nan, 8]])}, {"y": [9.0, 7], "x": [1.0, 3]})
    rain.to_zarr("in.zarr", encoding={"rain": packing})
    assert opserve("run avgpool2d --input in.zarr -k 2 -o o.tif").status == 0
    with rasterio.open("o.tif") as now:
        assert (now.read(1) * now.scales + now.offsets).tolist() == [[6]]


def test_a_picture_is_known_by_its_content(opserve):
    tifffile.imwrite("in.ome.btf", STACK, bigtiff=True, byteorder=">", metadata={"axes": "ZCYX"})
    Image.new("L", (8, 6)).save("download.png", "JPEG")
    assert "[4, 2, 4, 6]" in opserve("run maxpool2d --input in.ome.btf:0 -k 2 -o o.tif").out
    assert "[3, 4]" in opserve("run maxpool2d --input download.png -k 2 -o o.png").out


def test_a_maps_alpha_band_gets_a_note_and_is_kept(opserve):
    cells = np.uint8([[[8, 0], [4, 0]], [[255, 0], [255, 0]]])
    with rasterio.open(
        "in.tif", "w", "GTiff", 2, 2, 2, "EPSG:32633", Affine.scale(2, -2), "uint8", alpha="YES"
    ) as file:
        file.write(cells)
    assert "cells that it hides count as data" in opserve("run avgpool2d --input in.tif -k 1 -o same.tif").err
    assert opserve("run avgpool2d --input in.tif -k 2 --nodata 0 -o half.tif")[::2] == (0, "")
    with rasterio.open("same.tif") as same, rasterio.open("half.tif") as half:
        assert (same.read().tolist(), same.read_masks(1).tolist()) == (cells.tolist(), cells[1].tolist())
        assert half.read().ravel().tolist() == [6, 255]


def test_a_datasets_attributes_are_named_when_the_result_leaves_its_group(opserve):
    xr.Dataset({"rain": (("y", "x"), HOLED)}, attrs={"title": "Rain"}).to_zarr("in.zarr")
    line = "run avgpool2d --input in.zarr -k 1 -o"
    assert opserve(f"{line} o.zarr/rain").err == "note: o.zarr/rain does not keep the input's group attributes.\n"
    assert opserve(f"{line} in.zarr/same")[::2] == (0, "")


def test_a_tiff_with_a_resolution_but_no_x_opens(opserve):
    tifffile.imwrite("in.tif", HOLED, resolution=(300, 300), metadata={"axes": "QQ"})
    status, _, err = opserve("run maxpool2d --input in.tif -k 1 -o o.npy")
    assert (status, err) == (0, "note: o.npy does not keep the input's resolution.\n")


def test_damaged_metadata_gets_a_note(opserve):
    tifffile.imwrite("in.tif", HOLED, extratags=[(42112, "s", 0, "<GDALMetadata")])
    status, _, err = opserve("run maxpool2d --input in.tif -k 1 -o o.tif")
    assert status == 0 and "damaged metadata" in err


def test_a_missing_value_counts_as_data_only_by_request_or_with_a_note(opserve):
    save_map(Affine.scale(2, -2))
    assert opserve("run minpool2d --input in.tif -k 2 --nodata none -o out.tif")[::2] == (0, "")
    assert tifffile.imread("out.tif").max() == -9999
    assert "they count as data" in opserve("run adaptive_avgpool2d --input in.tif --output-size 1 -o out.tif").err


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


def test_a_profile_and_gamma_are_kept_and_a_jpeg_opens(opserve, caplog):
    profile, chunks = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", (50_000).to_bytes(4))
    picture = Image.fromarray(STACK[:3, 0].T.astype("uint8"))
    picture.getexif()[274] = 6
    for name in ("in.png", "in.JPG"):
        picture.save(name, icc_profile=profile, pnginfo=chunks, exif=picture.getexif())
        assert opserve(f"run maxpool2d --input {name} -k 2 -o {name}.png")[::2] == (0, "")
        with Image.open(name) as was, Image.open(f"{name}.png") as now:
            assert_identical(np.asarray(now), ok.max_pool2d(np.asarray(was), 2, data_format="HWC"))
            assert (now.info["icc_profile"], now.info.get("gamma"), now.getexif()[274]) == (
                profile,
                was.info.get("gamma"),
                6,
            )
    assert opserve("run maxpool2d --input in.png -k 2 -o o.tif").err == "note: o.tif does not keep the input's gamma.\n"
    with Image.open("o.tif") as now:
        assert now.info["icc_profile"] == profile and not caplog.records


def exif_of(tags):
    exif = Image.Exif()
    exif.update(tags)
    return exif


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {"dpi": (300, 600)}) for name in ("in.png", "in.jpg", "in.tif")),
        ("in.jpg", {"exif": exif_of({282: 300, 283: 600, 296: 2})}),
    ],
)
def test_a_resolution_follows_the_stride(opserve, name, options):
    Image.new("RGB", (8, 6)).save(name, **options)
    for output in ("o.png", "o.tif"):
        assert opserve(f"run avgpool2d --input {name} -k 3,2 -o {output}")[::2] == (0, "")
        with Image.open(output) as now:
            assert tuple(map(float, now.info["dpi"])) == pytest.approx((150, 200), abs=0.02)
    assert "cell sizes" in opserve(f"run avgpool2d --input {name} -k 2 -o o.npy").err


def test_a_note_names_what_a_picture_says_beside_its_cells(opserve):
    picture, text = Image.new("L", (8, 6)), PngImagePlugin.PngInfo()
    text.add_text("Author", "Ada")
    Path("map.pgw").write_text("2\n0\n0\n-2\n5\n5\n")
    for name, options, dropped in [
        ("in.png", {"pnginfo": text, "exif": exif_of({315: "Ada"}), "dpi": (96, 96)}, "Exif; text"),
        ("in.jpg", {"comment": "slide 7", "xmp": b"<x/>"}, "XMP; comment"),
        ("in.tif", {"description": "slide 7", "artist": "Ada"}, "tags ImageDescription, Artist"),
        ("in.tif", {"resolution_unit": 1, "x_resolution": 1, "y_resolution": 2}, "pixels' aspect ratio"),
        ("map.png", {}, "side file map.pgw"),
    ]:
        picture.save(name, **options)
        err = opserve(f"run maxpool2d --input {name} -k 2 -o o.tif").err
        assert err == f"note: o.tif does not keep the input's {dropped}.\n"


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
    assert "lose its other series" in opserve(f"{line} in.ome.tif:1 -o in.ome.tif").err


@pytest.mark.parametrize(
    ("dtype", "shown", "flags", "nodata"),
    [("float32", (0, 8), "", np.nan), ("uint16", (0, 8), "", 65535), ("uint8", (0, 255), "--nodata 7", 7)],
)
def test_cells_that_a_mask_hides_are_missing(opserve, where, dtype, shown, flags, nodata):
    cells = np.tile(np.array([[shown[0], 99, 99, 99], [shown[1], 99, 99, 99]], dtype), (2, 64, 64))
    with rasterio.open("in.tif", "w", "GTiff", 256, 128, 2, "EPSG:32633", Affine.scale(2, -2), dtype) as file:
        file.write(cells)
        file.write_mask(cells[0] != 99)
        file.build_overviews([2])
    line = f"run avgpool2d --input in.tif -k 2 -o o.tif {where}"
    status, _, err = opserve(line)
    assert status == 0 and ("unless --nodata marks them" in err) == bool(flags)
    assert opserve(f"{line} {flags}").err == "note: o.tif does not keep the input's overviews.\n"
    assert opserve(f"pyramid --input in.tif --levels 2 -o p.zarr {flags}").status == 0
    with rasterio.open("o.tif") as now:
        for result in (now.read(), zarr.open_array("p.zarr/1")[...]):
            np.testing.assert_array_equal(result, np.tile([round(sum(shown) / 2), nodata], (2, 64, 64)))
        np.testing.assert_equal(now.nodata, nodata)
    assert "hidden cells count as data" in opserve(f"{line} --nodata none").err
    assert tifffile.imread("o.tif")[0, 1].tolist() == [99, 99]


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
