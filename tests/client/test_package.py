import subprocess
import sys
from pathlib import Path

import opserve_client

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
    assert not {"cupy", "fastapi", "llvmlite", "opserve", "opserve_kernels", "pydantic", "torch"} & set(loaded)


def test_one_module_imports_httpx():
    sources = Path(opserve_client.__file__).parent.rglob("*.py")
    assert [source.name for source in sources if "import httpx" in source.read_text()] == ["_http.py"]
