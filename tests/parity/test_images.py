"""Morphology and pyramids, beside the image libraries, on scikit-image's photographs."""

import cv2
import numpy as np
import pytest
import tensorstore
from scipy import ndimage
from skimage import data, measure

pytestmark = pytest.mark.parity

PICTURES = {
    "camera": data.camera,
    "coins in 16 bits": lambda: data.coins().astype("uint16") * 257,
    "astronaut": data.astronaut,
    "chelsea as floats": lambda: data.chelsea().astype("float32") / 255,
    "logo": data.logo,
}


@pytest.fixture(params=PICTURES)
def picture(request):
    return PICTURES[request.param]()


def axes_of(picture):
    return {"data_format": "HWC"[: picture.ndim]}


@pytest.mark.parametrize("kernel", [(3, 3), (4, 4), (1, 9), (15, 15), (51, 20)])
def test_dilation_and_erosion_are_opencvs(ops, picture, kernel):
    padding = [(side // 2, (side - 1) // 2) for side in kernel]  # OpenCV's anchor for an even side
    for ours, theirs in ((ops.max_pool2d, cv2.dilate), (ops.min_pool2d, cv2.erode)):
        want = theirs(picture, np.ones(kernel, np.uint8))
        np.testing.assert_array_equal(ours(picture, kernel, 1, padding, **axes_of(picture)), want, strict=True)


def test_a_mask_is_dilated_and_eroded_as_scipy_does(ops):
    mask, square = data.horse(), np.ones((5, 5), bool)
    np.testing.assert_array_equal(ops.max_pool2d(mask, 5, 1, 2), ndimage.binary_dilation(mask, square), strict=True)
    eroded = ndimage.binary_erosion(mask, square, border_value=1)
    np.testing.assert_array_equal(ops.min_pool2d(mask, 5, 1, 2), eroded, strict=True)


@pytest.mark.parametrize("factor", [2, 3, 16])
@pytest.mark.parametrize("name", [name for name in PICTURES if "floats" not in name])
def test_integer_pyramids_are_tensorstores(ops, name, factor):
    level = PICTURES[name]()
    while min(level.shape[:2]) >= factor:
        want = (
            tensorstore.downsample(tensorstore.array(level), [factor, factor, 1][: level.ndim], "mean").read().result()
        )
        level = ops.avg_pool2d(level, factor, ceil_mode=True, **axes_of(level))
        np.testing.assert_array_equal(level, want, strict=True)


def test_the_other_recipes_in_the_docs(ops):
    grey, weight = data.camera().astype("float32"), np.random.default_rng(0).random((5, 5), "float32")

    def assert_close(got, want):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-3, strict=True)

    assert_close(ops.max_pool2d(grey, 5, 1, 2), ndimage.maximum_filter(grey, 5))
    assert_close(ops.max_pool2d(grey, 3, ceil_mode=True), measure.block_reduce(grey, 3, np.max))
    assert_close(ops.avg_pool2d(grey, 4), cv2.resize(grey, (128, 128), interpolation=cv2.INTER_AREA))
    assert_close(ops.avg_pool2d(grey, 5, 1, 2), cv2.blur(grey, (5, 5), borderType=cv2.BORDER_CONSTANT))
    assert_close(ops.avg_pool2d(grey, 5, 1, 2), ndimage.uniform_filter(grey, 5, mode="constant"))
    for ours, scipys in (("zeros", "constant"), ("reflect", "mirror"), ("replicate", "nearest"), ("circular", "wrap")):
        got = ops.depthwise_conv2d(grey, weight[None, None], padding=2, padding_mode=ours)
        assert_close(got, ndimage.correlate(grey, weight, mode=scipys))
    got = ops.depthwise_conv2d(grey, weight[None, None], padding=2, padding_mode="reflect")
    assert_close(got, cv2.filter2D(grey, -1, weight))
