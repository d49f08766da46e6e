"""These tests compare Gaussians with SciPy's, and standard deviations with NumPy's and xarray's."""

import numpy as np
import pytest
import xarray
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage
from skimage import data, morphology

pytestmark = pytest.mark.parity

SCIPY_MODES = {
    "symmetric": "reflect",
    "reflect": "mirror",
    "replicate": "nearest",
    "circular": "wrap",
    "zeros": "constant",
}
PHOTO = data.astronaut()[100:190, 180:311]
GREY = PHOTO[..., 1].copy()


@pytest.mark.parametrize("mode", SCIPY_MODES)
@pytest.mark.parametrize(("sigma", "truncate"), [(1, 4), ((0.3, 7), 2.5), ((0, 2), 4), (120, 4), (0.1, 4)])
def test_a_gaussian_is_scipys(ops, mode, sigma, truncate):
    fields = {"truncate": truncate, "padding_mode": mode, "data_format": "HWC"}
    want = ndimage.gaussian_filter(PHOTO / 1, sigma, mode=SCIPY_MODES[mode], truncate=truncate, axes=(0, 1))
    np.testing.assert_allclose(ops.gaussian2d(PHOTO / 1, sigma, **fields), want, rtol=1e-13, strict=True)
    np.testing.assert_allclose(ops.gaussian2d(PHOTO, sigma, **fields), want, rtol=0, atol=0.5002)


@pytest.mark.parametrize("axes", [(0,), (3,), (0, 2), (1, 3), (0, 1, 3), (1, 2, 3)], ids=str)
@pytest.mark.parametrize("order", "CF")
def test_a_gaussian_along_any_axes_is_scipys(ops, axes, order):
    x, sigmas = np.random.default_rng(0).random((9, 12, 3, 70), np.float32).copy(order), (0.6, 2, 1.3)[: len(axes)]
    got = getattr(ops, f"gaussian{len(axes)}d")(x, sigmas, axes=axes)
    np.testing.assert_allclose(got, ndimage.gaussian_filter(x, sigmas, axes=axes), rtol=2e-6, strict=True)


@pytest.mark.parametrize("mode", SCIPY_MODES)
def test_a_gaussian_with_holes_is_scipys_cells_over_scipys_weights(ops, mode):
    counts = (GREY > 60) & (np.arange(GREY.shape[1]) > 20)
    sums, weights = (ndimage.gaussian_filter(each / 1, 2, mode=SCIPY_MODES[mode]) for each in (GREY * counts, counts))
    want = np.divide(sums, weights, out=np.full(sums.shape, -9999.0), where=weights > 0)
    x = np.where(counts, GREY, np.float32(-9999))
    for holes, is_hole in (("fill", False), ("keep", ~counts)):
        got = ops.gaussian2d(x, 2, padding_mode=mode, nodata=-9999, holes=holes)
        np.testing.assert_allclose(got, np.where(is_hole, -9999, want), rtol=2e-6)


@pytest.mark.parametrize("x", [GREY, GREY * np.uint16(257), GREY / np.float32(4) + 4000], ids=lambda x: x.dtype.name)
@pytest.mark.parametrize("footprint", [None, "disc"])
def test_a_standard_deviation_is_numpys(ops, x, footprint):
    windows = sliding_window_view(np.pad(x.astype(float), 3, "symmetric"), (7, 7))
    want = windows[..., morphology.disk(3) >= bool(footprint)].std(-1, ddof=1)
    got = ops.std_pool2d(x, 7, 1, "same", padding_mode="symmetric", footprint=footprint, ddof=1)
    np.testing.assert_allclose(got, want.astype("float32"), rtol=3e-7, strict=True)


@pytest.mark.parametrize("axis", [0, 1])
def test_rolling_and_coarsened_deviations_are_xarrays(ops, axis):
    x = np.where(GREY > 200, np.nan, GREY / 8 + 270)[:90, :130]
    labelled, dimension, fields = xarray.DataArray(x), f"dim_{axis}", {"nodata": np.nan, "axes": axis}
    with xarray.set_options(use_bottleneck=False):  # Its running sums would drift.
        rolling = labelled.rolling({dimension: 10}, min_periods=3).std()
    np.testing.assert_allclose(ops.std_pool1d(x, 10, 1, [(9, 0)], min_count=3, **fields), rolling, rtol=1e-11)
    np.testing.assert_allclose(ops.std_pool1d(x, 10, **fields), labelled.coarsen({dimension: 10}).std(), rtol=1e-11)
