"""What is particular to the compiled CPU back end: threads, compiling, memory safety and other processors."""

import dataclasses
import os
import platform
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opserve_kernels as ok
from opserve_kernels import TensorSpec
from opserve_kernels.cpu import backend as cpu_backend
from opserve_kernels.cpu.algorithms.strips import tiling, units
from opserve_kernels.cpu.backend import CpuBackend
from opserve_kernels.reference.backend import NumpyBackend
from opserve_kernels.runtime.buffers import BufferPool
from opserve_kernels.runtime.cpu_count import available_cpus
from opserve_kernels.runtime.kernel_cache import Kernel
from opserve_kernels.runtime.threads import run_split
from tests import problems
from tests.compare import assert_identical
from tests.effort import is_quick
from tests.kernels.backends import backend_named, solve
from tests.kernels.fenced import FencedCpuBackend
from tests.kernels.strategies import LAYOUTS, laid_out


@pytest.fixture
def threads():
    before = ok.get_num_threads()
    yield ok.set_num_threads
    ok.set_num_threads(before)


@pytest.mark.parametrize("layout", ["row_major", "channels_last"])
def test_results_do_not_depend_on_the_threads(threads, layout):
    rng = np.random.default_rng(0)
    x = laid_out(rng.standard_normal((2, 70, 90, 93), np.float32), layout)
    weight = rng.standard_normal((70, 1, 3, 3), np.float32)

    def everything():
        output, indices = ok.max_pool2d(x, 3, 2, 1, return_indices=True)
        return [
            output,
            indices,
            ok.max_unpool2d(output, indices, output_size=x.shape),
            ok.max_unpool2d_backward(x, indices),
            ok.max_pool2d_backward(output, indices, x.shape, 3, 2, 1),
            ok.depthwise_conv2d(x, weight, None, 2, 1),
            *ok.depthwise_conv2d_backward(output, x, weight, 2, 1),
        ]

    threads(1)
    alone = everything()
    threads(5)
    with ThreadPoolExecutor(3) as callers:
        for results in callers.map(lambda _: everything(), range(3)):
            for got, want in zip(results, alone, strict=True):
                assert_identical(got, want)


def test_equal_planes_give_equal_sums_wherever_they_are_in_the_batch():
    rng = np.random.default_rng(0)
    x = np.tile(rng.standard_normal((1, 1, 4, 9, 21), np.float32), (3, 1, 1, 1, 1))
    output = ok.depthwise_conv3d(x, rng.standard_normal((1, 1, 3, 3, 3), np.float32), padding=1)
    assert (output == output[1]).all()


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((2, 3, 131, 150), "float32"),
        ((3, 50, 9, 11), "float16"),
        ((1, 2, 40, 255), "float64"),
        ((1, 1, 4, 3), "float32"),
        ((2, 2, 5, 9, 21), "float32"),
    ],
)
def test_outputs_that_bypass_the_cache_are_the_same(monkeypatch, threads, shape, dtype):
    rng = np.random.default_rng(0)
    rank = len(shape) - 2
    x, weight = (rng.standard_normal(size).astype(dtype) for size in (shape, (shape[1], 1, *[3] * rank)))
    x.flat[rng.integers(x.size, size=2)] = np.nan
    backend, streamed = backend_named("llvm"), []
    plan_units = units.with_units_and_prefetching

    def recording(*arguments):
        streamed.append((sizes := plan_units(*arguments)).streams)
        return sizes

    def results():
        pool = problems.max_pool(rank, TensorSpec.of(x), 3, 2, 1, return_indices=True)
        conv = problems.depthwise_conv(rank, TensorSpec.of(x), TensorSpec.of(weight), padding=1)
        return solve(backend, pool, {"input": x}) + solve(backend, conv, {"input": x, "weight": weight})

    monkeypatch.setattr(tiling, "streaming_pays", lambda: True)  # It is right on any processor, if slow on some.
    monkeypatch.setattr(units, "with_units_and_prefetching", recording)
    ordinary = results()
    assert not any(streamed)
    monkeypatch.setattr(units, "STREAMING_BYTES", 0)
    monkeypatch.setattr("opserve_kernels.runtime.threads.LEAST_COST_A_THREAD", 1)
    for count in (1, 3):
        threads(count)
        for got, want in zip(results(), ordinary, strict=True):
            assert_identical(got, want)
    assert any(streamed)


def test_work_is_shared_out_once_and_errors_reach_the_caller(threads):
    threads(3)
    done, both_running = [], threading.Barrier(2)

    def task(start, stop):
        if len(done) < 2 and (start == 0 or start == stop - start):
            both_running.wait(30)
        done.extend(range(start, stop))

    run_split(task, 100, 1 << 30)
    assert sorted(done) == list(range(100))
    with pytest.raises(ZeroDivisionError):
        run_split(lambda start, stop: 1 / (100 - stop), 100, 1 << 30)


