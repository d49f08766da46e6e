"""Files as people have them: pictures, stacks and single arrays."""

import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile

import opserve_kernels as ok


def pixels(shape, dtype="uint8"):
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype)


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


@pytest.mark.parametrize(
    ("axes", "shape", "rank", "pooled"),
    [
        ("ZYX", (6, 8, 10), 3, "ZYX"),
        ("ZYX", (6, 8, 10), 2, "YX"),
        ("QYX", (6, 8, 10), 3, "QYX"),
        ("SYX", (3, 8, 10), 2, "YX"),
        ("ZYXS", (6, 8, 10, 3), 3, "ZYX"),
        ("ZYXS", (6, 8, 10, 3), 2, "YX"),
        ("ZCYX", (6, 2, 8, 10), 3, "ZYX"),
        ("TZCYX", (2, 6, 2, 8, 10), 3, "ZYX"),
    ],
)
def test_a_tiff_keeps_its_axes(opserve, axes, shape, rank, pooled):
    want = stack = pixels(shape, "uint16")
    colours = {"photometric": "rgb", "planarconfig": "contig" if axes[-1] == "S" else "separate"} if "S" in axes else {}
    tifffile.imwrite("in.tif", stack, metadata={"axes": axes}, compression="lzw", **colours)
    for axis in map(axes.index, pooled):
        want = np.maximum.reduceat(want, range(0, shape[axis], 2), axis)
    assert opserve(f"run maxpool{rank}d --input in.tif -k 2 -o out.tiff")[::2] == (0, "")
    with tifffile.TiffFile("out.tiff") as written:
        assert written.series[0].axes == axes
        np.testing.assert_array_equal(written.asarray(), want, strict=True)


def test_a_mask_is_black_and_white_in_a_png(opserve):
    np.save("mask", np.eye(4, dtype=bool))
    assert opserve("run maxpool2d --input mask.npy -k 2 -o out.png").status == 0
    assert imagecodecs.imread("out.png").tolist() == [[255, 0], [0, 255]]


def test_an_array_that_looks_like_a_photograph_gets_a_note(opserve):
    np.save("photo", pixels((48, 64, 3)))
    for line in ("run maxpool2d --input photo.npy -k 2 -o o.npy", "shape maxpool2d --input 48,64,3 -k 2"):
        status, _, err = opserve(line)
        assert status == 0 and "48 channels of 64 x 3" in err and "--data-format HWC" in err
        assert opserve(f"{line} --data-format hwc")[::2] == (0, "")
    assert np.load("o.npy").shape == (24, 32, 3)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("maxpool2d --input floats.npy -k 2 -o o.png", "write a .tif or a .npy"),
        ("maxpool2d --input stack.npy -k 2 -o o.png", "one picture"),
        ("maxpool3d --input grey.png -k 2 -o o.png", "use a 2d operator"),
        ("maxpool2d --input broken.png -k 2 -o o.png", "--input broken.png: "),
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
    Path("grey.png").write_bytes(imagecodecs.png_encode(pixels((6, 6))))
    Path("broken.png").write_bytes(Path("grey.png").read_bytes()[:50])
    before = set(Path().iterdir())
    status, _, err = opserve(f"run {line}")
    assert status == 2 and advice in err
    assert set(Path().iterdir()) == before


def test_without_the_extra_it_says_what_to_install(opserve, monkeypatch):
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    np.save("grey", pixels((6, 6)))
    assert '".[images]"' in opserve("run maxpool2d --input grey.npy -k 2 -o o.png").err
