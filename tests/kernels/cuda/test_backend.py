"""The host side of the CUDA back end: discovery, streams, copies, compiling and faults."""

import asyncio
import contextlib
import re
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from opserve.engine.opening import off_the_event_loop
from opserve_kernels import DeviceLostError, NoSuchDeviceError, TensorSpec
from opserve_kernels.cuda import memory
from opserve_kernels.cuda.backend import CudaBackend
from opserve_kernels.cuda.discovery import DiscoveredGpu, Discovery, discover
from opserve_kernels.cuda.library import as_cupy_array
from opserve_kernels.runtime.buffers import BufferPool
from tests import problems
from tests.compare import assert_identical
from tests.kernels.backends import solve
from tests.kernels.cuda.emulator import CUDARuntimeError, EmulatedGpu, compile_with_gxx
from tests.kernels.strategies import LAYOUTS, laid_out

MIB = 1 << 20
RAMP = np.arange(64, dtype=np.float32).reshape(1, 1, 64)


def pool_ramp(backend, kernel=2):
    (output,) = solve(backend, problems.max_pool(1, TensorSpec.of(RAMP), kernel), {"input": RAMP})
    assert_identical(output, RAMP[..., kernel - 1 :: kernel])


def failing(error):
    def fail(*arguments, **options):
        raise error

    return fail


def test_discovery_proves_each_gpu_with_a_launch():
    with EmulatedGpu(count=2).installed() as emulated:
        assert discover() == Discovery(
            tuple(DiscoveredGpu(index, "Emulated GPU", emulated.memory_bytes) for index in (0, 1))
        )
    assert len(emulated.launches) == 2


def test_discovery_without_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    found = discover()
    assert (found.gpus, found.installed) == ((), False)
    assert "cuda12 or cuda13 extra" in found.problems[0]
    with pytest.raises(NoSuchDeviceError, match=r"no device cuda:0 \(CuPy is not installed.*devices are: cpu$"):
        CudaBackend(0)


