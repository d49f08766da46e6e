"""Medians, modes, footprints, padding modes, missing cells and integer convolution, beside other libraries.

Each call is large enough to get a compiled kernel of its own.
"""

import bottleneck
import cv2
import numpy as np
import pytest
import tensorstore
from scipy import ndimage
from skimage import data, morphology
from skimage.filters import rank

import opserve_kernels as ok

pytestmark = pytest.mark.parity

SCIPY_MODES = {
    "zeros": "constant",
    "symmetric": "reflect",
    "reflect": "mirror",
    "replicate": "nearest",
    "circular": "wrap",
}
LOPSIDED = np.array([[1, 1, 0, 0, 0], [0, 1, 1, 0, 1], [0, 0, 1, 1, 0]], bool)  # mirroring it would show
PHOTO = data.astronaut()[100:171, 180:263]


def noise(shape, dtype, high=None):
    rng = np.random.default_rng(0)
    if np.dtype(dtype).kind == "f":
        return rng.standard_normal(shape).astype(dtype)
    limits = np.iinfo(dtype)
    return rng.integers(0 if high else limits.min, high or limits.max, shape, dtype, endpoint=True)


def pool(name, rank):
    return getattr(ok, f"{name}_pool{rank}d")


def assert_same(got, want):
    np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize(
    ("shape", "dtype", "footprint", "mode"),
    [
        ((67, 83), "uint16", np.ones((7, 7), bool), "symmetric"),
        ((67, 83), "float32", LOPSIDED, "reflect"),
        ((67, 83), "int16", morphology.disk(4), "zeros"),
        ((4, 83), "uint8", np.ones((11, 13), bool), "circular"),  # the padding is wider than the axis
        ((13, 17, 23), "uint16", morphology.ball(2), "replicate"),
        ((13, 17, 23), "float32", np.ones((3, 3, 3), bool), "symmetric"),
        ((2000,), "float64", np.ones(21, bool), "reflect"),
    ],
)
def test_filters_are_scipys(shape, dtype, footprint, mode):
    x = noise(shape, dtype)

    def ours(name):
        return pool(name, x.ndim)(x, footprint.shape, 1, "same", footprint=footprint, padding_mode=mode)

    for name, theirs in (("median", "median"), ("max", "maximum"), ("min", "minimum")):
        assert_same(ours(name), getattr(ndimage, f"{theirs}_filter")(x, footprint=footprint, mode=SCIPY_MODES[mode]))
    means = ndimage.correlate(x.astype(float), footprint.astype(float), mode=SCIPY_MODES[mode]) / footprint.sum()
    if x.dtype.kind == "f":
        np.testing.assert_allclose(ours("avg"), means, rtol=0, atol=1e-6)
    else:
        assert_same(ours("avg"), np.rint(means).astype(dtype))


@pytest.mark.parametrize(("dtype", "side"), [("uint8", 3), ("uint8", 21), ("uint16", 5), ("float32", 5)])
def test_medians_of_a_photograph_are_opencvs(dtype, side):
    x = PHOTO.astype(dtype)
    assert_same(
        ok.median_pool2d(x, side, 1, "same", padding_mode="replicate", data_format="HWC"), cv2.medianBlur(x, side)
    )


@pytest.mark.parametrize("radius", [1, 15])
def test_morphology_by_a_disc_is_opencvs(radius):
    for ours, theirs in ((ok.max_pool2d, cv2.dilate), (ok.min_pool2d, cv2.erode)):
        got = ours(PHOTO, 2 * radius + 1, 1, "same", footprint="disc", data_format="HWC")
        assert_same(got, theirs(PHOTO, morphology.disk(radius)))


@pytest.mark.parametrize(("shape", "disc"), [((67, 83), morphology.disk(3)), ((13, 17, 23), morphology.ball(1))])
@pytest.mark.parametrize(("name", "theirs"), [("mode", rank.modal), ("min", rank.minimum), ("max", rank.maximum)])
def test_missing_cells_are_scikit_images_mask(shape, disc, name, theirs):
    x = noise(shape, "uint8", high=5)
    got = pool(name, x.ndim)(x, disc.shape, 1, "same", footprint="disc", nodata=0)
    assert_same(got, theirs(x, disc, mask=x != 0))


@pytest.mark.parametrize(
    ("name", "dtype", "block"),
    [
        ("mode", "uint64", (2, 2, 2)),
        ("mode", "uint8", (1, 3, 4)),
        ("median", "uint16", (2, 2, 2)),
        ("median", "float32", (1, 3, 4)),
    ],
)
def test_blocks_are_tensorstores(name, dtype, block):
    x = noise((21, 41, 43), dtype, high=5 if name == "mode" else None)
    want = tensorstore.downsample(tensorstore.array(x), block, name).read().result()
    assert_same(pool(name, 3)(x, block, ceil_mode=True), want)


@pytest.mark.parametrize(("axis", "min_count"), [(0, 1), (1, 4)])
def test_rolling_windows_with_gaps_are_bottlenecks(axis, min_count):
    x = noise((40, 13, 11), "float64")
    x[x > 0.3] = np.nan
    window, gaps = (7, 1, [(6, 0)]), {"nodata": np.nan, "min_count": min_count, "axes": axis}
    assert_same(ok.max_pool1d(x, *window, **gaps), bottleneck.move_max(x, 7, min_count, axis))
    means = ok.avg_pool1d(x, *window, count_include_pad=False, **gaps)
    np.testing.assert_allclose(means, bottleneck.move_mean(x, 7, min_count, axis), rtol=0, atol=1e-12, strict=True)
    # Of two middles, Bottleneck takes the mean.
    is_odd = bottleneck.move_sum(np.isfinite(x).astype(float), 7, 1, axis) % 2 == 1
    assert_same(ok.median_pool1d(x, *window, **gaps)[is_odd], bottleneck.move_median(x, 7, min_count, axis)[is_odd])


@pytest.mark.parametrize(
    ("dtype", "mode", "border"),
    [
        ("uint8", "reflect", cv2.BORDER_REFLECT_101),
        ("uint16", "symmetric", cv2.BORDER_REFLECT),
        ("int16", "zeros", cv2.BORDER_CONSTANT),
    ],
)
def test_convolution_of_integers_is_opencvs(dtype, mode, border):
    x = noise((41, 53, 3), dtype)
    # Quarters sum exactly, and give ties. These weights also pass both ends of the type.
    weight = np.array([[-3, 1, -2], [2, 7, -1], [0, -2, 2]], np.float32) / 4
    got = ok.depthwise_conv2d(x, np.tile(weight, (3, 1, 1, 1)), padding="same", padding_mode=mode, data_format="HWC")
    assert_same(got, cv2.filter2D(x, -1, weight, borderType=border))
