"""A picture keeps its look, or the user is told why it cannot."""

import re
import struct
import sys
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import rasterio
import tifffile
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, PngImagePlugin

import opserve_files
import opserve_kernels as ok
from tests.compare import assert_identical


def pixels(shape, dtype="uint8"):
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype)


PALETTE = pixels((3, 256)).astype("uint16") * 257
GREEN = np.outer([0, 1, 0], np.arange(256) * 257).astype("uint16")
TIFFS = {
    "palette": (pixels((6, 8)), {"colormap": PALETTE}),
    "palette stack": (pixels((5, 6, 8)), {"colormap": PALETTE}),
    "lookup table": (pixels((6, 8)), {"colormap": GREEN, "imagej": True}),
    "cmyk": (pixels((6, 8, 4)), {"photometric": "separated"}),
    "lab": (pixels((6, 8, 3)), {"photometric": "cielab"}),
    "white as 0": (pixels((6, 8), "uint16"), {"photometric": "miniswhite"}),
    "fax": (pixels((6, 8)) > 99, {"photometric": "miniswhite"}),
    "turned": (pixels((6, 8)), {"extratags": [(274, "H", 1, 6)]}),
    "bands": (pixels((6, 8, 4)), {"photometric": "minisblack", "planarconfig": "contig"}),
    "planes": (pixels((3, 6, 8)), {"photometric": "minisblack", "planarconfig": "separate"}),
    "grey with alpha": (pixels((6, 8, 2)), {"photometric": "minisblack", "extrasamples": [2]}),
    "premultiplied": (pixels((6, 8, 4)), {"photometric": "rgb", "extrasamples": [1]}),
    "infrared": (pixels((6, 8, 5)), {"photometric": "rgb", "extrasamples": [0, 2], "planarconfig": "contig"}),
    "rgb as channels": (pixels((6, 8, 3)), {"photometric": "rgb", "metadata": {"axes": "YXC"}}),
}


def save_tiff(kind, name="in.tif"):
    cells, options = TIFFS[kind]
    tifffile.imwrite(name, cells, **options)
    return cells


def look_of(name):
    with tifffile.TiffFile(name) as tiff:
        page = tiff.pages.first
        tags = page.photometric, page.extrasamples, page.shape, page.tags.valueof("Orientation")
        return *tags, np.asarray(page.colormap).tolist(), tiff.asarray().tolist()


