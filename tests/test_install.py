"""The package as users get it: in a new environment outside the checkout, with only what it declares."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import httpx
import numpy as np
import pytest

from opserve_client import Client
from tests.server import REPOSITORY, running_server

pytestmark = pytest.mark.install

PACKAGES = ("kernels/opserve_kernels", "service/opserve", "client/opserve_client")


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
    assert list(site.glob("opserve_kernels/cuda/*.cu"))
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
