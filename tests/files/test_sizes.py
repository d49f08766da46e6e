"""Time and memory follow the job, whatever the strips, chunks or shards, and a false header is refused."""

import collections
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr

import opserve_kernels as ok
from opserve_core.pieces import sizing
from tests.compare import assert_identical

VOLUME = np.random.default_rng(0).integers(0, 99, (40, 100, 120), "uint16")


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(sizing, "PIECE_BYTES", 100_000)
    monkeypatch.setattr(sizing, "BYTES_PER_CALL", 1)


@pytest.mark.parametrize(("chunks", "most"), [(VOLUME.shape, 1), ((1, 100, 120), 4), ((40, 4, 4), 4)])
@pytest.mark.parametrize("line", ["run maxpool3d -k 9 -s 1 -p 4 -o o.npy", "pyramid -o o.zarr --levels 2"])
def test_a_chunk_is_not_decoded_many_times_over(opserve, monkeypatch, chunks, most, line):
    zarr.create_array("in.zarr", data=VOLUME, chunks=chunks)
    reads, get = collections.Counter(), zarr.storage.LocalStore.get

    def counted_get(store, key, *arguments, **options):
        reads[key] += key.startswith("c/")
        return get(store, key, *arguments, **options)

    monkeypatch.setattr(zarr.storage.LocalStore, "get", counted_get)
    assert opserve(f"{line} --input in.zarr")[::2] == (0, "")
    assert max(reads.values()) <= most
    if "npy" in line:
        assert_identical(np.load("o.npy"), ok.max_pool3d(VOLUME, 9, 1, 4))


def test_one_strip_is_decoded_once(opserve, monkeypatch):
    tifffile.imwrite("in.tif", plane := VOLUME.reshape(800, 600), compression="zlib", rowsperstrip=800)
    decoded, decode = [], tifffile.TIFF.DECOMPRESSORS[8]
    monkeypatch.setitem(tifffile.TIFF.DECOMPRESSORS._codecs, 8, lambda *a, **k: decoded.append(1) or decode(*a, **k))
    assert opserve("run maxpool2d -k 3 -s 1 --input in.tif -o o.npy")[::2] == (0, "")
    assert len(decoded) == 1
    assert_identical(np.load("o.npy"), ok.max_pool2d(plane, 3, 1))


def test_chunks_and_shards_are_kept_unless_they_are_tiny(opserve):
    compressors = zarr.codecs.GzipCodec(level=1)
    zarr.create_array("sharded.zarr", data=VOLUME, chunks=(10, 25, 30), shards=(20, 50, 60), compressors=compressors)
    zarr.create_array("tiny.zarr", shape=(600, 8), dtype="uint8", chunks=(1, 8))
    tifffile.imwrite("rows.tif", VOLUME[:8].reshape(800, 120), compression="zlib", rowsperstrip=1)
    for name in ("sharded.zarr", "tiny.zarr", "rows.tif"):
        assert opserve(f"run maxpool2d -k 1 --no-return-indices --input {name} -o {name}.zarr").status == 0
        assert zarr.open_array(f"{name}.zarr").nchunks <= 256
    kept = zarr.open_array("sharded.zarr.zarr")
    assert (kept.chunks, kept.shards, kept.compressors) == ((10, 25, 30), (20, 50, 60), (compressors,))
    assert_identical(kept[...], VOLUME)


@pytest.mark.parametrize("tags", [[], [(42113, "s", 0, "0")]])
def test_a_tiff_that_lists_too_few_strips_is_refused(opserve, tags):
    tifffile.imwrite("in.tif", VOLUME[0], compression="zlib", rowsperstrip=10, metadata=None, extratags=tags)
    with tifffile.TiffFile("in.tif", mode="r+b") as tiff:
        tiff.pages.first.tags["ImageLength"].overwrite(1000)
    assert "fewer strips" in opserve("run maxpool2d -k 2 --input in.tif -o o.tif").err
    assert not Path("o.tif").exists()


def test_a_chunk_past_the_limit_is_refused(opserve):
    zarr.create_array("in.zarr", shape=(10**6, 10**6), chunks=(10**6, 10**6), dtype="uint8")
    assert "the most is" in opserve("run maxpool2d -k 2 --input in.zarr -o o.npy").err
