"""A signal leaves one whole output, no temporary file and no text."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr

from harness.server import environment
from tests.service.cli.conftest import snapshot

# The command sends itself the signal twice, as an impatient user would, whenever it has called the given function.
SIGNAL_AFTER = """
import os, pkgutil, signal, sys
from opserve.cli import main

owner, _, name = sys.argv.pop().rpartition(".")
owner, number = pkgutil.resolve_name(owner), int(sys.argv.pop())
function = getattr(owner, name)

def call_and_signal(*arguments, **options):
    result = function(*arguments, **options)
    os.kill(os.getpid(), number)
    os.kill(os.getpid(), number)
    return result

# Whatever started the tests may ignore these: a shell does for its background jobs.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)
signal.signal(signal.SIGHUP, signal.SIG_IGN if "NOHUP" in os.environ else signal.SIG_DFL)
setattr(owner, name, call_and_signal)
main()
"""
A_PIECE = "opserve_core.pieces.storage.Storage.write"
A_CHUNK = "zarr.codecs.ZstdCodec._encode_single"  # on Zarr's threads, with more chunks to come


@pytest.fixture
def signalled(opserve):
    """Runs a command that replaces an output of zeros by one of ones."""

    def run(output, number, function, env=None):
        np.save("zeros", np.zeros((64, 64), "uint8"))
        zarr.create_array("ones.zarr", data=np.ones((64, 64), "uint8"), chunks=(8, 8))
        assert opserve(f"run avgpool2d -k 1 --input zeros.npy -o {output}").status == 0
        before = snapshot()
        line = f"run avgpool2d -k 1 --input ones.zarr -o {output} {int(number)} {function}"
        command = [sys.executable, "-c", SIGNAL_AFTER, *line.split()]
        return before, subprocess.run(command, env=environment(env), capture_output=True, timeout=120)

    return run


@pytest.mark.parametrize(
    ("output", "number", "function"),
    [
        ("y.npy", signal.SIGTERM, A_PIECE),
        ("y.npy", signal.SIGINT, "builtins.__import__"),
        ("y.npz", signal.SIGHUP, "numpy.savez"),
        ("y.tif", signal.SIGQUIT, "pathlib.Path.mkdir"),
        ("y.zarr", signal.SIGINT, A_CHUNK),
        ("group.zarr/y", signal.SIGUSR1, A_CHUNK),
    ],
)
def test_an_interrupted_run_leaves_the_old_output(signalled, output, number, function):
    before, done = signalled(output, number, function)
    assert (done.returncode, done.stdout, done.stderr) == (128 + number, b"", b"")
    assert snapshot() == before


def test_a_killed_run_leaves_the_old_output_and_its_temporary_folder(signalled):
    before, done = signalled("y.zarr", signal.SIGKILL, A_PIECE)
    (folder,) = Path().glob(".opserve-*")
    assert done.returncode == -signal.SIGKILL
    assert {path: data for path, data in snapshot().items() if not path.is_relative_to(folder)} == before


@pytest.mark.parametrize(
    ("function", "env", "status"), [("opserve_files.replacing.Changes.put", {}, 129), (A_PIECE, {"NOHUP": "1"}, 0)]
)
def test_a_signal_that_is_too_late_or_ignored_leaves_the_new_output(signalled, function, env, status):
    _, done = signalled("y.zarr", signal.SIGHUP, function, env)
    assert (done.returncode, done.stderr) == (status, b"")
    assert zarr.open_array("y.zarr")[...].all()
    assert sorted(path.name for path in Path().iterdir()) == ["ones.zarr", "y.zarr", "zeros.npy"]
