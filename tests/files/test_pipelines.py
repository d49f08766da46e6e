"""Several steps run on a file, and on each file of a folder."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import opserve_files
import opserve_kernels as ok
from harness.server import REPOSITORY
from opserve_client import Client
from tests.compare import assert_identical
from tests.service.cli.conftest import snapshot

STACK = np.random.default_rng(0).integers(90, 110, (5, 80, 90), "uint16")
SPOTS = [[1, 20, 30], [3, 60, 7]]
STACK[tuple(np.transpose(SPOTS))] = 9000
TOP_HAT = REPOSITORY / "examples/top_hat.json"


def top_hat(steps, x):
    return x - steps.max_pool2d(steps.min_pool2d(x, 31, 1, "same"), 31, 1, "same")


def test_the_examples_flatten_a_background_and_find_peaks(opserve, where):
    tifffile.imwrite("in.ome.tif", STACK, metadata={"axes": "ZYX", "PhysicalSizeX": 0.5})
    assert opserve(f"run pipeline --steps {TOP_HAT} --input in.ome.tif -o flat.tif {where}")[::2] == (0, "")
    assert_identical(tifffile.imread("flat.tif"), top_hat(ok, STACK))
    assert 'PhysicalSizeX="0.5"' in tifffile.tiffcomment("flat.tif")
    assert opserve(f"run pipeline --steps {TOP_HAT.with_stem('peaks')} --input flat.tif -o p.tif {where}").status == 0
    assert np.argwhere(tifffile.imread("p.tif")).tolist() == SPOTS


def test_apply_takes_a_client_other_arrays_and_the_commands_flags(opserve, server_url):
    np.save("in", cells := np.int16([[0, 4, -9], [8, 2, 6]]))
    for ops in (ok, client := Client(server_url)):
        opserve_files.apply(
            lambda s, x: s.avg_pool1d(x - cells // 2, 2), Path("in.npy"), "o.npy", ops=ops, nodata=-9, axes=0
        )
        assert np.load("o.npy").tolist() == [[2, 2, 3]]
    client.close()
    with pytest.raises(ok.ArgumentError, match="lose an input"):
        opserve_files.apply(top_hat, "in.npy", "in.npy")


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ("[{", "it is not JSON"),
        ("{}", "a list of steps"),
        ([{"op": "maxpool2d"}], "give it a name"),
        ([{"name": "a", "op": "maxpol2d"}], "did you mean 'maxpool2d'"),
        ([{"name": "a", "op": "maxpool2d", "input": "input"}], "needs kernel_size"),
        ([{"name": "a", "op": "add", "input": "input", "othre": 1}], "did you mean 'other'"),
        ([{"name": "a", "op": "add", "input": "input", "other": "a"}], "steps[0] ('a'): other 'a' is not a tensor"),
        ([{"name": "a", "op": "add", "input": 1, "other": [2]}], "needs a tensor"),
        (
            [{"name": "a", "op": "maxpool2d", "input": "input", "kernel_size": "big"}],
            "steps[0] ('a'): maxpool2d: kernel_size",
        ),
    ],
)
def test_a_wrong_step_is_one_line(opserve, steps, cause):
    tifffile.imwrite("in.tif", STACK)
    Path("steps.json").write_text(steps if isinstance(steps, str) else json.dumps({"steps": steps}), "utf-16")
    before = snapshot()
    status, _, err = opserve("run pipeline --steps steps.json --input in.tif -o o.tif")
    assert (status, err.count("\n"), snapshot()) == (2, 1, before) and cause in err


def test_a_folders_bad_files_are_reported_and_the_rest_are_done(opserve):
    Path("raw").mkdir()
    tifffile.imwrite("raw/a.tif", STACK)
    np.save("raw/small", STACK[0, :1])
    Image.new("RGB", (8, 6)).save("raw/c.JPG")
    for name in ("b.png", "a.tif.aux.xml", "notes.txt", ".hidden.tif"):
        Path("raw", name).write_text("<PAMDataset/>")
    status, out, err = opserve("run maxpool2d -k 2 --input raw -o half")
    assert (status, sorted(os.listdir("half")), len(out.splitlines())) == (2, ["a.tif", "c.png"], 2)
    assert all(part in err for part in ("raw/b.png: it is not", "raw/small.npy: ", "left out: notes.txt", "2 of 4"))
    assert_identical(tifffile.imread("half/a.tif"), ok.max_pool2d(STACK, 2))
    with pytest.raises(ok.ArgumentError, match=r"1 of the folder's files failed:\n.*b\.png"):
        opserve_files.apply(top_hat, "raw", "flat")
    assert_identical(tifffile.imread("flat/a.tif"), top_hat(ok, STACK))
    before = snapshot()
    assert "lose an input" in opserve("run maxpool2d -k 2 --input half -o half").err and snapshot() == before
