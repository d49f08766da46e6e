"""The kernels under the real CUDA compiler, which needs no GPU."""

import io
import re
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace

import pytest

from harness.server import environment
from opserve_core.arrays.dtypes import ALL_DTYPES, FLOAT_DTYPES
from opserve_core.arrays.specs import dense_strides
from opserve_core.geometry.data_formats import channels_first
from opserve_core.operators import ARITHMETIC_STEPS
from opserve_core.operators.depthwise_conv import CONVOLVED_DTYPES
from opserve_core.operators.problem import Family
from opserve_kernels import TensorSpec
from opserve_kernels.cuda.choose import choose
from opserve_kernels.cuda.source import OPTIONS, compile_variant
from opserve_kernels.cuda.variants import source_of
from tests import problems
from tests.effort import every_other_if_quick, is_quick
from tests.kernels.cuda.requirements import real_cupy

ONE_OF_EACH_KIND = [dtype for dtype in ALL_DTYPES if dtype.name in ("bool", "int16", "uint64", "bfloat16", "float32")]


@pytest.fixture
def cupy_targeting(monkeypatch):
    """CuPy, with a fixed answer in place of asking a device for its architecture."""

    def target(arch):
        cupy, answer = real_cupy(), (f"-arch={arch}", "cubin" if arch.startswith("sm") else "ptx")
        monkeypatch.setattr(cupy.cuda.compiler, "_get_arch_for_options_for_nvrtc", lambda _: answer)
        return cupy

    return target


def activations(dtype, channels_last, shape=(2, 16, 32, 32)):
    return TensorSpec(shape, dtype, dense_strides(shape, 1 if channels_last else -1))


