"""`opserve run` on arrays that it reads and writes piece by piece."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest
import zarr

import opserve_kernels
from tests.compare import assert_identical
from tests.service.cli.conftest import snapshot

VOLUME = np.random.default_rng(0).integers(0, 99, (30, 40, 50)).astype("uint16")
PEAKS = opserve_kernels.max_pool3d(VOLUME, 3, 1, 1)
FILTER = "run maxpool3d -k 3 -s 1 -p 1"


def save_zarr(name, array=VOLUME, **options):
    zarr.create_array(name, data=array, chunks=(8, 16, 16), **options)


@pytest.mark.parametrize("source", ["x.npy", "fortran.npy", "x.zarr/", "old.zarr", "group.zarr:a/0", "group.zarr/a/0"])
def test_any_source_streams_into_one_array(opserve, where, source):
    np.save("x", VOLUME)
    np.save("fortran", np.asfortranarray(VOLUME.astype(">u2")))
    save_zarr("x.zarr")
    save_zarr("old.zarr", zarr_format=2)
    zarr.create_group("group.zarr").create_array("a/0", data=VOLUME)
    assert opserve(f"{FILTER} --input {source} -o y.npy {where}") == (0, "y.npy  uint16  [30, 40, 50]\n", "")
    assert_identical(np.load("y.npy"), PEAKS)


def test_a_zarr_output_is_an_array_for_one_result_and_a_group_for_several(opserve, where):
    volume = VOLUME[:16, :20, :32]
    peaks, indices = opserve_kernels.max_pool3d(volume, 3, 1, 1, return_indices=True)
    save_zarr("x.zarr", volume)
    assert opserve(f"{FILTER} --input x.zarr -o y.zarr {where}").out.split()[::5] == ["y.zarr:output", "y.zarr:indices"]
    group = zarr.open_group("y.zarr")
    assert_identical(group["output"][...], peaks)
    assert_identical(group["indices"][...], indices)
    unpool = "run maxunpool3d --input y.zarr:output --indices y.zarr --output-size 16x20x32 -o y.zarr --overwrite"
    assert opserve(f"{unpool} {where}").out.startswith("y.zarr  uint16")
    array = zarr.open_array("y.zarr")
    assert_identical(array[...], opserve_kernels.max_unpool3d(peaks, indices, output_size=volume.shape))
    assert array.chunks == (8, 16, 16)
    assert sorted(os.listdir()) == ["x.zarr", "y.zarr"]
    assert opserve("verify maxpool3d --input x.zarr -k 1 --output x.zarr").status == 0
    assert "[8, 10, 16]" in opserve("shape avgpool3d --input x.zarr -k 2").out


def test_an_output_may_replace_its_own_input_with_overwrite(opserve, where):
    np.save("x", VOLUME)
    assert opserve(f"{FILTER} --input x.npy -o x.npy {where} --overwrite").status == 0
    assert_identical(np.load("x.npy"), PEAKS)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--input damaged.zarr -o y.zarr", "--input damaged.zarr: "),
        ("--input y.zarr:absent -o y.zarr", "no array 'absent'"),
        ("--input notes.zarr -o y.zarr", "--input notes.zarr: "),
    ],
)
def test_a_failed_run_changes_no_file(opserve, where, flags, cause):
    save_zarr("y.zarr")
    save_zarr("damaged.zarr")
    Path("damaged.zarr/c/3/2/3").write_bytes(b"not a chunk")
    Path("notes.zarr").mkdir()
    before = snapshot()
    status, _, err = opserve(f"{FILTER} {flags} {where}")
    assert (status, err.count("\n")) == (2, 1)
    assert cause in err
    assert snapshot() == before


def test_a_disk_that_fills_up_under_zarr_leaves_nothing_behind(opserve, monkeypatch):
    async def fill_disk(store, key, value, write=zarr.storage.LocalStore.set):
        if key == "c/0/0/0":
            raise OSError(28, "No space left on device")
        await write(store, key, value)

    save_zarr("x.zarr")
    monkeypatch.setattr(zarr.storage.LocalStore, "set", fill_disk)
    status, _, err = opserve("run avgpool3d -k 1 --input x.zarr -o y.zarr")
    assert (status, err) == (2, "opserve: --output y.zarr: No space left on device\n")
    assert_identical(zarr.open_array("x.zarr")[...], VOLUME)  # meanwhile, any stray writes would land
    assert os.listdir() == ["x.zarr"]


def test_a_pipe_and_a_file_from_python_2_are_read(opserve):
    np.save("x", VOLUME)
    saved = Path("x.npy").read_bytes()
    Path("old.npy").write_bytes(saved.replace(b"(30, 40, 50), }   ", b"(30L, 40L, 50L), }"))
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_bytes, args=[saved], daemon=True).start()
    for source in ("pipe", "old.npy"):
        assert opserve(f"{FILTER} --input {source} -o y.npy")[::2] == (0, "")
        assert_identical(np.load("y.npy"), PEAKS)
