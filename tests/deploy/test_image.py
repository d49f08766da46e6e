"""The real Dockerfile, built and run."""

import contextlib
import subprocess
import sys

import numpy as np
import psutil
import pytest

from harness.server import START_SECONDS, Server, wait_until
from opserve_client import Client
from tests.deploy.engines import available_engine

pytestmark = pytest.mark.image

STORE_A_KERNEL = """
import os, numpy, opserve_kernels
opserve_kernels.max_pool1d(numpy.zeros((1, 4)), 2)
print(any(os.scandir(os.environ["OPSERVE_CACHE_DIR"])))
"""
COMPILE_A_KERNEL = """
from opserve_core.operators import OPERATORS
from opserve_kernels import TensorSpec
from opserve_kernels.cuda.library import import_cupy
from opserve_kernels.cuda.choose import choose
from opserve_kernels.cuda.source import compile_variant

problem = OPERATORS["maxpool2d"].problem(input=TensorSpec((8, 64, 112, 112), "float16"), kernel_size=3, stride=2)
(launch,) = choose(problem, dict.fromkeys(["input", "output", "indices"], 16), True).steps
cupy = import_cupy()
cupy.cuda.compiler._get_arch_for_options_for_nvrtc = lambda _: ("-arch=sm_90", "cubin")  # there is no device to ask
print(compile_variant(cupy, launch.variant)[1:4])
"""


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with contextlib.closing(available_engine(tmp_path_factory.mktemp("images"))) as found:
        yield found


def output_in(engine, image, *arguments, variables=()):
    return subprocess.check_output(engine.command(image, arguments, variables), text=True).strip()


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_the_image_serves_as_its_own_user_and_stops_on_sigterm(engine, target, tmp_path):
    image = engine.build(target)
    configuration = engine.configuration(image)
    assert output_in(engine, image, "id", "-u") == "10001"
    assert output_in(engine, image, "python", "-c", STORE_A_KERNEL) == "True"
    if target == "gpu":
        assert output_in(engine, image, "python", "-c", COMPILE_A_KERNEL) == "b'ELF'"

    arguments = configuration["Entrypoint"] + configuration["Cmd"]
    with (tmp_path / "log").open("wb") as log:
        command = engine.command(image, arguments, ["OPSERVE_HOST=127.0.0.1", "OPSERVE_PORT=0"])
        server = Server(psutil.Popen(command, stdout=log, stderr=log), tmp_path / "log")
    try:
        wait_until(lambda: "listening on" in server.log or server.process.poll() is not None, START_SECONDS)
        (url,) = [entry["url"] for entry in server.log_entries() if "url" in entry]
        health_command = configuration["Healthcheck"]["Test"][1:]
        health_check = engine.command(image, health_command, [f"OPSERVE_PORT={url.rpartition(':')[2]}"])
        assert subprocess.run(health_check).returncode == 0
        x = np.random.default_rng(0).random((3, 256, 256), np.float32)
        np.testing.assert_array_equal(Client(url).max_pool2d(x, 2), x.reshape(3, 128, 2, 128, 2).max((2, 4)))
        engine.process_to_signal(server.process).terminate()
        assert server.process.wait(30) == 0
        assert subprocess.run(health_check).returncode == 1
    finally:
        print(server.log, file=sys.stderr)
        if server.process.poll() is None:
            engine.process_to_signal(server.process).terminate()
