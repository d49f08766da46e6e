import collections
from pathlib import Path

import numpy as np
import pytest
import tensorstore
import zarr

from opserve.cli.pyramid import levels

OmeImage = pytest.importorskip("ome_zarr_models.v05").Image


@pytest.fixture(autouse=True)
def small_boxes(monkeypatch):
    monkeypatch.setattr(levels, "CHUNK_SIDES", {2: 8, 3: 8})
    monkeypatch.setattr(levels, "LEAST_BOX_BYTES", 1024)


def cells(shape, dtype="uint16"):
    return np.random.default_rng(0).integers(0, 5, shape).astype(dtype)


def read_pyramid(path):
    """The levels as TensorStore reads them, and the metadata, once they have been validated."""
    group = zarr.open_group(path, mode="r")
    OmeImage.from_zarr(group)
    (pyramid,) = group.attrs["ome"]["multiscales"]
    stores = [f"file://{Path(path, level['path']).absolute()}/" for level in pyramid["datasets"]]
    return [tensorstore.open({"driver": "zarr3", "kvstore": at}).result().read().result() for at in stores], pyramid


def check_levels(found, first, steps, method):
    wanted = [first]
    for step in steps:
        wanted.append(tensorstore.downsample(tensorstore.array(wanted[-1]), step, method).read().result())
    for level, want in zip(found, wanted, strict=True):
        np.testing.assert_array_equal(level, want, strict=True)


@pytest.mark.parametrize(
    ("method", "dtype", "names", "shape", "chunks", "ome_names", "level_count"),
    [
        ("mean", "uint16", "zyx", (19, 33, 21), (8, 8, 8), "zyx", 4),
        ("mode", "int64", "zyx", (11, 13, 17), (1, 13, 17), "zyx", 3),
        ("median", "float32", "yxc", (37, 29, 3), (5, 16, 2), "cyx", 3),
        ("max", "bool", "cztxy", (2, 5, 3, 9, 10), (1, 3, 2, 9, 4), "tczyx", 2),
        ("min", "int8", "tyx", (3, 1, 35), (3, 1, 7), "tyx", 4),
    ],
)
def test_levels_equal_tensorstores_from_one_reading(
    opserve, monkeypatch, method, dtype, names, shape, chunks, ome_names, level_count
):
    data = cells(shape, dtype)
    zarr.create_array("in.zarr", data=data, chunks=chunks, dimension_names=list(names))
    reads, get = collections.Counter(), zarr.storage.LocalStore.get

    def counted_get(store, key, *arguments, **options):
        reads[key] += key.startswith("c/")
        return get(store, key, *arguments, **options)

    monkeypatch.setattr(zarr.storage.LocalStore, "get", counted_get)
    assert opserve(f"pyramid --input in.zarr -o out.ome.zarr --method {method}").status == 0
    assert max(reads.values()) == 1

    found, pyramid = read_pyramid("out.ome.zarr")
    assert [axis["name"] for axis in pyramid["axes"]] == list(ome_names)
    steps = [[2 if name in "zyx" else 1 for name in ome_names]] * (level_count - 1)
    check_levels(found, data.transpose([names.index(name) for name in ome_names]), steps, method)


def test_missing_cells_are_left_out_at_every_level(opserve):
    np.save("in.npy", np.array([[[-9], [4], [-9], [-9]], [[2], [-9], [-9], [-9]]], ">i2"))
    assert opserve("pyramid --input in.npy -o out.zarr --nodata -9 --levels 3 --data-format HWC").status == 0
    assert [level.tolist() for level in read_pyramid("out.zarr")[0][1:]] == [[[[3, -9]]], [[[3]]]]


@pytest.mark.parametrize(
    ("shape", "chunk"), [((10**5,) * 3, (128,) * 3), ((10**5, 2048, 2048), (1, 2048, 2048)), ((10**5,) * 3, (1,) * 3)]
)
def test_boxes_stay_small_at_any_size(monkeypatch, shape, chunk):
    monkeypatch.undo()
    assert np.prod(levels.cuts_for(shape, [0, 1, 2], chunk, 2).box) * 2 <= levels.MOST_BOX_BYTES