def pooling_family(x, kernel=3, stride=2, indices_dtype="int64"):
    rank, window = len(x.shape) - 2, (kernel, stride, (kernel - 1) // 2)
    pool = problems.max_pool(rank, x, *window, return_indices=True, indices_dtype=indices_dtype)
    output, indices = pool.outputs.values()
    yield pool
    yield problems.avg_pool(rank, x, *window)
    yield problems.max_unpool(rank, output, indices, output_size=x.shape)
    yield problems.max_unpool_backward(rank, x, indices)
    yield problems.min_pool(rank, x, *window)
    yield problems.adaptive_max_pool(rank, x, 1, True, indices_dtype=indices_dtype)
    yield problems.adaptive_avg_pool(rank, x, 1)
    if x.dtype in FLOAT_DTYPES:
        yield problems.avg_pool_backward(rank, output, x.shape, *window, count_include_pad=False)
        yield problems.max_pool_backward(rank, output, indices, x.shape, *window)


def convolution_family(x, kernel=3, stride=1, padding_mode="zeros"):
    rank = len(x.shape) - 2
    weight = TensorSpec((x.shape[1], 1, *[kernel] * rank), x.dtype if x.dtype in FLOAT_DTYPES else "float32")
    yield (conv := problems.depthwise_conv(rank, x, weight, None, stride, kernel // 2, padding_mode=padding_mode))
    if x.dtype in FLOAT_DTYPES:
        gradient = conv.outputs["output"]
        yield problems.depthwise_conv_backward(
            rank, gradient, x, weight, stride, kernel // 2, padding_mode=padding_mode
        )


def filter_family(x):
    yield problems.median_pool(2, x, 5, 1, 2, footprint="disc", nodata=0)
    yield problems.max_pool(2, x, 31, 1, 15, return_indices=True, padding_mode="zeros", nodata=0)
    yield problems.avg_pool(2, x, 5, 1, 2, footprint="disc", padding_mode="symmetric", nodata=0)
    yield problems.std_pool(2, x, 5, 1, 2, footprint="disc", nodata=0)
    yield problems.std_pool(2, x, 31, 1, 15, ddof=1)
    if x.dtype not in FLOAT_DTYPES:
        yield problems.mode_pool(2, x, 2)


def conversion_family(x):
    """Yield results of another type, and the steps that find and mark holes."""
    result = "int64" if x.dtype in FLOAT_DTYPES else "float16"
    yield problems.avg_pool(2, x, 3, output_dtype=result)
    if x.dtype in CONVOLVED_DTYPES:
        weight = TensorSpec((x.shape[1], 1, 3, 3), x.dtype if x.dtype in FLOAT_DTYPES else "float32")
        yield problems.depthwise_conv(2, x, weight, output_dtype="int8")
    cells = problems.max_pool(2, x, 1, nodata=0)
    yield replace(cells, family=Family.HOLE_MARKING, statistic=None)
    yield replace(cells, family=Family.HOLE_FINDING, statistic=None, outputs={"output": TensorSpec(x.shape, bool)})


def variants(family):
    """Each kernel that the problems may launch, with one of its calls."""
    found = {}
    for problem in family:
        for specialise in (True, False):
            schedule = choose(problem, dict.fromkeys([*problem.inputs, *problem.outputs], 16), specialise)
            found |= {call.variant: call for call in schedule.launches}
    return found


def tiles(family):
    return [variant for variant in variants(family) if not variant.is_general]


@pytest.mark.parametrize("dtype", ONE_OF_EACH_KIND if is_quick() else ALL_DTYPES, ids=str)
def test_every_kernel_compiles_keeping_subnormals_and_with_no_float_atomics(cupy_targeting, dtype):
    cupy = cupy_targeting("compute_75")  # the oldest that CUDA 13 has
    x = activations(dtype, False)
    family = [*pooling_family(x), *filter_family(x), *conversion_family(x)]
    family += convolution_family(x) if dtype in CONVOLVED_DTYPES else ()
    if dtype.name in ("uint8", "float16", "float32", "float64"):  # a layout's code depends only on a type's size
        family += pooling_family(activations(dtype, True), 2, 2, "int32")
        if dtype in FLOAT_DTYPES:
            family += [*convolution_family(activations(dtype, True)), *convolution_family(x, padding_mode="reflect")]
    for variant, call in variants(family).items():
        ptx = compile_variant(cupy, variant).decode()
        assert f"run_param_0[{call.argument(defaultdict(int)).nbytes}]" in ptx, variant
        assert ".ftz" not in ptx, variant
        assert set(re.findall(r"\b(?:atom|red)\.(?:global\.)?(\S+)", ptx)) <= {"max.u32"}, variant


def test_the_option_that_cupy_adds_to_raw_kernels_would_show(cupy_targeting):
    (variant,) = tiles([problems.max_pool(2, activations("float32", False), 2)])
    compile_using_nvrtc = cupy_targeting("compute_90").cuda.compiler.compile_using_nvrtc
    assert b".ftz" in compile_using_nvrtc(source_of(variant), (*OPTIONS, "-ftz=true"))[0]


@pytest.mark.parametrize("channels_last", [False, True])
def test_tiles_move_sixteen_bytes_at_a_time(cupy_targeting, channels_last):
    (variant,) = tiles([problems.max_pool(2, activations("float32", channels_last), 2, return_indices=True)])
    ptx = compile_variant(cupy_targeting("compute_90"), variant).decode()
    assert set(re.findall(r"ld\.global\.(?:nc\.)?(\w+)", ptx)) == {"v4"}
    assert set(re.findall(r"st\.global\.(\w+)", ptx)) <= {"v2", "v4"}


@pytest.mark.parametrize(
    ("dtype", "channels_last"),
    every_other_if_quick([("float32", False), ("float32", True), ("float16", True), ("float16", False)]),
)
def test_common_tiles_stay_in_registers(cupy_targeting, dtype, channels_last):
    x, compiler = activations(dtype, channels_last), cupy_targeting("sm_90").cuda.compiler
    family = [*pooling_family(x), problems.max_pool(2, x, 5, 1, 2), *convolution_family(x, 7)]
    family += [next(convolution_family(x, kernel, stride)) for kernel, stride in [(3, 1), (3, 2), (5, 1), (31, 1)]]
    for variant in tiles(family):
        log = io.StringIO()
        compiler.compile_using_nvrtc(source_of(variant), (*OPTIONS, "--ptxas-options=-v"), log_stream=log)
        assert " 0 bytes stack frame, 0 bytes spill stores" in log.getvalue(), variant
        assert "warning" not in log.getvalue()


def test_compiling_needs_no_home_and_no_writable_folder(tmp_path):
    real_cupy()
    (not_a_folder := tmp_path / "file").touch()
    program = """if True:
        import tempfile
        from opserve_kernels.cuda.library import import_cupy
        from opserve_kernels.cuda.source import compile_variant
        from tests.kernels.cuda.test_nvrtc import activations, pooling_family, tiles
        tempfile.tempdir = "/dev/null"
        cupy = import_cupy()
        cupy.cuda.compiler._get_arch_for_options_for_nvrtc = lambda _: ("-arch=sm_90", "cubin")
        print(compile_variant(cupy, tiles(pooling_family(activations("float16", False)))[0])[:4])
    """
    env = environment({"HOME": str(not_a_folder)})
    env.pop("CUPY_CACHE_DIR", None)
    ran = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert "ELF" in ran.stdout, ran.stderr


def test_the_one_kernel_of_arithmetic_keeps_subnormals_and_fuses_nothing(cupy_targeting):
    x = TensorSpec((1, 1, 1, 4, 8), "float32")
    step = replace(ARITHMETIC_STEPS["add"].problem(input=x, other=1), rank=3, data_format=channels_first(3))
    [(variant, call)] = variants([step]).items()
    ptx = compile_variant(cupy_targeting("compute_75"), variant).decode()
    assert f"run_param_0[{call.argument(defaultdict(int)).nbytes}]" in ptx
    assert ".ftz" not in ptx and "fma." not in ptx and ".approx" not in ptx