def save_png(bits, colour_type, rows, **chunks):
    """Eight pixels wide."""
    header = struct.pack(">IIBB3x", 8, len(rows), bits, colour_type)
    chunks = {"IHDR": header, **chunks, "IDAT": zlib.compress(b"".join(b"\0" + row for row in rows)), "IEND": b""}
    with Path("in.png").open("wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        for kind, content in chunks.items():
            file.write(len(content).to_bytes(4) + (chunk := kind.encode() + content) + zlib.crc32(chunk).to_bytes(4))


@pytest.mark.parametrize("kind", TIFFS)
def test_a_tiff_pooled_with_k1_looks_the_same(opserve, kind):
    save_tiff(kind)
    assert opserve("run maxpool2d --input in.tif -k 1 -o out.tif")[::2] == (0, "")
    assert look_of("out.tif") == look_of("in.tif")


def test_a_data_format_leaves_the_colours(opserve):
    save_tiff("cmyk")
    assert opserve("run avgpool2d --input in.tif -k 1 --data-format HWC -o out.tif")[::2] == (0, "")
    assert look_of("out.tif") == look_of("in.tif")


def test_a_jpeg_in_a_tiff_is_rgb_once_it_is_decoded(opserve):
    tifffile.imwrite("in.tif", pixels((16, 16, 3)), compression="jpeg")
    assert opserve("run maxpool2d --input in.tif -k 1 -o out.tif")[::2] == (0, "")
    (was, *rest_was), (now, *rest_now) = look_of("in.tif"), look_of("out.tif")
    assert (was.name, now.name, rest_now) == ("YCBCR", "RGB", rest_was)


def test_a_palette_with_alpha_becomes_rgba(opserve):
    cells = pixels((6, 8, 2))
    tifffile.imwrite("in.tif", cells, extrasamples=[2], extratags=[(320, "H", 768, PALETTE.ravel())])
    with tifffile.TiffFile("in.tif", mode="r+b") as tiff:
        tiff.pages.first.tags["PhotometricInterpretation"].overwrite(tifffile.PHOTOMETRIC.PALETTE)
    assert opserve("run maxpool2d --input in.tif -k 1 -o o.png")[::2] == (0, "")
    np.testing.assert_array_equal(
        imagecodecs.imread("o.png"), np.dstack([PALETTE.T[cells[..., 0]] >> 8, cells[..., 1]])
    )


@pytest.mark.parametrize("flags", ["", "--data-format HW"])
def test_a_mean_is_of_a_palettes_colours_and_of_a_lookup_tables_values(opserve, flags):
    line = f"run avgpool2d --input in.tif -k 2 -o out.tif {flags}"
    colours = (PALETTE.T >> 8).astype("uint8")[save_tiff("palette")]
    assert opserve(line)[::2] == (0, "")
    photometric, *_, cells = look_of("out.tif")
    assert (photometric.name, cells) == ("RGB", ok.avg_pool2d(colours, 2, data_format="HWC").tolist())

    values = save_tiff("lookup table")
    assert opserve(line)[::2] == (0, "")
    assert look_of("out.tif")[-2:] == (GREEN.tolist(), ok.avg_pool2d(values, 2).tolist())


@pytest.mark.parametrize(
    ("kind", "output", "dropped", "converted"),
    [
        ("palette", "o.png", "palette, but looks the same", lambda cells: (PALETTE.T >> 8)[cells]),
        ("white as 0", "o.png", "white as 0, but looks the same", lambda cells: 65535 - cells),
        ("fax", "o.png", "white as 0, but looks the same", lambda cells: np.where(cells, 0, 255)),
        ("planes", "o.png", "bands, which become RGB", lambda cells: cells.transpose(1, 2, 0)),
        ("palette", "o.npy", "palette", np.asarray),
        ("cmyk", "o.npy", "CMYK colours", np.asarray),
        ("turned", "o.npy", "orientation", np.asarray),
    ],
)
def test_a_note_names_what_the_output_does_not_keep(opserve, kind, output, dropped, converted):
    want = converted(save_tiff(kind))
    status, _, err = opserve(f"run maxpool2d --input in.tif -k 1 -o {output}")
    assert (status, err) == (0, f"note: {output} does not keep the input's {dropped}.\n")
    np.testing.assert_array_equal((imagecodecs.imread if "png" in output else np.load)(output), want)


@pytest.mark.parametrize(
    ("bits", "colour_type", "row", "chunks", "want"),
    [
        (1, 0, b"\x0f", {}, [0] * 4 + [255] * 4),
        (1, 3, b"\x0f", {"PLTE": bytes(range(6)), "tRNS": b"\x09"}, [[0, 1, 2, 9]] * 4 + [[3, 4, 5, 255]] * 4),
        (16, 0, b"\1\0\1\1" * 4, {"tRNS": b"\1\0"}, [[256, 0], [257, 65535]] * 4),
    ],
)
def test_a_png_pooled_with_k1_looks_the_same(opserve, bits, colour_type, row, chunks, want):
    save_png(bits, colour_type, [row], **chunks)
    for output in ("o.png", "o.tif"):
        assert opserve(f"run maxpool2d --input in.png -k 1 -o {output}")[::2] == (0, "")
        assert imagecodecs.imread(output).tolist() == [want]
    assert look_of("o.tif")[1] == ((tifffile.EXTRASAMPLE.UNASSALPHA,) if chunks else ())


def test_an_orientation_passes_between_png_and_tiff(opserve):
    turned = b"MM\0*" + struct.pack(">IHHHIH2xI", 8, 1, 274, 3, 1, 6, 0)
    save_png(8, 0, [bytes(range(8))], eXIf=turned)
    assert opserve("run maxpool2d --input in.png -k 1 -o o.png")[::2] == (0, "")
    assert opserve("run maxpool2d --input o.png -k 1 -o o.tif")[::2] == (0, "")
    assert look_of("o.tif")[3:] == (6, None, [list(range(8))])
    save_png(8, 0, [bytes(range(8))], eXIf=turned[:12])
    assert "does not keep the input's damaged Exif" in opserve("run maxpool2d --input in.png -k 1 -o o.png").err


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("shape", [(9, 8), (9, 8, 2), (9, 8, 3), (9, 8, 4)])
def test_a_png_says_what_its_axes_are(opserve, shape, dtype):
    picture = pixels(shape, dtype)
    Path("in.PNG").write_bytes(imagecodecs.png_encode(picture))
    want = ok.min_pool2d(picture, 2, data_format="HWC"[: len(shape)])
    for name, read in {"o.png": imagecodecs.imread, "o.tif": tifffile.imread, "o.npy": np.load}.items():
        status, out, err = opserve(f"run minpool2d --input in.PNG -k 2 -o {name}")
        assert (status, err, "indices" in out) == (0, "", False)
        np.testing.assert_array_equal(read(name), want, strict=True)
        assert opserve(f"verify minpool2d --input in.PNG -k 2 --output {name}").status == 0


def test_a_mask_is_black_and_white_in_a_png(opserve):
    np.save("mask", np.eye(4, dtype=bool))
    assert opserve("run maxpool2d --input mask.npy -k 2 -o out.png").status == 0
    assert imagecodecs.imread("out.png").tolist() == [[255, 0], [0, 255]]


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("maxpool2d --input floats.npy -k 2 -o o.png", "write a .tif or a .npy"),
        ("maxpool2d --input stack.npy -k 2 -o o.png", "one picture"),
        ("maxpool3d --input grey.png -k 2 -o o.png", "use a 2d operator"),
        ("maxpool2d --input cmyk.tif -k 2 -o o.png", "cannot hold CMYK colours; write a .tif"),
        ("maxpool2d --input bands.tif -k 2 -o o.png", "for transparency; write a .tif"),
        ("avgpool2d --input lab.tif -k 2 -o o.tif", "save it as RGB"),
        ("maxpool2d --input broken.png -k 2 -o o.png", "--input broken.png: it is cut short"),
        (
            "depthwise_conv2d_backward --grad-output floats.npy --input floats.npy --weight w.npy -o o.npy",
            "write a .npz",
        ),
    ],
)
def test_what_a_file_cannot_hold_is_refused_and_nothing_is_written(opserve, line, advice):
    np.save("floats", np.ones((6, 6)))
    np.save("w", np.ones((1, 1, 1, 1)))
    np.save("stack", pixels((7, 6, 6)))
    for name in ("cmyk", "bands", "lab"):
        save_tiff(name, f"{name}.tif")
    Path("grey.png").write_bytes(imagecodecs.png_encode(pixels((6, 6))))
    Path("broken.png").write_bytes(Path("grey.png").read_bytes()[:50])
    before = set(Path().iterdir())
    status, _, err = opserve(f"run {line}")
    assert status == 2 and advice in err
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize("operator", ["modepool2d", "medianpool2d"])
def test_a_mode_or_median_keeps_indices_and_palette(opserve, operator):
    colours = [[200, 0, 0], [0, 8, 0], [0, 0, 7], [200, 0, 0]]
    save_png(2, 3, [b"\x1f" * 2, b"\x6c" * 2], PLTE=np.uint8(colours).tobytes(), tRNS=b"\xff\5")
    assert opserve(f"run {operator} --input in.png -k 2 -o o.png")[::2] == (0, "")
    assert imagecodecs.imread("o.png").tolist() == [[[0, 8, 0, 5], [200, 0, 0, 255]] * 2]
    assert opserve(f"verify {operator} --input in.png -k 2 --output o.png").status == 0
    assert "does not keep the input's transparency" in opserve(f"run {operator} --input o.png -k 1 -o o.tif").err
    *_, palette, cells = look_of("o.tif")
    assert (cells, (np.transpose(palette)[:4] >> 8).tolist()) == ([[1, 3] * 2], colours)
    assert "use a mode" in opserve("run avgpool2d --input o.tif -k 1 --nodata 0 -o mean.tif").err