@pytest.mark.parametrize("count", [0, -1, True, 1.5, "2", 10**6])
def test_bad_thread_counts(count):
    with pytest.raises(ValueError, match="set_num_threads"):
        ok.set_num_threads(count)


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"cpu.max": "max 100000\n"}, 64),
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000"}, 1),
        ("3:cpu,cpuacct:/docker/x", {"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_the_pool_follows_the_containers_quota(tmp_path, monkeypatch, membership, files, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    for name, text in (files | {"self": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_cpus(tmp_path, tmp_path / "self") == cpus


def test_general_kernels_are_few(monkeypatch):
    monkeypatch.setattr(cpu_backend, "compile_kernel", lambda variant: Kernel(lambda *arguments: 0, free=list))
    backend, rng = CpuBackend(max_kernels=0), np.random.default_rng(0)
    for _ in range(300):
        x = laid_out(np.zeros((1, *rng.integers([1, 9, 9], 70)), np.float32), rng.choice(LAYOUTS))
        kernel, stride = rng.integers(1, 9, (2, 2)).tolist()
        layout = rng.choice(["row_major", "channels_last"])
        problem = problems.max_pool(2, TensorSpec.of(x), kernel, stride, return_indices=True, output_layout=layout)
        solve(backend, problem, {"input": x})
    assert backend.kernels.compiled == 4  # lanes of columns or of channels, that adjoin or do not


def test_one_tile_serves_every_extent():
    backend = CpuBackend(least_taps=0)
    for shape in ((1, 2, 40, 40), (3, 1, 55, 301), (1, 7, 9, 64)):
        x = np.zeros(shape, np.float32)
        solve(backend, problems.max_pool(2, TensorSpec.of(x), 3, 2, 1), {"input": x})
    assert backend.kernels.compiled == 1


def test_indices_count_past_32_bits():
    # Untouched zero pages cost no memory.
    x = np.zeros((1, 1, 2**16 + 1, 2**16), np.uint8)
    x[0, 0, -1, 2**15 + 1] = 9
    output, indices = ok.max_pool2d(x, (1, 2), (2**16, 2**15), return_indices=True)
    assert output.tolist() == [[[[0, 0], [0, 9]]]]
    assert indices.tolist() == [[[[0, 2**15], [2**32, 2**32 + 2**15 + 1]]]]
    assert ok.max_unpool2d_backward(x, indices).tolist() == output.tolist()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for older x86 processors")
@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v2"], ids=["AVX2", "SSE"])
def test_the_suite_passes_with_narrower_vectors(target):
    suites = ["algorithms"] if target == "x86-64-v2" and is_quick() else ["properties", "algorithms", "windows"]
    files = [f"tests/kernels/test_{suite}.py" for suite in suites]
    command = [sys.executable, "-m", "pytest", "-q", *files, "-k", "llvm and not general and hypothesis"]
    settings = {"OPSERVE_CPU_TARGET": target, "HYPOTHESIS_PROFILE": "brief" if is_quick() else "quick"}
    subprocess.run(command, env=os.environ | settings, check=True)


@pytest.mark.parametrize(
    ("kernel", "stride", "weight"), [(7, 1, np.nan), (9, 1, np.inf), (3, 2, np.nan), (17, 17, 1), (17, 17, np.inf)]
)
def test_no_gradient_is_left_to_numpy(monkeypatch, kernel, stride, weight):
    monkeypatch.setattr("opserve_kernels.reference.patches.blocks", None)
    x, weights = np.ones((1, 2, 34, 51), np.float32), np.ones((2, 1, kernel, kernel), np.float32)
    weights[0, 0, 0, 0] = weight
    gradient = np.ones_like(ok.depthwise_conv2d(x, weights, None, stride))
    grad_input, _, _ = ok.depthwise_conv2d_backward(gradient, x, weights, stride)
    assert np.count_nonzero(~np.isfinite(grad_input)) == (0 if weight == 1 else gradient[0, 0].size)


def test_a_thread_keeps_its_own_small_scratch_memory_and_no_large_one():
    pool = BufferPool(64 << 20)
    memory, address = pool.scratch(5000)
    assert address % 64 == 0 and 0 <= address - memory.ctypes.data < 64
    assert pool.scratch(4000)[0] is memory
    with ThreadPoolExecutor(1) as other_thread:
        assert not np.shares_memory(other_thread.submit(pool.scratch, 4000).result()[0], memory)
    assert pool.scratch(6000)[0].nbytes == 6000
    assert pool.scratch(2 << 20)[0].nbytes == 2 << 20
    assert pool.scratch(1)[0].nbytes == 6000


@pytest.mark.parametrize("gap", [0, 1])
def test_whole_vectors_stay_inside_planes_of_every_width(gap):
    """A narrow row's spare lanes fall on the next row, which only a dense output may allow."""
    backend, rng = FencedCpuBackend(least_taps=0, algorithm="tile"), np.random.default_rng(0)
    for width in range(3, 36):
        x = rng.integers(9, size=(1, 3, 5, width)).astype(np.float32)
        tensors = {"input": x, "weight": rng.integers(9, size=(3, 1, 3, 3)).astype(np.float32)}
        specs = {name: TensorSpec.of(array) for name, array in tensors.items()}
        problem, out = problems.depthwise_conv(2, **specs, padding=1), np.zeros((1, 3, 5, width + gap), np.float32)
        strided = dataclasses.replace(problem, outputs={"output": TensorSpec.of(out[..., :width])})
        (got,) = solve(backend, strided, tensors, {"output": out[..., :width]})
        assert np.array_equal(got, solve(NumpyBackend(), problem, tensors)[0])


def test_planning_does_not_grow_with_the_stride():
    x, weight = TensorSpec((1, 1, 4000, 4000)), TensorSpec((1, 1, 2000, 2000))
    problem = problems.depthwise_conv_backward(2, TensorSpec((1, 1, 2, 2)), x, weight, 2000)
    assert CpuBackend().prepare(problem).passes == 2
