"""The emulator notices the faults that it is there to notice."""

import re

import numpy as np
import pytest

from opserve_kernels import DeviceLostError, TensorSpec
from opserve_kernels.cuda.launches import BLOCK_THREADS, Grid, Launch, Operand, type_macros
from opserve_kernels.cuda.variants import source_of
from tests.kernels.cuda.emulator import Module, compile_with_gxx

SPEC = TensorSpec((1, 1, 1, 1, 300), "float32")
LAUNCH = Launch("fold.cu", type_macros(SPEC.dtype), [Operand("x", SPEC)], Grid(SPEC.shape))


def run_statement(emulated, statement):
    """Run one statement on each of 300 threads, with `at.x` numbering them and `args.x` 300 zeros."""
    kernel = f"""
        struct Arguments : Launch {{ Tensor<T> x; }};
        DEVICE void work(const Arguments& args, const Cell& at) {{ {statement}; }}\n"""
    before, _, entry = re.split(r'#line 1 "kernels/\w+\.cu"', source_of(LAUNCH.variant))
    module = Module(emulated)
    module.load(compile_with_gxx(before + kernel + entry)[0])
    backend = emulated.backend()
    with backend.activate():
        x = backend.zeros(SPEC)
        module.get_function("run")(LAUNCH.blocks, (BLOCK_THREADS,), (LAUNCH.argument({"x": x.data.ptr}),))
        return backend.download(x).ravel()


def test_a_sound_kernel_runs(emulated):
    assert (run_statement(emulated, "args.x[at.x] = at.x") == np.arange(300)).all()


@pytest.mark.parametrize(
    ("statement", "status"),
    [
        ("args.x[at.x + 1] = 1", 700),
        ("args.x[at.x] = args.x[at.x - 1]", 700),
        ("args.x.as<double>(args.x.data + 299) = 1", 700),
        ("args.x.as<double>(args.x.data + 1) = 1", 716),
        ("args.x[at.x] = int(at.x) * 10000000", 715),
    ],
)
def test_a_stray_access_a_misaligned_one_or_an_overflow_is_caught(emulated, statement, status):
    with pytest.raises(DeviceLostError, match=f"error {status}"):
        run_statement(emulated, statement)


def test_a_race_gives_changing_answers(emulated):
    assert len({run_statement(emulated, "args.x[0] = at.x")[0] for _ in range(4)}) > 1


def test_memory_starts_dirty_and_work_waits_for_its_stream(emulated):
    array = emulated.backend().zeros(SPEC)
    assert array.peek().all()
    emulated.stream.synchronize()
    assert not array.peek().any()