def test_axes_overrule_a_pictures_own_and_integers_are_convolved(opserve):
    picture = pixels((6, 8, 3))
    imagecodecs.imwrite("in.png", picture)
    np.save("in", picture)
    for name in ("in.png", "in.npy"):
        assert opserve(f"run maxpool1d --input {name} -k 2 --axes -3 -o o.png")[::2] == (0, "")
        np.testing.assert_array_equal(imagecodecs.imread("o.png"), picture.reshape(3, 2, 8, 3).max(1))
    np.save("w", np.full((3, 1, 1, 1), 2, np.float32))
    assert opserve("run depthwise_conv2d --input in.png --weight w.npy -o o.png")[::2] == (0, "")
    np.testing.assert_array_equal(imagecodecs.imread("o.png"), np.minimum(2 * picture.astype(int), 255))
    assert opserve("verify depthwise_conv2d --input in.png --weight w.npy --output o.png").status == 0


@pytest.mark.parametrize(
    ("footprint", "nodata"),
    [
        ("disc", "nan"),
        ("'0,1,0; 1,1,1; 0,1,0'", "-9999"),
        ("'0 1 0;1 1 1;0 1 0;'", "-inf"),
        ("[[0,1,0],[1,1,1],[0,1,0]]", "-.5"),
        ("f.npy", "NaN"),
        ("f.png", "-3.4e38"),
        ("f.csv", "0"),
    ],
)
def test_a_footprint_and_nodata_as_people_type_them(opserve, where, footprint, nodata):
    np.save("f", cross := np.uint8([[0, 1, 0], [1, 1, 1], [0, 1, 0]]))
    Path("f.csv").write_text("0;1;0\r\n1;1;1\r\n0;1;0\r\n\r\n", "utf-8-sig", newline="")
    imagecodecs.imwrite("f.png", 255 * cross)
    np.save("x", np.float32([[99, 1, 99], [2, float(nodata), 4], [99, 5, 99]]))
    flags = f"avgpool2d --input x.npy -k 3 --footprint {footprint} --nodata {nodata} --min-count 4"
    assert opserve(f"run {flags} -o y.npy {where}")[::2] == (0, "")
    assert np.load("y.npy").tolist() == [[3]]
    assert "footprint: 5 of 9 cells" in opserve(f"shape {flags}").out


