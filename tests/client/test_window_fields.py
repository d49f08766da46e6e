"""Footprints, missing cells, axes and integer images, by each way that the SDK has."""

import dask.array
import ml_dtypes
import numpy as np
import pytest

import opserve_kernels as ok
from opserve_client import Client, InvalidArgumentError, nn
from opserve_client.dask import lazy
from tests.compare import assert_identical

VOLUME = np.random.default_rng(0).integers(0, 9, (5, 2, 6, 7)).astype("uint8")
CELLS = np.random.default_rng(1).random((3, 3, 3)) < 0.6


@pytest.mark.parametrize("encoding", ["msgpack", "json"])
def test_nodata_travels_whatever_its_value_and_type(server_url, encoding):
    values = [np.nan, np.float32("inf"), np.array(-np.inf), np.float32(0.1), ml_dtypes.bfloat16("nan"), np.int16(-9)]
    with Client(server_url, encoding=encoding) as ops:
        for nodata in [*values, np.True_]:
            x = np.array([nodata, 0, nodata, nodata], "float32" if type(nodata) is float else nodata.dtype)
            assert_identical(ops.median_pool1d(x, 2, nodata=nodata, min_count=np.int64(1)), x[1:3])


@pytest.mark.parametrize("form", [np.asarray, np.ndarray.tolist, list, np.float32, dask.array.asarray])
def test_a_footprint_may_be_any_array(ops, form):
    want = ok.mode_pool3d(VOLUME, 3, 1, footprint=CELLS, axes=(0, 2, 3))
    assert_identical(ops.mode_pool3d(VOLUME, 3, 1, footprint=form(CELLS), axes=np.array([0, 2, 3])), want)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("footprint", np.ma.array(CELLS, mask=CELLS)),
        ("footprint", CELLS * 256),
        ("footprint", CELLS * np.nan),
        ("footprint", [[1, 0], [1]]),
        ("nodata", np.ma.masked),
        ("nodata", np.nan),
        ("nodata", [0]),
    ],
)
def test_a_bad_value_is_refused_by_its_name(ops, field, value):
    with pytest.raises(InvalidArgumentError, match=field) as refusal:
        ops.median_pool3d(VOLUME, 3, axes=(0, 2, 3), **{field: value})
    assert refusal.value.field == field


def test_every_way_of_calling_takes_the_fields(ops):
    x = np.where(VOLUME, VOLUME, np.nan)
    fields = {"axes": (0, -1), "footprint": CELLS[0], "padding_mode": "symmetric", "nodata": np.nan, "min_count": 4}
    want, steps = ok.median_pool2d(x, 3, 1, 1, **fields), ops.pipeline()
    assert_identical(ops.median_pool2d(x, 3, 1, 1, **fields), want)
    assert_identical(steps.run(steps.median_pool2d(x, 3, 1, 1, **fields)), want)
    chunks = lazy(ops).median_pool2d(dask.array.from_array(x, 4), 3, 1, 1, **fields)
    assert_identical(chunks.compute(scheduler="sync"), want)
    assert_identical(ops.median_pool2d(x, 3, 1, 1, **fields, out=np.empty_like(want)), want)
    assert ops.shape.median_pool2d(x, 3, 1, 1, **fields) == (want.shape, "float64")


def test_a_layer_convolves_an_integer_image(ops):
    layer = nn.DepthwiseConv1d(1, 1, 2, padding=[[1, 0]], bias=False, padding_mode="symmetric", ops=ops)
    layer.weight[...] = 0.75
    assert_identical(layer(np.array([[1, 5, 255, 255]], "uint8")), np.array([[2, 4, 195, 255]], "uint8"))
