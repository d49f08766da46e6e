import contextlib
import io
import itertools
import os
import pickle
import pty
import re
import socket
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from harness.server import OPSERVE, environment, running_server
from opserve_client import Client
from opserve_core.operators import OPERATORS
from opserve_files import formats
from opserve_files.addresses import Address
from opserve_files.errors import FileError
from tests.compare import assert_identical

X = np.array([[[1, 9, 2, 3], [4, 5, 8, 7], [6, 0, 3, 2], [1, 2, 4, 11]]], np.float32)
POOLED, INDICES = [[[9, 8], [6, 11]]], [[[1, 6], [8, 15]]]
POOL = "run maxpool2d --input x.npy -k 2 -o out.npz"


def example_in_help(opserve, verb, name):
    return re.search(r"Example:\n +opserve (.*)", opserve(f"{verb} {name} --help").out)[1]


@pytest.mark.parametrize("name", OPERATORS)
def test_every_operator_runs_the_examples_in_its_help(opserve, server_url, name):
    operator = OPERATORS[name]
    example = operator.example
    for field in example.keys() & operator.tensors:
        example[field] = np.array(example[field]["data"], example[field]["dtype"]).reshape(example[field]["shape"])
        np.save(field, example[field])
    with Client(server_url) as client:
        extra = {"return_indices": True} if "indices" in operator.results else {}
        answer = getattr(client, operator.function_name)(**example, **extra)
    want = dict(zip(operator.results, answer if isinstance(answer, tuple) else [answer], strict=True))

    for where in ("", f"--url {server_url}"):
        assert opserve(f"{example_in_help(opserve, 'run', name)} {where}").status == 0
        with np.load("results.npz") as got:
            assert got.files == list(want)
            for result, array in want.items():
                assert_identical(got[result], array)
        os.remove("results.npz")

    shapes = opserve(example_in_help(opserve, "shape", name)).out
    verify = example_in_help(opserve, "verify", name).rsplit(" ", 2)[0]
    for result, array in want.items():
        assert re.search(rf"^{result} +{array.dtype} +{re.escape(str(list(array.shape)))}", shapes, re.M)
        check = f"{verify} --{result.replace('_', '-')} mine.npy"
        np.save("mine", array)
        assert opserve(check).status == 0
        for at in (0, -1):
            wrong = array.copy()
            wrong.flat[at] += 1
            np.save("mine", wrong)
            status, report, _ = opserve(check)
            place = [length - 1 if at else 0 for length in array.shape]
            assert status == 1
            assert f"1 of {array.size} elements" in report
            assert f"{result}{place} is" in report
            assert len(report.splitlines()) > 2


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("dtype", [">f4", ">f2", ">i2", "u1", ml_dtypes.bfloat16])
def test_any_byte_order_and_memory_order(opserve, server_url, dtype, remote):
    np.save("x", np.asfortranarray(X.astype(dtype)))
    assert opserve(POOL + (f" --url {server_url}" if remote else "")).status == 0
    with np.load("out.npz") as got:
        assert got["output"].view(np.dtype(dtype).newbyteorder("=")).tolist() == POOLED
        assert got["output"].flags.c_contiguous
        assert got["indices"].tolist() == INDICES
    assert opserve("verify maxpool2d --input x.npy -k 2 --output out.npz --indices out.npz").status == 0


def test_one_commands_results_feed_the_next(opserve):
    np.save("x", X)
    opserve("run MaxPool2d --input x.npy --kernel_size 2x2 --indices-dtype int32 -o p.npz")
    assert (
        opserve("run max_unpool2d --input p.npz:output --indices p.npz --output-size 4,4 -o p.npz --overwrite").status
        == 0
    )
    assert np.load("p.npz")["output"].tolist() == [[[0, 9, 0, 0], [0, 0, 8, 0], [6, 0, 0, 0], [0, 0, 0, 11]]]


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (POOL.replace("x.npy", "absent.npy"), "--input absent.npy: No such file"),
        (POOL.replace("x.npy", "'two\nlines.npy'"), r"two\nlines.npy"),
        (POOL.replace("x.npy", "."), "need a folder too"),
        (POOL.replace("x.npy", "objects.npy"), "pickled"),
        (POOL.replace("x.npy", "objects.npz"), "pickled"),
        (POOL.replace("x.npy", "pickle.npy"), "pickles are refused"),
        (POOL.replace("x.npy", "empty.npy"), "not a .npy"),
        (POOL.replace("x.npy", "cut.npy"), "--input cut.npy"),
        (POOL.replace("x.npy", "cut.npz"), "--input cut.npz"),
        (POOL.replace("x.npy", "two.npz"), "pick one of a, b"),
        (POOL.replace("x.npy", "complex.npy"), "dtype complex64"),
        (POOL.replace("out.npz", "x.txt"), "end the name with .npz"),
        (POOL.replace("out.npz", "absent/out.npz"), "No such file"),
        (POOL.replace("-k 2", ""), "--kernel-size"),
        (POOL.replace("maxpool2d", "maxpol2d"), "did you mean 'maxpool2d'"),
        (f"{POOL} --strid 2", "--stride"),
        (f"{POOL} -s two", "stride takes integers, not 'two'"),
        (f"{POOL} -s 1.5", "stride takes integers"),
        (f"{POOL} -p 2", "more than half of kernel_size"),
        (f"{POOL} --device cuda:99", "cuda:99"),
        (f"{POOL} --device cuda:99 --url URL", "cuda:99"),
        (f"{POOL} --url ftp://127.0.0.1", "must look like"),
        ("run maxunpool2d --input x.npy --indices far.npy -k 2 -o out.npz", "1000"),
        ("run maxunpool2d --input x.npy --indices far.npy --output-size 9000000x9000000 -o out.npz", "memory"),
        ("run maxunpool2d --input x.npy --indices far.npy --output-size 9e9x9e9 -o out.npz", "memory"),
        ("shape maxpool2d --input 1,4,four -k 2", "give a shape"),
        ("shape maxpool2d --input 1,4,4 -k 2 --dtype flaot32", "did you mean 'float32'"),
        ("verify maxpool2d --input x.npy -k 2", "--output or --indices"),
        ("verify maxpool2d --input x.npy -k 2 --output x.npy --tolerance 1", "bit for bit"),
        ("rnu", "'run'"),
    ],
)
def test_an_error_is_one_line_and_changes_no_file(opserve, server_url, line, cause):
    np.save("x", X)
    np.save("far", np.full(X.shape, 1000))
    np.save("complex", X.astype(np.complex64))
    np.save("objects", np.array([Trap()]))
    np.savez("objects", np.array([Trap()]))
    np.savez("two", a=X, b=X)
    Path("pickle.npy").write_bytes(pickle.dumps(Trap()))
    Path("empty.npy").touch()
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-5])
    Path("cut.npz").write_bytes(Path("two.npz").read_bytes()[:-50])
    Path("out.npz").write_text("earlier results")
    before = {path: path.read_bytes() for path in Path().iterdir()}

    status, out, err = opserve(line.replace("URL", server_url))

    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_full_disk_leaves_the_old_file(opserve, monkeypatch):
    def fill_disk(file, **arrays):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    np.save("x", X)
    Path("out.npz").write_text("earlier results")
    monkeypatch.setattr(np, "savez", fill_disk)
    assert opserve(POOL) == (2, "", "opserve: --output out.npz: No space left on device\n")
    assert (sorted(os.listdir()), Path("out.npz").read_text()) == (["out.npz", "x.npy"], "earlier results")


