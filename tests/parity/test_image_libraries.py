"""Morphology and pyramids, beside the image libraries, on scikit-image's photographs."""

import cv2
import numpy as np
import pytest
import tensorstore
from skimage import data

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
