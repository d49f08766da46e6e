import subprocess
import sys
import tomllib
from pathlib import Path

import httpx

import opserve_client
from harness.server import OPSERVE, REPOSITORY
from opserve_core.version import VERSION

USE_EVERYTHING = """
import sys
import numpy as np
from opserve_client import Client, adept, nn
assert adept.MaxPool2d(2, ops=Client(sys.argv[1]))(np.ones((1, 3, 3))).shape == (1, 2, 2)
print(*sys.modules)
"""


def test_the_sdk_loads_nothing_heavy(server_url):
    loaded = subprocess.check_output([sys.executable, "-c", USE_EVERYTHING, server_url], text=True).split()
    assert "httpx" in loaded
    assert not {
        "cupy",
        "fastapi",
        "llvmlite",
        "opentelemetry",
        "opserve",
        "opserve_kernels",
        "pydantic",
        "torch",
    } & set(loaded)


def test_one_folder_imports_httpx():
    sources = Path(opserve_client.__file__).parent.rglob("*.py")
    assert {source.parent.name for source in sources if "import httpx" in source.read_text()} == {"_http"}


def test_both_distributions_ask_for_the_same_versions():
    whole, sdk = (
        tomllib.loads((REPOSITORY / folder / "pyproject.toml").read_text())["project"] for folder in (".", "client")
    )
    assert set(sdk["dependencies"]) < set(whole["dependencies"])
    assert sdk["requires-python"] == whole["requires-python"]


def test_every_door_tells_the_same_version(server_url):
    assert subprocess.check_output([*OPSERVE, "--version"], text=True) == f"opserve {VERSION}\n"
    assert httpx.get(f"{server_url}/v2").json()["version"] == VERSION
    assert httpx.get(f"{server_url}/openapi.json").json()["info"]["version"] == VERSION
    assert f'opserve_build_info{{version="{VERSION}"}} 1.0' in httpx.get(f"{server_url}/metrics").text
