"""Which compiled kernels are kept, and when the others are freed."""

from typing import NamedTuple

import numpy as np
import psutil
import pytest

from opserve_kernels import Plan, TensorSpec
from opserve_kernels.cpu.backend import CpuBackend
from opserve_kernels.runtime.kernel_cache import Kernel, KernelCache
from tests import problems
from tests.compare import assert_identical


class Named(NamedTuple):
    name: str

    @property
    def is_general(self):
        return self.name.isupper()


def cache_of(max_kernels):
    freed = []
    return KernelCache(lambda variant: Kernel(print, lambda: freed.append(variant.name)), max_kernels), freed


def test_the_least_recently_used_is_freed_and_general_ones_never():
    cache, freed = cache_of(2)
    for name in "GabacadG":
        cache.get(Named(name))
    assert (freed, cache.compiled, len(cache)) == (["b", "c"], 5, 3)


def test_a_kernel_that_is_held_is_neither_freed_nor_compiled_again():
    cache, freed = cache_of(1)
    held = cache.get(Named("a"))
    for name in "bc":
        cache.get(Named(name))
    assert cache.get(Named("a")) is held and freed == ["b"]
    del held
    cache.get(Named("d"))
    assert freed == ["b", "a", "c"]


def test_bits_are_the_same_cold_warm_and_after_eviction():
    rng, backend = np.random.default_rng(0), CpuBackend(max_kernels=1)
    x, weight = rng.standard_normal((2, 3, 40, 40), np.float32), rng.standard_normal((3, 1, 3, 3), np.float32)
    plan = Plan(problems.depthwise_conv_backward(2, *map(TensorSpec.of, (x, x, weight)), padding=1), backend)
    cold = plan(x, x, weight)
    for _ in range(2):
        for got, want in zip(plan(x, x, weight), cold, strict=True):
            assert_identical(got, want)
    assert backend.kernels.compiled > 2  # its two kernels take turns in the one place


@pytest.mark.skipif(not psutil.LINUX, reason="reads the process's mappings")
def test_freed_machine_code_leaves_the_process():
    def executable_bytes():
        return sum(
            part.size for part in psutil.Process().memory_maps(False) if "x" in part.perms and "anon" in part.path
        )

    backend, x = CpuBackend(max_kernels=1, least_taps=0), np.zeros((1, 1, 64), np.int8)
    sizes = []
    for stride in range(1, 6):
        Plan(problems.max_pool(1, TensorSpec.of(x), 1, stride), backend)(x)
        sizes.append(executable_bytes())
    assert 0 < sizes[-1] <= sizes[0] + 4096