@pytest.mark.parametrize(("bits", "dtype", "shape"), [(4, "uint8", (5, 7)), (12, "uint16", (5, 7, 3))])
def test_white_stays_white_with_few_bits(opserve, bits, dtype, shape):
    cells = pixels(shape, dtype) % 2**bits
    cells[0, 0] = 2**bits - 1
    tifffile.imwrite("in.tif", cells, bitspersample=bits)
    with rasterio.open(
        "packed.tif", "w", "GTiff", 7, 5, cells[0, 0].size, dtype=dtype, nbits=bits, compress="lzw"
    ) as file:
        file.write(cells.reshape(5, 7, -1).transpose(2, 0, 1))
    for name in ("in.tif", "packed.tif"):
        assert opserve(f"run maxpool2d --input {name} -k 1 -o out.tif")[::2] == (0, "")
        with tifffile.TiffFile(name) as was, tifffile.TiffFile("out.tif") as now:
            assert (now.pages[0].bitspersample, now.pages[0].compression) == (bits, was.pages[0].compression)
            np.testing.assert_array_equal(now.asarray(), cells)
    assert opserve("run maxpool2d --input in.tif -k 1 -o out.png").status == 0
    assert (imagecodecs.imread("out.png")[0, 0] == np.iinfo(dtype).max).all()


def test_the_mean_of_black_and_white_is_grey(opserve):
    Image.fromarray(np.array([[0, 1], [1, 1]], bool)).save("in.tif", compression="group4")
    for name, grey in (("o.tif", 0.75), ("o.png", 191)):
        assert opserve(f"run avgpool2d --input in.tif -k 2 -o {name}")[::2] == (0, "")
        assert imagecodecs.imread(name).tolist() == [[grey]]


def test_an_array_that_may_have_its_channels_last_is_refused_or_gets_a_note(opserve):
    for shape, status in (((48, 64, 3), 2), ((48, 64, 2), 0)):
        np.save("photo", pixels(shape))
        for line in ("run maxpool2d --input photo.npy -k 2 -o o.npy", "shape maxpool2d --input photo.npy -k 2"):
            outcome = opserve(line)
            assert outcome.status == status and re.search('--data-format "?HWC', outcome.err)
            assert opserve(f"{line} --data-format hwc")[::2] == (0, "")
        assert np.load("o.npy").shape == (24, 32, shape[2])


def test_without_the_extra_it_says_what_to_install(opserve, monkeypatch):
    monkeypatch.setitem(sys.modules, "tifffile", None)
    np.save("grey", pixels((6, 6)))
    assert '".[images]"' in opserve("run maxpool2d --input grey.npy -k 2 -o o.tif").err


