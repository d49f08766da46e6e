"""A picture in a request's body means what it does in a file."""

import io
import struct

import numpy as np
import pytest
from PIL import Image

import opserve_kernels as ok
from opserve_core.errors import ArgumentError
from opserve_core.operators import OPERATORS
from opserve_core.operators.functions import as_tuple
from opserve_files.bodies import plan_picture

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 24, 3), "uint8")


def saved(picture, kind="PNG", **options):
    picture = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def run(data, route, media_type="image/png", **options):
    plan = plan_picture(data, media_type, OPERATORS[route], options)
    arrays = plan.decode()
    assert {name: (array.shape, array.dtype) for name, array in arrays.items()} == {
        name: (spec.shape, spec.dtype) for name, spec in plan.inputs.items()
    }
    outputs = as_tuple(ok.pipeline()._run_graph(plan.graph, arrays, {}))
    return Image.open(io.BytesIO(plan.encode(dict(zip(plan.graph.outputs, outputs, strict=True)))))


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_colours_orientation_and_profile_are_kept(kind):
    exif = Image.Exif()
    exif[274] = 6
    data = saved(PIXELS, kind, exif=exif, icc_profile=b"a profile")
    result = run(data, "maxpool2d", f"image/{kind.lower()}", kernel_size=2)
    pixels = np.asarray(Image.open(io.BytesIO(data)))
    np.testing.assert_array_equal(result, ok.max_pool2d(pixels, 2, data_format="HWC"))
    assert (result.getexif()[274], result.info["icc_profile"]) == (6, b"a profile")


def test_a_flat_picture_stays_flat():
    result = run(saved(np.full((5, 5), 900, "uint16")), "avgpool2d", kernel_size=3, stride=1, padding=1)
    assert np.unique(result).tolist() == [900]


def test_colours_are_weighed_by_alpha():
    data = saved(np.uint8([[[200, 200, 200, 255], [9, 9, 9, 0]], [[0, 0, 0, 0], [255, 0, 0, 0]]]))
    assert run(data, "avgpool2d", kernel_size=2).getpixel((0, 0)) == (200, 200, 200, 64)
    assert run(data, "maxpool2d", kernel_size=2).getpixel((0, 0)) == (200, 200, 200, 255)
    assert run(data, "avgpool2d", kernel_size=2, nodata=None).getpixel((0, 0)) == (116, 52, 52, 64)


def test_a_mode_keeps_a_palette_and_a_mean_is_of_its_colours():
    picture = Image.fromarray(np.uint8([[0, 1], [1, 1]]))
    picture.putpalette([200, 0, 0, 0, 100, 0])
    assert run(saved(picture), "modepool2d", kernel_size=2).getpixel((0, 0)) == 1
    assert run(saved(picture), "avgpool2d", kernel_size=2).getpixel((0, 0)) == (50, 75, 0)


def huge_jpeg():
    data = saved(PIXELS, "JPEG")
    return data.replace(struct.pack(">BHH", 8, 20, 24), struct.pack(">BHH", 8, 65000, 65000))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "no PNG and no JPEG"),
        (saved(PIXELS)[:-30], "cut short"),
        (saved(PIXELS, "JPEG")[:-30], "cut short"),
        (huge_jpeg(), "claims 65000 x 65000 pixels"),
        (saved(Image.new("CMYK", (4, 4)), "JPEG"), "cannot hold CMYK"),
    ],
    ids=["empty", "cut PNG", "cut JPEG", "false size", "CMYK"],
)
def test_a_bad_picture_is_refused_by_its_header(data, cause):
    with pytest.raises(ArgumentError, match=cause) as refusal:
        plan_picture(data, "image/png", OPERATORS["maxpool2d"], {"kernel_size": 2})
    assert refusal.value.field == "input"


@pytest.mark.parametrize(
    "data",
    [
        saved(PIXELS)[:100] + bytes(100) + saved(PIXELS)[200:],
        saved(PIXELS, "JPEG").replace(struct.pack(">BHH", 8, 20, 24), struct.pack(">BHH", 8, 80, 24)),
    ],
    ids=["damaged PNG", "JPEG with too few rows"],
)
def test_damaged_pixels_are_refused_when_they_are_decoded(data):
    plan = plan_picture(data, "image/png", OPERATORS["maxpool2d"], {"kernel_size": 2})
    with pytest.raises(ArgumentError, match="cannot be read"):
        plan.decode()
