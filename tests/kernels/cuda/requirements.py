"""Tests skip without a GPU or CuPy, unless OPSERVE_REQUIRE_GPU=1 or OPSERVE_REQUIRE_NVRTC=1 says there must be one."""

import functools
import os

import pytest

from opserve_kernels.cuda.backend import CudaBackend
from opserve_kernels.cuda.discovery import discover
from opserve_kernels.cuda.library import cupy_installed, import_cupy

_discover_once = functools.cache(discover)


def _missing(reason, variable):
    if os.environ.get(variable) == "1":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def real_cupy():
    if not cupy_installed():
        _missing("needs CuPy and NVRTC: install the cuda12 or cuda13 extra", "OPSERVE_REQUIRE_NVRTC")
    return import_cupy()


def real_gpu(**options):
    found = _discover_once()
    if not found.gpus:
        _missing(f"needs a GPU: {'; '.join(found.problems)}", "OPSERVE_REQUIRE_GPU")
    return CudaBackend(found.gpus[0].index, least_taps=0, **options)