@pytest.mark.parametrize("name", ["in.png", "in.tif"])
def test_a_flat_picture_stays_flat_and_keeps_what_it_says(opserve, name):
    text = PngImagePlugin.PngInfo()
    text.add_text("Author", "Ada")
    Image.fromarray(np.full((5, 6), 900, "uint16")).save(name, pnginfo=text, artist="Ada", description="slide 7")
    assert opserve(f"run avgpool2d --input {name} -k 3 -s 1 -p 1 -o o{name}")[::2] == (0, "")
    with Image.open(f"o{name}") as now:
        assert np.unique(now).tolist() == [900]
        assert (
            now.text == {"Author": "Ada"} if "png" in name else (now.tag_v2[315], now.tag_v2[270]) == ("Ada", "slide 7")
        )


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(["LA", "RGBA"]), st.integers(1, 4), st.integers(0, 99), st.sampled_from(["png", "tif"]))
def test_a_mean_with_alpha_is_as_pillow_reduces(opserve, mode, size, seed, suffix):
    cells = np.random.default_rng(seed).integers(0, 256, (12, 12, len(mode)), "uint8")
    cells[..., -1] = np.random.default_rng(seed).choice([0, 255], (12, 12))
    Image.fromarray(cells).save(f"in.{suffix}")
    opserve_files.apply(lambda steps, x: steps.avg_pool2d(x, size), f"in.{suffix}", f"out.{suffix}")
    with Image.open(f"out.{suffix}") as now:  # Pillow rounds colours after it has multiplied them by alpha.
        got, want = (
            np.asarray(each.convert(mode[:-1] + "a"), int) for each in (now, Image.fromarray(cells).reduce(size))
        )
    np.testing.assert_allclose(got, want, atol=2)


def test_alpha_comes_through_a_median_a_convolution_and_arithmetic(opserve, where):
    cells = np.zeros((40, 60, 4), "uint8")
    cells[:, :30] = 200, 100, 50, 255
    imagecodecs.imwrite("in.png", cells)
    np.save("w", np.full((4, 1, 3, 3), 1 / 9))
    assert opserve(f"run medianpool2d --input in.png -k 3 -s 1 -p same -o o.png {where}")[::2] == (0, "")
    np.testing.assert_array_equal(imagecodecs.imread("o.png"), cells)
    assert opserve(f"run depthwise_conv2d --input in.png --weight w.npy -p same -o o.png {where}")[::2] == (0, "")
    assert imagecodecs.imread("o.png")[5, 28:31].tolist() == [[200, 100, 50, 255], [200, 100, 50, 170], [0] * 4]
    opserve_files.apply(lambda steps, x: x - steps.min_pool2d(x - 7, 1), "in.png", "o.png")
    assert imagecodecs.imread("o.png")[5, 29:31].tolist() == [[7, 7, 7, 255], [0] * 4]


def test_a_profile_and_gamma_are_kept_and_a_jpeg_opens(opserve, caplog):
    profile, chunks = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", (50_000).to_bytes(4))
    picture = Image.fromarray(pixels((12, 8, 3)))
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
        ("in.png", {"pnginfo": text, "exif": exif_of({315: "Ada"}), "dpi": (96, 96)}, "text; Exif"),
        ("in.jpg", {"comment": "slide 7", "xmp": b"<x/>"}, "XMP; comment"),
        ("in.tif", {"tiffinfo": {65000: "a private tag"}}, "tags 65000"),
        ("in.tif", {"resolution_unit": 1, "x_resolution": 1, "y_resolution": 2}, "pixels' aspect ratio"),
        ("map.png", {}, "side file map.pgw"),
    ]:
        picture.save(name, **options)
        err = opserve(f"run maxpool2d --input {name} -k 2 -o o.tif").err
        assert err == f"note: o.tif does not keep the input's {dropped}.\n"


def test_a_scan_with_holes_keeps_its_resolution(opserve):
    Image.fromarray(np.uint8([[8, 0], [4, 0]])).save("in.png", dpi=(300, 300))
    assert opserve("run avgpool2d --input in.png -k 2 --nodata 0 -o o.tif")[::2] == (0, "")
    with Image.open("o.tif") as now:
        assert (now.getpixel((0, 0)), round(now.info["dpi"][0]), now.tag_v2[42113]) == (6, 150, "0")


def test_a_standard_deviation_leaves_out_transparent_pixels_and_has_no_alpha(opserve):
    imagecodecs.imwrite("in.png", np.uint8([[[10, 255], [20, 255], [99, 0]]]))
    assert opserve("run stdpool2d --input in.png -k 1,3 -o o.tif")[::2] == (0, "")
    _, extra_samples, *_, cells = look_of("o.tif")
    assert (extra_samples, cells[0][0][0]) == ((tifffile.EXTRASAMPLE.UNSPECIFIED,), 5)
