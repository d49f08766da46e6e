from importlib.util import find_spec

import pytest

from opserve_client import Client
from tests.wrong_server import wrong_server  # noqa: F401

NEEDED = (
    "astropy",
    "bottleneck",
    "cv2",
    "expecttest",
    "huggingface_hub",
    "onnx",
    "onnxruntime",
    "safetensors",
    "skimage",
    "tensorstore",
    "torch",
)


def pytest_ignore_collect(config):
    """Leave this folder out where its packages are absent, unless `-m parity` asks for it: then their imports fail."""
    markers = config.option.markexpr
    if "not parity" in markers or ("parity" not in markers and not all(map(find_spec, NEEDED))):
        return True
    return None


@pytest.fixture(scope="session", autouse=True)
def serial_pytorch():
    """With more threads, PyTorch's unpooling races on duplicate indices."""
    import torch

    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def client(server_url):
    with Client(server_url) as client:
        yield client


@pytest.fixture(scope="session", params=["in_process", "http"])
def ops(request):
    import opserve_kernels

    return opserve_kernels if request.param == "in_process" else request.getfixturevalue("client")


@pytest.fixture
def fresh_start(kernel_calls):
    """Seed PyTorch, and drop what it compiled for earlier tests."""
    import torch

    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def kernel_calls(monkeypatch):
    """Make converted layers run our kernels however small they are, and list the operators that ran."""
    from opserve_client._torch import operators, sizes

    calls, run = [], operators.run

    def listing(provider, operator, arguments):
        results = run(provider, operator, arguments)
        calls.append(operator.function_name)
        return results

    monkeypatch.setattr(sizes, "LEAST_CELLS", 0)
    monkeypatch.setattr(sizes, "LEAST_CELLS_WHERE_PYTORCH_IS_FAST", 0)
    monkeypatch.setattr(operators, "run", listing)
    return calls
