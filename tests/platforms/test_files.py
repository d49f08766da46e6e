"""Writing and replacing files, which Windows refuses while they are open."""

import subprocess
import sys

import numpy as np
import pytest

from harness.server import OPSERVE, environment
from opserve_kernels.testing import assert_correct


def test_a_second_process_runs_the_first_ones_kernels(tmp_path):
    program = "import numpy, opserve_kernels as ops; print(ops.max_pool1d(numpy.arange(4.0)[None], 2))"
    env, stored = environment({"OPSERVE_CACHE_DIR": str(tmp_path)}), []
    for _ in range(2):
        assert subprocess.check_output([sys.executable, "-c", program], env=env, text=True) == "[[1. 3.]]\n"
        stored.append({entry.name: entry.stat().st_ino for entry in tmp_path.iterdir()})
    assert stored[0] == stored[1] != {}


@pytest.mark.parametrize("output", ["y.npz", "y.npy", "x.npy"])
def test_the_command_runs_on_files(tmp_path, output):
    np.save(tmp_path / "x.npy", x := np.random.default_rng(0).random((3, 70, 90)))
    command = [*OPSERVE, "run", "avgpool2d", "--input", "x.npy", "-k", "2", "-o", output, "--overwrite"]
    subprocess.run(command, cwd=tmp_path, env=environment(), check=True)
    y = np.load(tmp_path / output)
    assert_correct("avgpool2d", y if output == "y.npz" else {"output": y}, input=x, kernel_size=2)
    assert {path.name for path in tmp_path.iterdir()} == {"x.npy", output}