def test_a_service_that_is_down_is_one_line(opserve):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        status, _, err = opserve(f"devices --url 127.0.0.1:{closed.getsockname()[1]}")
    assert (status, err.count("\n")) == (2, 1)
    assert "no reply from opserve" in err


def test_the_key_and_address_come_from_flags_or_variables(opserve, monkeypatch):
    np.save("x", X)
    with running_server("--api-key", "sesame", "--cpu-backend", "numpy") as server:
        monkeypatch.setenv("OPSERVE_URL", server.url)
        assert "API key" in opserve(POOL).err
        assert opserve(f"{POOL} --api-key sesame").status == 0
        monkeypatch.setenv("OPSERVE_API_KEY", "sesame")
        assert opserve("devices").out.startswith(f"Devices of {server.url}:\ncpu ")


def test_devices_says_why_a_gpu_is_unusable(tmp_path):
    (tmp_path / "cupy.py").write_text("raise ImportError('libcuda is broken')")
    env = environment({"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])})
    out = subprocess.run([*OPSERVE, "devices"], env=env, capture_output=True, text=True, check=True).stdout
    assert re.search(r"^cpu .*\nGPU not usable: .*libcuda is broken", out, re.M)


def test_shape_shows_each_axis(opserve):
    out = opserve("shape maxpool2d --input 8x64x112x11 -k 3 -s 2,4 -p 1:1,0:0 -d 1,2 --dtype bfloat16").out
    rows = [line.split() for line in out.splitlines()]
    assert ["height", "112", "1:1", "3", "1", "3", "2", "56"] in rows
    assert ["width", "11", "0:0", "3", "2", "5", "4", "2"] in rows
    assert "bfloat16  [8, 64, 56, 2]" in out
    assert "width: no window reaches the input's last 2 of 11 cells" in out


def test_progress_shows_on_a_terminal_only(opserve, server_url):
    np.save("x", np.zeros((1, 512, 512), np.float32))
    at_once = "import opserve.cli.progress; opserve.cli.progress.LONG_RUN_SECONDS = 0; opserve.cli.main()"
    command = [sys.executable, "-c", at_once, *POOL.split(), "--url", server_url]
    env = environment({"TERM": "xterm"})
    assert subprocess.run(command, env=env, capture_output=True, check=True).stderr == b""
    screen, terminal = pty.openpty()
    with subprocess.Popen(command, env=env, stderr=terminal) as process, io.FileIO(screen) as reader:
        os.close(terminal)
        seen = b""
        with pytest.raises(OSError):  # how a terminal says that its last writer has gone
            while chunk := reader.read(4096):
                seen += chunk
    assert process.returncode == 0
    assert b"sent" in seen
    assert b"received" in seen
    assert b"1.0/1.0 MiB" in seen


@pytest.mark.parametrize(("line", "unwanted"), [("--help", "numpy"), ("run maxpool2d --help", "llvmlite")])
def test_help_loads_nothing_heavy(line, unwanted):
    done = subprocess.run([OPSERVE[0], "-X", "importtime", *OPSERVE[1:], *line.split()], capture_output=True, text=True)
    loaded = set(re.findall(r"\| +(\w+)$", done.stderr, re.M))
    assert "Example" in done.stdout
    assert "typer" in loaded
    assert not loaded & {unwanted, "fastapi", "cupy"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_a_damaged_file_is_read_or_refused(tmp_path, save):
    save(buffer := io.BytesIO(), X)
    whole, refused = buffer.getvalue(), 0
    for at, byte in itertools.product(range(len(whole)), b"\x00\x01\x0c(,9b\xff"):
        (tmp_path / "x").write_bytes(whole[:at] + bytes([byte]) + whole[at + 1 :])
        try:
            with contextlib.ExitStack() as resources:
                formats.read(Address("input", str(tmp_path / "x")), resources)
        except FileError:
            refused += 1
    assert refused > len(whole)
