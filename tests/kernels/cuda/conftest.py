import pytest

from tests.kernels.cuda.emulator import EmulatedGpu


@pytest.fixture
def emulated():
    return EmulatedGpu()
