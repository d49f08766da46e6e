"""The package as users get it: in a new environment outside the checkout, with only what it declares."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import httpx
import numpy as np
import pytest

from harness.server import REPOSITORY, running_server
from opserve_client import Client
from opserve_core.version import VERSION

pytestmark = pytest.mark.install

PACKAGES = ("core/opserve_core", "kernels/opserve_kernels", "service/opserve", "client/opserve_client")


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def lowest_versions(project):
    declared = tomllib.loads((project / "pyproject.toml").read_text())["project"]["dependencies"]
    assert all(">=" in requirement for requirement in declared)
    return [requirement.replace(">=", "==") for requirement in declared]


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the checkout as it is now, uncommitted changes included."""
    folder = tmp_path_factory.mktemp("source")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=REPOSITORY).split("\0"):
        if (REPOSITORY / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], [*identity, "commit", "--no-verify", "--message", "Snapshot"]):
        run("git", *step, cwd=folder)
    return folder


@pytest.mark.parametrize("origin", ["wheel", "git", "lowest versions"])
def test_an_installed_copy_serves(origin, source, tmp_path):
    scripts = tmp_path / "venv/bin"
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    requirement = f"git+{source.as_uri()}"
    if origin == "wheel":
        run(scripts / "pip", "wheel", "--no-deps", source, cwd=tmp_path)
        [requirement] = tmp_path.glob("opserve-*.whl")
    pins = lowest_versions(source) if origin == "lowest versions" else []
    run(scripts / "pip", "install", "--no-compile", requirement, *pins, cwd=tmp_path)

    [site] = tmp_path.glob("venv/lib/*/site-packages")
    assert list(site.glob("opserve_kernels/cuda/kernels/*.cu"))
    for package in PACKAGES:
        assert files_in(site / Path(package).name) == files_in(source / package)

    x = np.arange(16, dtype=np.float32).reshape(1, 4, 4)
    np.save(tmp_path / "x", x)
    with running_server(command=[scripts / "opserve"], env={"PYTHONPATH": ""}) as server, Client(server.url) as client:
        assert client.max_pool2d(x, 2).tolist() == [[[5, 7], [13, 15]]]
        for path, text in (("/", "explorer.js"), ("/docs", "docs.js"), ("/assets/explorer.js", "import")):
            assert text in httpx.get(server.url + path).raise_for_status().text
        flags = ["--input", "x.npy", "-k", "4", "-o", "y.npz", "--url", server.url]
        run(scripts / "opserve", "run", "maxpool2d", *flags, cwd=tmp_path)
    assert np.load(tmp_path / "y.npz")["output"].item() == 15


# Under --strict, an ignore that silences nothing is an error too.
TYPED_CALLS = """
from typing import Any, assert_type
from numpy.typing import NDArray
from opserve_client import AsyncClient, Client, Ref, TensorInfo
Array = NDArray[Any]

async def use(ops: Client, later: AsyncClient, x: Array, wanted: bool) -> None:
    assert_type(ops.max_pool2d(x, 2), Array)
    assert_type(ops.max_pool2d(x, 2, return_indices=True), tuple[Array, Array])
    assert_type(ops.max_pool2d(x, 2, return_indices=wanted), Array | tuple[Array, Array])
    assert_type(await later.depthwise_conv1d_backward(x, x, x, device=0), tuple[Array, Array, Array])
    assert_type(ops.shape.max_unpool3d(x, x, [2, 2, 2]), TensorInfo)
    assert_type(ops.pipeline().depthwise_conv2d(x, x, padding="same"), Ref)
    ops.max_pool2d(x)  # type: ignore[call-overload]
    ops.depthwise_conv2d(x, x, strides=2)  # type: ignore[call-arg]
    ops.max_unpool2d(x, x, "two")  # type: ignore[arg-type]
"""
USE_THE_SDK = """
import sys, numpy
from opserve_client import Client, nn
with Client(sys.argv[1]) as ops:
    print(nn.MaxPool2d(2, ops=ops)(numpy.arange(4.0).reshape(1, 2, 2)).item())
"""


@pytest.mark.parametrize("origin", ["folder", "git", "sdist"])
def test_the_sdk_installs_alone(origin, source, tmp_path, server_url):
    scripts = tmp_path / "venv/bin"
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    requirement = source / "client" if origin == "folder" else f"git+{source.as_uri()}#subdirectory=client"
    if origin == "sdist":
        run(sys.executable, "-m", "venv", "builder", cwd=tmp_path)
        run(tmp_path / "builder/bin/pip", "install", "--no-compile", "build", cwd=tmp_path)
        run(tmp_path / "builder/bin/python", "-m", "build", "--outdir", tmp_path / "dist", cwd=source / "client")
        [requirement] = tmp_path.glob("dist/*.tar.gz")
    run(scripts / "pip", "install", "--no-compile", requirement, cwd=tmp_path)

    installed = {
        line.split("==")[0].lower() for line in run(scripts / "pip", "list", "--format=freeze", cwd=tmp_path).split()
    }
    assert "opserve-client" in installed
    assert not installed & {"fastapi", "llvmlite", "opserve", "pydantic", "typer", "uvicorn"}
    [site] = tmp_path.glob("venv/lib/*/site-packages")
    assert {folder.name for folder in site.glob("opserve*[a-z]") if "." not in folder.name} == {
        "opserve_client",
        "opserve_core",
    }
    for package in ("core/opserve_core", "client/opserve_client"):
        assert files_in(site / Path(package).name) == files_in(source / package)
    [metadata] = site.glob("opserve_client-*.dist-info/METADATA")
    assert {f"Version: {VERSION}", "Provides-Extra: torch"} <= set(metadata.read_text().splitlines())
    assert run(scripts / "python", "-I", "-c", USE_THE_SDK, server_url, cwd=tmp_path) == "3.0\n"
    (tmp_path / "typed.py").write_text(TYPED_CALLS)
    run(sys.executable, "-m", "mypy", "--strict", "--python-executable", scripts / "python", "typed.py", cwd=tmp_path)