def test_discovery_with_a_cupy_that_does_not_load(monkeypatch, tmp_path):
    (tmp_path / "cupy.py").write_text("raise OSError('libcudart.so:\\n cannot open')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    assert discover() == Discovery((), ("CuPy is installed but does not load: OSError: libcudart.so: cannot open",))


@pytest.mark.parametrize(
    ("part", "name", "fault", "message"),
    [
        ("runtime", "getDeviceCount", failing(CUDARuntimeError(35)), "no driver or no GPU: CUDARuntimeError"),
        ("compiler", "compile_using_nvrtc", failing(RuntimeError("no libnvrtc")), "cuda:0 cannot run a kernel.*nvrtc"),
        (
            "compiler",
            "compile_using_nvrtc",
            lambda source, *_, **__: compile_with_gxx(source.replace("later > earlier", "later > earlier + 1e-38f")),
            "a trial pooling gave",
        ),
    ],
)
def test_discovery_names_what_is_broken(emulated, part, name, fault, message):
    setattr(getattr(emulated.module.cuda, part), name, fault)
    with emulated.installed():
        found = discover()
    assert (found.gpus, found.installed) == ((), True)
    assert re.search(message, *found.problems)


def test_a_missing_index_lists_the_devices():
    with pytest.raises(NoSuchDeviceError, match=r"no device cuda:2; the devices are: cpu, cuda:0, cuda:1$") as refusal:
        EmulatedGpu(count=2).backend(2)
    assert refusal.value.field == "device"


def test_a_second_gpu_gets_its_own_memory_and_kernels():
    emulated = EmulatedGpu(count=2)
    pool_ramp(emulated.backend(1))
    assert emulated.thread.device == 0


def test_a_service_opens_no_other_gpu_than_the_one_that_it_uses():
    emulated = EmulatedGpu(count=2)
    pool_ramp(emulated.backend(1, owns_threads=True))
    assert emulated.opened == {1}


def test_an_unusable_first_gpu_does_not_fail_the_others():
    emulated = EmulatedGpu(count=2)
    emulated.unusable = {0}
    pool_ramp(emulated.backend(1))
    with emulated.installed():
        found = discover()
    assert [gpu.index for gpu in found.gpus] == [1]
    assert found.problems == ("cuda:0 cannot run a kernel: CUDARuntimeError: CUDA error 46",)


def test_a_gpu_too_old_for_cuda_13_is_told_which_extra_to_install(emulated):
    cuda = emulated.module.cuda
    cuda.compiler.compile_using_nvrtc = failing(RuntimeError("invalid value for --gpu-architecture"))
    cuda.nvrtc = SimpleNamespace(getVersion=lambda: (13, 0))
    cuda.runtime.getDeviceProperties = lambda index: {"major": 7, "minor": 0}
    with emulated.installed():
        assert discover().problems[0].endswith("install the cuda12 extra for this GPU")


def test_another_librarys_array_is_viewed_on_its_own_gpu():
    emulated, entered = EmulatedGpu(count=2), []
    emulated.module.asarray = lambda array: entered[-1]
    emulated.module.cuda.Device = lambda index: contextlib.nullcontext(entered.append(index))
    emulated.module.cuda.runtime.pointerGetAttributes = {4096: SimpleNamespace(device=1)}.get
    with emulated.installed():
        assert as_cupy_array(SimpleNamespace(__cuda_array_interface__={"data": (4096, False)})) == 1


def test_in_process_work_joins_the_callers_stream(emulated):
    backend = emulated.backend()
    with emulated.module.cuda.Stream() as callers:
        pool_ramp(backend)
    assert [launch.stream for launch in emulated.launches] == [callers.ptr]


def test_each_service_thread_keeps_its_own_stream(emulated):
    backend, both_running = emulated.backend(owns_threads=True), threading.Barrier(2)

    def streams_used(_):
        both_running.wait()
        used = set()
        for _ in range(5):
            with backend.activate():
                used.add(emulated.stream)
            pool_ramp(backend)
        return used

    with ThreadPoolExecutor(2) as threads:
        (first,), (second,) = threads.map(streams_used, range(2))
    assert first.non_blocking and second.non_blocking
    assert {launch.stream for launch in emulated.launches} == {first.ptr, second.ptr}


def test_the_least_recently_used_kernel_is_unloaded_but_not_before_it_has_run(emulated):
    backend, outputs = emulated.backend(max_kernels=2), {}
    ramp = backend.upload(RAMP)
    for kernel in (1, 2, 1, 4, 1, 8):
        problem = problems.max_pool(1, TensorSpec.of(RAMP), kernel)
        outputs[kernel] = backend.empty(problem.outputs["output"])
        backend.prepare(problem).run({"input": ramp, "output": outputs[kernel]})
    assert (backend.kernels.compiled, len(emulated.modules)) == (4, 2)
    for kernel, output in outputs.items():
        assert_identical(backend.download(output), RAMP[..., kernel - 1 :: kernel])


def test_running_out_of_memory_is_recoverable(emulated):
    backend, emulated.memory_bytes = emulated.backend(), MIB
    with pytest.raises(MemoryError, match="cuda:0 is out of memory"), backend.activate():
        backend.empty(TensorSpec([MIB]))
    with pytest.raises(MemoryError, match="cuda:0 is out of memory"), backend.activate():
        raise CUDARuntimeError(2)
    assert emulated.pool_releases == 2
    backend.check()
    pool_ramp(backend)


@pytest.mark.parametrize("status", [214, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911])
@pytest.mark.parametrize("first_to_notice", [pool_ramp, CudaBackend.check])
def test_a_sticky_error_loses_the_device_for_good(emulated, status, first_to_notice):
    backend, emulated.poison = emulated.backend(owns_threads=True, max_kernels=0), status
    with pytest.raises(DeviceLostError, match=f"cuda:0 is lost.*{status}"):
        first_to_notice(backend)
    emulated.poison = 0
    for call in (pool_ramp, CudaBackend.check):
        with pytest.raises(DeviceLostError):
            call(backend)


def test_a_device_that_keeps_failing_its_check_is_lost_whatever_the_error(emulated):
    backend = emulated.backend()
    for status in (999, 999, 0, 999, 999):
        emulated.poison = status
        with pytest.raises(CUDARuntimeError) if status else contextlib.nullcontext():
            backend.check()
    with pytest.raises(DeviceLostError, match="999"):
        backend.check()


def test_other_errors_pass_through_and_do_no_harm(emulated):
    backend = emulated.backend()
    with pytest.raises(CUDARuntimeError), backend.activate():
        raise CUDARuntimeError(1)
    pool_ramp(backend)


def test_memory_held_follows_live_arrays(emulated):
    backend = emulated.backend()
    array = backend.empty(TensorSpec([1000]))
    assert backend.memory_held() == 4000
    del array
    assert backend.memory_held() == 0


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 3, 300, 101)])
def test_copies_keep_values_and_strides(emulated, monkeypatch, shape, layout):
    monkeypatch.setattr(memory, "STAGE_BYTES", 100_000)
    backend, x = emulated.backend(), laid_out(np.random.default_rng(0).random(shape, np.float32), layout)
    on_device = backend.upload(x)
    back = backend.download(on_device)
    assert on_device.strides == back.strides == x.strides
    assert_identical(back, x)
    assert back.flags.writeable and back.flags.aligned
    assert all(copy.pinned for copy in emulated.copies if copy.size > 1000)


