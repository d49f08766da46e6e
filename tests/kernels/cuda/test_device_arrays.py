"""The public functions on arrays that live on a GPU: CuPy's own where there is one, and the emulator's anywhere."""

from types import SimpleNamespace

import numpy as np
import pytest

import opserve_kernels as ok
from opserve_kernels.api import devices
from opserve_kernels.api.plans import cached_plans
from tests import problems
from tests.compare import assert_identical
from tests.kernels.cuda.requirements import real_cupy, real_gpu

X = np.random.default_rng(0).integers(-9, 9, (2, 4, 9, 16)).astype(np.float32)
WEIGHT = np.arange(36, dtype=np.float32).reshape(4, 1, 3, 3)


def forget_back_ends():
    devices.backend_for.cache_clear()
    cached_plans.clear()


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request, emulated):
    """The back end behind "cuda:0"."""
    if request.param == "real":
        real_gpu()
        yield devices.backend_for("cuda:0")
        return
    forget_back_ends()
    with emulated.installed():
        yield devices.backend_for("cuda:0")
    forget_back_ends()


@pytest.fixture
def cupy():
    real_gpu()
    return real_cupy()


def test_results_stay_on_the_device(gpu):
    output, indices = ok.max_pool2d(gpu.upload(X), 3, 2, 1, return_indices=True)
    assert devices.home_of(output) == devices.home_of(indices) == "cuda:0"
    restored = ok.max_unpool2d(output, indices, output_size=X.shape)
    want = ok.max_unpool2d(*ok.max_pool2d(X, 3, 2, 1, return_indices=True), output_size=X.shape)
    assert_identical(gpu.download(restored), want)


def test_host_arrays_can_run_on_the_gpu_and_device_arrays_on_the_cpu(gpu):
    want = ok.depthwise_conv2d(X, WEIGHT)
    assert_identical(ok.depthwise_conv2d(X, WEIGHT, device="cuda"), want)
    assert_identical(gpu.download(ok.depthwise_conv2d(gpu.upload(X), gpu.upload(WEIGHT), device="cpu")), want)


def test_a_strided_out_is_filled_and_its_gaps_are_not(gpu):
    whole = np.full((2, 4, 4, 16), 77, np.float32)
    out = gpu.upload(whole[..., ::-2])
    assert ok.max_pool2d(gpu.upload(X), 2, out=out) is out
    got = gpu.download(out)
    assert_identical(got, ok.max_pool2d(X, 2))
    assert (got.base.view(np.float32)[1::2] == 77).all()


def test_mixed_devices_and_overlap_are_refused(gpu):
    x = gpu.upload(X)
    with pytest.raises(ok.ArgumentError, match="weight is on cpu, but input is on cuda:0"):
        ok.depthwise_conv2d(x, WEIGHT)
    with pytest.raises(ok.ArgumentError, match="out is on cpu"):
        ok.max_pool2d(x, 1, out=X.copy())
    with pytest.raises(ok.ArgumentError, match="out overlaps input"):
        ok.max_pool2d(x, 1, out=x)


@pytest.mark.gpu
def test_cupy_views_on_the_callers_stream(cupy):
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.asarray(X)
        for _ in range(200):  # still queued when the pooling is launched
            x = x + 1
        out = cupy.zeros((2, 4, 4, 9), "float32")
        ok.max_pool2d(x[:, ::-1, 1:, 1:], 2, out=out[..., 1:8])
        got = out.get()
    assert_identical(got[..., 1:8], ok.max_pool2d(X[:, ::-1, 1:, 1:] + 200, 2))
    assert not got[..., [0, 8]].any()


@pytest.mark.gpu
@pytest.mark.parametrize("max_kernels", [1024, 0])
def test_a_tensor_past_two_to_the_31_elements(cupy, max_kernels):
    backend, length = real_gpu(max_kernels=max_kernels), 2**31 + 2**20
    x = cupy.zeros((1, 1, length), "uint8")
    x[..., 5::8] = 1
    x[..., -1] = 9
    problem = problems.max_pool(1, ok.TensorSpec.of(x), 8, return_indices=True)
    with backend.activate():
        outputs = {name: backend.empty(spec) for name, spec in problem.outputs.items()}
        backend.prepare(problem).run({"input": x, **outputs})
    output, indices = (array.ravel() for array in outputs.values())
    assert (output[:-1] == 1).all() and (indices[:-1] == cupy.arange(5, length - 8, 8)).all()
    assert (output[-1].item(), indices[-1].item()) == (9, length - 1)


@pytest.mark.gpu
def test_a_real_allocation_failure_is_recoverable():
    backend = real_gpu()
    with pytest.raises(MemoryError, match="out of memory"), backend.activate():
        backend.empty(ok.TensorSpec([2**45]))
    backend.check()
    with backend.activate():
        assert_identical(backend.download(backend.upload(X)), X)


@pytest.mark.gpu
def test_kernels_are_unloaded_while_others_are_still_queued(cupy):
    backend, x = real_gpu(max_kernels=1), np.random.default_rng(0).random((64, 64, 128, 128), np.float32)
    on_device, kernels = cupy.asarray(x), (2, 3, 4, 5, 2)
    results = [ok.Plan(problems.max_pool(2, ok.TensorSpec.of(x), k), backend)(on_device) for k in kernels]
    assert (backend.kernels.compiled, len(backend.kernels)) == (5, 1)
    for k, result in zip(kernels, results, strict=True):
        side = 128 // k
        assert_identical(result.get(), x[..., : side * k, : side * k].reshape(64, 64, side, k, side, k).max((3, 5)))


@pytest.mark.gpu
def test_another_librarys_array_is_read_where_it_lies(cupy):
    on_device = cupy.asarray(X)
    foreign = SimpleNamespace(__cuda_array_interface__=on_device.__cuda_array_interface__)
    assert_identical(ok.max_pool2d(foreign, 2).get(), X[:, :, :8].reshape(2, 4, 4, 2, 8, 2).max((3, 5)))


@pytest.mark.gpu
def test_cached_device_memory_is_counted_and_can_be_freed():
    backend = real_gpu()
    backend.free_idle_memory()
    before = backend.memory_held()
    with backend.activate():
        backend.empty(ok.TensorSpec([1 << 26]))
    assert backend.memory_held() == before + (1 << 28)
    backend.free_idle_memory()
    assert backend.memory_held() == before
