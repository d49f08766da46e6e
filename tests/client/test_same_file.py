"""A target that is an input's own file, or another target's, is refused whatever handle it comes by."""

import mmap
import sys

import dask.array as da
import h5py
import numpy as np
import pytest
import xarray
import zarr
from numpy.lib.stride_tricks import as_strided

import opserve_kernels as ok
from opserve_client import Client
from opserve_core.arrays import mapped_files

X = np.random.default_rng(0).integers(0, 99, (6, 8), "int32")
POOLED = ok.max_pool2d(X, 3, 1, 1)


@pytest.fixture(scope="module")
def client(server_url):
    with Client(server_url) as client:
        yield client


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["function", "plan", "client"])
def pool(request, client):
    def pool(x, **targets):
        window = {"kernel_size": 3, "stride": 1, "padding": 1}
        if "indices" in targets:
            window |= {"return_indices": True, "indices_dtype": "int32"}
        if request.param == "plan":
            return ok.max_pool2d.plan(x, **window)(x, **targets)
        return (ok if request.param == "function" else client).max_pool2d(x, **window, **targets)

    return pool


@pytest.mark.parametrize("is_linux", [True, False])
def test_two_maps_of_one_file(pool, tmp_path, monkeypatch, is_linux):
    if not is_linux:
        monkeypatch.setattr(mapped_files, "_MAPS", tmp_path / "absent")
    np.save("x.npy", X)
    (tmp_path / "hard.npy").hardlink_to("x.npy")
    (tmp_path / "soft.npy").symlink_to("x.npy")
    for name in ("x.npy", "hard.npy", "soft.npy"):
        for view in (np.asanyarray, np.asarray, np.flipud, as_strided, lambda x: np.asarray(memoryview(x))):
            for mode in ("r", "c"):
                with pytest.raises(ValueError, match="out overlaps input"):
                    pool(view(np.load("x.npy", mode)), out=view(np.load(name, "r+")))
        with pytest.raises(ValueError, match="indices overlaps output"):
            pool(X, out=np.load("x.npy", "r+"), indices=np.load(name, "r+"))
    np.testing.assert_array_equal(pool(np.load("x.npy", "r"), out=np.load("x.npy", "c")), POOLED)  # a private copy
    np.testing.assert_array_equal(np.load("x.npy"), X)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's list of maps")
def test_maps_that_do_not_name_their_file(pool):
    def bare(half):
        with open("x", "r+b") as file:
            return np.ndarray(X.shape, X.dtype, mmap.mmap(file.fileno(), 0), half * X.nbytes)

    def foreign(half):  # as PyTorch's tensors come
        return np.from_dlpack(np.memmap("x", X.dtype, "r+", half * X.nbytes, X.shape))

    np.stack([X, X]).tofile("x")
    for source, target in ((bare, bare), (bare, foreign), (foreign, bare)):
        with pytest.raises(ValueError, match="out overlaps input"):
            pool(source(0), out=target(0))
        np.testing.assert_array_equal(pool(source(0), out=target(1)), POOLED)
    np.testing.assert_array_equal(pool(bare(0), out=np.from_dlpack(X.copy())), POOLED)


@pytest.mark.parametrize("start", [4, 1 << 17])  # a map begins on a page, and its array may not
def test_separate_parts_of_one_file(pool, start):
    def part(offset, shape=X.shape):
        return np.memmap("x", X.dtype, "r+", start + offset, shape)

    np.zeros(1 << 18, "uint8").tofile("x")
    part(0)[...] = X
    np.testing.assert_array_equal(pool(part(0), out=part(X.nbytes)), POOLED)
    with pytest.raises(ValueError, match="out overlaps input"):
        pool(part(0), out=part(X.nbytes - X.itemsize))
    part(0, (6, 8, 2))[..., 0] = X
    np.testing.assert_array_equal(pool(part(0, (6, 8, 2))[..., 0], out=part(0, (6, 8, 2))[..., 1]), POOLED)


def in_zarr(folder):
    group = zarr.open_group("a.zarr", mode="w")
    group["x"], group["y"] = X, X
    (folder / "link.zarr").symlink_to("a.zarr")
    again = [zarr.open_array(path) for path in ("a.zarr/x", folder / "link.zarr/x", f"file://{folder}/a.zarr/x")]
    logged = zarr.open_array(zarr.storage.LoggingStore(group.store, "ERROR"), path="x")
    return zarr.open_group("a.zarr", mode="r")["x"], [*again, logged], group["y"]


def in_zarrs_memory(folder):
    group = zarr.open_group(zarr.storage.MemoryStore(), mode="w")
    group["x"] = X
    return group["x"], [group["x"]], zarr.array(X, path="x")


def in_hdf5(folder):
    file = h5py.File("a.h5", "w")
    file["x"] = file["y"] = X
    file["hard"], file["soft"] = file["x"], h5py.SoftLink("/x")
    (folder / "link.h5").hardlink_to("a.h5")
    return file["x"], [file["x"], file["hard"], file["soft"], h5py.File("link.h5", "r+")["x"]], file["y"]


def shown(file, name, path, source):
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    layout[...] = h5py.VirtualSource(path, source, X.shape)
    return file.create_virtual_dataset(name, layout)


def through_another_hdf5_file(folder):
    x, _, _ = in_hdf5(folder)
    (folder / "views").mkdir()
    file = h5py.File("views/b.h5", "w")
    file["link"] = h5py.ExternalLink(folder / "a.h5", "x")
    virtual = shown(file, "x", "../a.h5", "x")
    return virtual, [x, file["link"], shown(file, "again", ".", "x")], shown(file, "y", "../a.h5", "y")


@pytest.mark.parametrize("store", [in_zarr, in_zarrs_memory, in_hdf5, through_another_hdf5_file])
def test_two_handles_of_one_stored_array(client, store, tmp_path):
    x, handles, neighbour = store(tmp_path)
    chunked = da.from_array(x, 4)
    for source in (x, chunked, chunked[::-1] + 1, da.from_array(x, 4, inline_array=True), xarray.DataArray(chunked)):
        for handle in handles:
            with pytest.raises(ValueError, match="out overlaps input"):
                client.max_pool2d(source, 3, 1, 1, out=handle)
    with pytest.raises(ValueError, match="indices overlaps output"):
        client.max_pool2d(X, 3, 1, 1, return_indices=True, out=handles[0], indices=handles[-1])
    for source in (x, chunked):
        np.testing.assert_array_equal(client.max_pool2d(source, 3, 1, 1, out=neighbour), POOLED)
    np.testing.assert_array_equal(x, X)


def test_a_file_that_xarray_has_opened(client):
    xarray.Dataset({"x": (("row", "column"), X)}).to_zarr("a.zarr", consolidated=False)
    for chunks in (None, {}):
        source = xarray.open_zarr("a.zarr", chunks=chunks, consolidated=False)["x"]
        with pytest.raises(ValueError, match="out overlaps input"):
            client.max_pool2d(source, 3, 1, 1, out=zarr.open_array("a.zarr/x"))
    np.save("x.npy", X)
    with pytest.raises(ValueError, match="out overlaps input"):
        client.max_pool2d(xarray.DataArray(np.load("x.npy", "r")), 3, 1, 1, out=np.load("x.npy", "r+"))