def test_a_pinned_body_goes_straight_to_the_device_and_lands_aligned(emulated):
    backend = emulated.backend()
    body = backend.host_buffer(MIB + 3)
    x = body[3:].view(np.float64)
    x[:] = np.arange(x.size)
    x.flags.writeable = False
    on_device = backend.upload(x)
    body[:] = 0
    assert [(copy.host, copy.pinned) for copy in emulated.copies] == [(x.ctypes.data, True)]
    assert on_device.data.ptr % 16 == 0
    assert (backend.download(on_device) == np.arange(x.size)).all()


def test_a_pinned_block_is_reused_only_after_its_last_view_dies(emulated):
    backend = emulated.backend()
    view = backend.download(backend.upload(np.ones((512, 512), np.float32)))[1:].T.data
    assert emulated.pins == 1
    backend.host_buffer(MIB)[:] = 0
    assert emulated.pins == 2
    assert np.all(view)
    del view
    both = [backend.host_buffer(MIB - 5), backend.host_buffer(MIB)]
    assert (emulated.pins, [buffer.size for buffer in both]) == (2, [MIB - 5, MIB])


def test_pinned_memory_is_bounded(emulated):
    cuda = emulated.module.cuda
    pool = BufferPool(4 * MIB)

    def take(size):
        return pool.take(size, lambda size: cuda.PinnedMemoryPointer(cuda.PinnedMemory(size, 0), 0))

    held = [take(MIB) for _ in range(5)]
    assert [pool.is_pinned(buffer.ctypes.data) for buffer in held] == [True] * 4 + [False]
    del held
    assert pool.is_pinned(take(3 * MIB).ctypes.data)  # idle blocks of another size make room
    assert emulated.pinned_bytes() == 4 * MIB
    assert pool.take(4 * MIB).nbytes == pool.total_bytes  # and so they do for ordinary memory
    assert emulated.pinned_bytes() == 0


def test_copies_work_where_nothing_can_be_pinned(emulated):
    backend, emulated.pinnable_bytes = emulated.backend(), 0
    x = np.arange(3 * MIB, dtype=np.int32)
    assert_identical(backend.download(backend.upload(x)), x)


def test_a_service_never_frees_pinned_memory_on_its_event_loop(emulated):
    pool, freed_on = BufferPool(2 * MIB), []
    backend = emulated.backend(owns_threads=True, buffers=pool, release=off_the_event_loop)
    backend.host_buffer(2 * MIB)
    weakref.finalize(*emulated.pinned.values(), lambda: freed_on.append(threading.current_thread()))
    assert not freed_on

    async def receive_a_chunk():
        pool.set_aside(MIB)
        assert pool.total_bytes == 0
        await asyncio.sleep(0)

    asyncio.run(receive_a_chunk())
    assert len(freed_on) == 1 and freed_on != [threading.current_thread()]


@pytest.mark.parametrize("owns_threads", [False, True])
def test_only_a_service_waits_for_each_step_so_that_it_can_stop_before_the_next(emulated, owns_threads):
    backend, problem = emulated.backend(owns_threads=owns_threads), problems.max_pool(1, TensorSpec.of(RAMP), 2)
    with backend.activate():
        backend.prepare(problem).run(
            {"input": backend.upload(RAMP), "output": backend.empty(problem.outputs["output"])}
        )
        assert len(emulated.stream.queue) == (0 if owns_threads else 1)
