"""Tests that need a real GPU skip without one, unless OPSERVE_REQUIRE_GPU=1 says that there must be one."""

import functools
import os

import pytest

from opserve_kernels.cuda.backend import CudaBackend
from opserve_kernels.cuda.discovery import discover

_discover_once = functools.cache(discover)


def real_gpu(**options):
    found = _discover_once()
    if not found.gpus:
        reason = f"needs a GPU: {'; '.join(found.problems)}"
        if os.environ.get("OPSERVE_REQUIRE_GPU") == "1":
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)
    return CudaBackend(found.gpus[0].index, **options)
