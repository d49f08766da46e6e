"""An array that means more than its values is refused at every entrance. One that does not is taken."""

import dask.array as da
import numpy as np
import pint
import pytest
import xarray

import opserve_kernels as ok
from opserve_client import Client, InvalidArgumentError, nn
from opserve_client.dask import lazy
from opserve_kernels.testing import assert_correct

X = np.float32([[1, -999], [3, 5]])
MASKED, MEAN = np.ma.masked_equal(X, -999), [[-247.5]]
MASKED_ONLY_IN_CHUNKS = da.from_array(X, 1).map_blocks(np.ma.masked_equal, -999, meta=X)


class Sparse:
    """Has what SciPy's and PyData's sparse arrays have in common."""

    nnz, shape, dtype = 0, X.shape, X.dtype


@pytest.fixture(scope="module")
def client(server_url):
    with Client(server_url) as client:
        yield client


def in_a_pipeline(client, x):
    pipeline = client.pipeline()
    return pipeline.run(pipeline.avg_pool2d(x, 2))


ENTRANCES = {
    "function": lambda client, x: ok.avg_pool2d(x, 2),
    "client": lambda client, x: client.avg_pool2d(x, 2),
    "client, in pieces": lambda client, x: client.avg_pool2d(x, 2, out=np.empty((1, 1), "float32")),
    "pipeline": in_a_pipeline,
    "layer": lambda client, x: nn.AvgPool2d(2, ops=client)(x),
    "lazy": lambda client, x: lazy(ok).avg_pool2d(x, 2).compute(),
    "oracle": lambda client, x: (
        assert_correct("avgpool2d", {"output": np.float32(MEAN)}, input=x, kernel_size=2) or MEAN
    ),
}
each_entrance = pytest.mark.parametrize("mean_of", ENTRANCES.values(), ids=ENTRANCES)


def assert_refused(field, cause, function, *args, **kwargs):
    with pytest.raises((ok.ArgumentError, InvalidArgumentError), match=f"{field}(_0)? {cause}") as refusal:
        function(*args, **kwargs)
    assert refusal.value.field in (field, f"{field}_0")  # a pipeline numbers its tensors


@each_entrance
def test_what_would_lose_its_meaning_is_refused(client, mean_of):
    chunked, metres = da.from_array(MASKED, 1), pint.Quantity(X, "m")
    in_xarray = xarray.DataArray(MASKED_ONLY_IN_CHUNKS)
    for x in (
        MASKED,
        list(MASKED),
        [[1.0, np.ma.masked], [3.0, 5.0]],
        chunked,
        list(chunked),
        MASKED_ONLY_IN_CHUNKS,
        in_xarray,
    ):
        assert_refused("input", r"is masked.*\.filled", mean_of, client, x)
    for x in (metres, list(metres), xarray.DataArray(metres)):
        assert_refused("input", "has a unit", mean_of, client, x)
    assert_refused("input", "is sparse", mean_of, client, Sparse())


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")  # of np.matrix
@each_entrance
def test_what_is_only_its_values_is_taken(client, mean_of, tmp_path):
    np.save(tmp_path / "x.npy", X)
    labelled = xarray.DataArray(X, attrs={"units": "m", "mask": X > 0})
    table = labelled.to_pandas().set_axis(["mask", "unit"], axis=1)
    mapped, hiding_nothing = np.load(tmp_path / "x.npy", "r"), np.ma.masked_equal(X, 0)
    for x in (mapped, hiding_nothing, np.matrix(X), list(X), labelled, labelled.chunk(1), table, da.from_array(X, 1)):
        np.testing.assert_array_equal(mean_of(client, x), MEAN, err_msg=str(type(x)))


def test_every_tensor_of_a_call_is_checked(client):
    indices, plan = np.arange(4).reshape(2, 2), ok.max_pool2d.plan(X, 1, return_indices=True)
    masked_indices, layer = np.ma.masked_equal(indices, 1), nn.DepthwiseConv2d(1, 1, 2, ops=client)
    for ops in (ok, client):
        assert_refused("weight", "is masked", ops.depthwise_conv2d, X, MASKED[None, None])
        assert_refused("indices", "is masked", ops.max_unpool2d, X, masked_indices, 1)
        assert_refused("out", "is masked", ops.max_pool2d, X, 1, out=MASKED.copy())
        assert_refused("indices", "is masked", ops.max_pool2d, X, 1, return_indices=True, indices=masked_indices)
    assert_refused("input", "is masked", plan, MASKED)
    assert_refused("out", "is masked", plan, X, out=MASKED.copy())
    assert_refused("output", "is masked", assert_correct, "maxpool2d", {"output": MASKED}, input=X, kernel_size=1)
    layer.weight = MASKED[None, None]
    assert_refused("weight", "is masked", layer, X)


def test_the_sdk_raises_its_own_error_for_a_chunk(client):
    for name in ("client", "client, in pieces", "pipeline", "lazy"):
        with pytest.raises(InvalidArgumentError, match="is masked"):
            ENTRANCES[name](client, MASKED_ONLY_IN_CHUNKS)
