import pytest

from tests.cuda.emulator import EmulatedGpu


@pytest.fixture
def emulated():
    return EmulatedGpu()
