import pytest

from tests.kernels.backends import BACKENDS, backend_named


@pytest.fixture(scope="session", params=BACKENDS)
def backend(request):
    return backend_named(request.param)
