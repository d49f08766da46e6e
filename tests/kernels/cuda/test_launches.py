"""What is particular to the CUDA kernels: alignment, shortcuts, reductions, and offsets past 32 bits."""

import dataclasses

import numpy as np
import pytest

from opserve_core.arrays.dtypes import FLOAT_DTYPES
from opserve_core.arrays.specs import dense_strides
from opserve_kernels import TensorSpec
from opserve_kernels.cuda import launches
from opserve_kernels.cuda.operators import convolution
from opserve_kernels.reference.backend import NumpyBackend
from tests import problems
from tests.compare import assert_identical
from tests.kernels.backends import solve
from tests.kernels.strategies import laid_out

layouts = pytest.mark.parametrize("layout", ["row_major", "channels_last"])
both_paths = pytest.mark.parametrize("max_kernels", [1024, 0], ids=["tile", "general"])


def whole_numbers(shape, dtype="float32", layout="row_major"):
    """Small enough that sums of them are exact in any order."""
    return laid_out(np.random.default_rng(0).integers(-3, 4, shape).astype(dtype), layout)


def every_kind(x):
    """A rule, its tensors and its other arguments, for each kind of problem."""
    window = {"kernel_size": 3, "stride": 2, "padding": 1}
    pool = problems.max_pool(2, TensorSpec.of(x), **window, return_indices=True)
    output, indices = solve(NumpyBackend(), pool, {"input": x})
    weight = whole_numbers((x.shape[1], 1, 3, 3), x.dtype)
    yield problems.max_pool, {"input": x}, window | {"return_indices": True}
    yield problems.max_pool_backward, {"grad_output": output, "indices": indices}, window | {"input_shape": x.shape}
    yield problems.max_unpool, {"input": output, "indices": indices}, {"output_size": x.shape}
    yield problems.max_unpool_backward, {"grad_output": x, "indices": indices}, {}
    yield problems.depthwise_conv, {"input": x, "weight": weight, "bias": weight[:, 0, 0, 0]}, {"padding": 1}
    yield problems.depthwise_conv_backward, {"grad_output": x, "input": x, "weight": weight}, {"padding": 1}


def problem_of(rule, tensors, arguments):
    return rule(2, *map(TensorSpec.of, tensors.values()), **arguments)


def placed(emulated, spec, shift):
    """A device array that starts `shift` elements into its allocation."""
    start = emulated.module.cuda.alloc(spec.nbytes + shift * spec.dtype.itemsize) + shift * spec.dtype.itemsize
    return emulated.module.ndarray(spec.shape, spec.dtype, start, spec.byte_strides)


@pytest.mark.parametrize(("dtype", "layout"), [("float16", "row_major"), ("float32", "channels_last")])
def test_one_launch_takes_arrays_of_any_alignment(emulated, dtype, layout):
    backend = emulated.backend()
    for rule, tensors, arguments in every_kind(whole_numbers((1, 4, 6, 16), dtype, layout)):
        tensors = {name: array.copy("K") for name, array in tensors.items()}
        problem = problem_of(rule, tensors, arguments)
        launch, expected = backend.prepare(problem), solve(NumpyBackend(), problem, tensors)
        specs = {**problem.inputs, **problem.outputs}
        for shifts in ([0] * 6, [1, 2] * 3, [2, 1, 0] * 2):
            arrays = {name: placed(emulated, specs[name], shift) for name, shift in zip(specs, shifts, strict=False)}
            for name, array in tensors.items():
                arrays[name].peek()[...] = array
            launch.run(arrays)
            for name, want in zip(problem.outputs, expected, strict=True):
                assert_identical(backend.download(arrays[name]), want)


@pytest.mark.parametrize(
    ("window", "launches"),
    [
        ({"kernel_size": 2}, [1, 1]),
        ({"kernel_size": 2, "ceil_mode": True}, [1, 1]),
        ({"kernel_size": 3, "stride": 2, "padding": 1}, [2, 1]),  # overlapping: the second shortcut, then remembered
        ({"kernel_size": 5, "stride": 2, "padding": 2}, [4, 4]),  # both shortcuts give up
    ],
)
def test_unpooling_takes_a_shortcut_when_indices_stay_near_their_windows(emulated, window, launches):
    backend, x = emulated.backend(), np.random.default_rng(0).random((1, 2, 13, 27), np.float32)
    pool = problems.max_pool(2, TensorSpec.of(x), **window, return_indices=True)
    tensors = dict(zip(["input", "indices"], solve(NumpyBackend(), pool, {"input": x}), strict=True))
    problem = problem_of(problems.max_unpool, tensors, {"output_size": x.shape})
    launch = backend.prepare(problem)
    for count in launches:
        emulated.launches.clear()
        output = backend.empty(problem.outputs["output"])
        launch.run({name: backend.upload(array) for name, array in tensors.items()} | {"output": output})
        assert_identical(backend.download(output), *solve(NumpyBackend(), problem, tensors))
        assert len(emulated.launches) == count


@layouts
def test_the_last_duplicate_wins_in_the_overlapping_shortcut(emulated, layout):
    x = np.random.default_rng(0).random((1, 4, 6, 6, 8), np.float32)
    pool = problems.max_pool(3, TensorSpec.of(x), 3, 2, 1, return_indices=True)
    indices = laid_out(solve(NumpyBackend(), pool, {"input": x})[1], layout)
    values = laid_out(np.arange(1, indices.size + 1, dtype=np.float32).reshape(indices.shape), layout)
    problem = problems.max_unpool(3, TensorSpec.of(values), TensorSpec.of(indices), output_size=x.shape)
    tensors = {"input": values, "indices": indices}
    (got,) = solve(emulated.backend(), problem, tensors)
    assert_identical(got, *solve(NumpyBackend(), problem, tensors))
    assert np.count_nonzero(got) < values.size
    assert len(emulated.launches) == 2


@layouts
@both_paths
@pytest.mark.parametrize("stride", [1, 2])
def test_an_infinite_weight_spoils_only_the_cells_that_it_reaches(emulated, stride, layout, max_kernels):
    x, weight = whole_numbers((1, 2, 7, 9), layout=layout), whole_numbers((2, 1, 3, 3))
    weight[0, 0, 0, 0] = weight[1, 0, 2, 2] = np.inf
    gradient = laid_out(np.ones((1, 2, 4 // stride + 1, 6 // stride + 1), np.float32), layout)
    tensors = {"grad_output": gradient, "input": x, "weight": weight}
    problem = problem_of(problems.depthwise_conv_backward, tensors, {"stride": stride})
    got = solve(emulated.backend(max_kernels=max_kernels), problem, tensors)[0]
    assert_identical(got, solve(NumpyBackend(), problem, tensors)[0])
    assert not np.isnan(got).any()


@layouts
@pytest.mark.parametrize(("kernel", "stride", "padding", "dilation"), [(3, 2, 1, 1), (5, 1, 2, 1), (2, 3, 1, 2)])
def test_pool_backward_of_true_indices_is_one_launch(emulated, kernel, stride, padding, dilation, layout):
    x = whole_numbers((1, 4, 5, 9, 11), layout=layout)
    window = ((min(kernel, 3), kernel, kernel), stride, (1, padding, padding), dilation, True)
    output, indices = solve(NumpyBackend(), problems.max_pool(3, TensorSpec.of(x), *window, True), {"input": x})
    problem = problems.max_pool_backward(3, TensorSpec.of(output), TensorSpec.of(indices), x.shape, *window)
    tensors = {"grad_output": output, "indices": indices}
    assert_identical(*solve(emulated.backend(), problem, tensors), *solve(NumpyBackend(), problem, tensors))
    assert len(emulated.launches) == 1


@both_paths
@pytest.mark.parametrize("threads", [1 << 17, 50], ids=["a part each", "several per part"])
def test_weight_gradients_do_not_depend_on_thread_order(emulated, monkeypatch, threads, max_kernels):
    monkeypatch.setattr(convolution, "REDUCTION_THREADS", threads)
    monkeypatch.setattr(convolution, "FAN_IN", 4)
    backend, rng = emulated.backend(max_kernels=max_kernels), np.random.default_rng(0)
    shapes = {"grad_output": (3, 4, 9, 21), "input": (3, 2, 9, 21), "weight": (4, 1, 3, 3)}
    tensors = {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
    problem = problem_of(problems.depthwise_conv_backward, tensors, {"padding": 1})
    runs = [solve(which, problem, tensors) for which in (backend, backend, NumpyBackend())]
    for first, second, want in zip(*runs, strict=True):
        assert_identical(first, second)
        np.testing.assert_allclose(first, want, rtol=1e-5)


@both_paths
def test_scratch_bytes_bounds_what_a_launch_allocates(emulated, max_kernels):
    backend, allocate, sizes = emulated.backend(max_kernels=max_kernels), emulated.module.cuda.alloc, []
    emulated.module.cuda.alloc = lambda size: sizes.append(size) or allocate(size)
    for rule, tensors, arguments in every_kind(whole_numbers((2, 4, 6, 16), layout="channels_last")):
        problem = problem_of(rule, tensors, arguments)
        arrays = {name: backend.upload(array) for name, array in tensors.items()}
        arrays |= {name: backend.empty(spec) for name, spec in problem.outputs.items()}
        sizes.clear()
        backend.prepare(problem).run(arrays)
        assert sum(sizes) <= backend.prepare(problem).scratch_bytes


@pytest.mark.parametrize("dtype", FLOAT_DTYPES[:2], ids=str)
def test_half_types_round_to_nearest_even(emulated, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(1, 1, -1)
    tensors = {"input": x, "weight": np.full((1, 1, 1), 1.5, dtype), "bias": np.full(1, -0.0, dtype)}
    problem = problems.depthwise_conv(1, *map(TensorSpec.of, tensors.values()))
    with np.errstate(all="ignore"):
        assert_identical(*solve(emulated.backend(), problem, tensors), (x.astype(np.float32) * 1.5).astype(dtype))


@pytest.mark.parametrize(("layout", "launches"), [("row_major", 1), ("channels_last", 2)])
def test_only_the_weight_is_ever_rearranged(emulated, layout, launches):
    backend, tensors = emulated.backend(), {"input": whole_numbers((2, 4, 6, 16), layout=layout)}
    tensors["weight"] = whole_numbers((4, 1, 3, 3))
    problem = problem_of(problems.depthwise_conv, tensors, {})
    assert_identical(*solve(backend, problem, tensors), *solve(NumpyBackend(), problem, tensors))
    assert len(emulated.launches) == launches
    assert backend.prepare(problem).scratch_bytes == (launches - 1) * tensors["weight"].nbytes


def test_a_long_signal_fills_its_tiles(emulated):
    x = whole_numbers((1, 1, 8 * 128 * 5))
    problem = problems.max_pool(1, TensorSpec.of(x), 3, 1, 1)
    assert_identical(*solve(emulated.backend(), problem, {"input": x}), *solve(NumpyBackend(), problem, {"input": x}))
    assert emulated.launches[-1].grid == (5, 1)


def test_blocks_past_the_width_of_a_grid_go_in_layers(emulated, monkeypatch):
    monkeypatch.setattr(launches, "MOST_BLOCKS", 3)
    x = whole_numbers((1, 1, 1000))
    problem = problems.max_pool(1, TensorSpec.of(x), 1)
    assert_identical(*solve(emulated.backend(max_kernels=0), problem, {"input": x}), x)
    assert emulated.launches[-1].grid == (3, 3)


@both_paths
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("axis", range(4), ids=list("NCHW"))
def test_strides_that_reach_past_32_bits(emulated, axis, sign, max_kernels):
    backend = emulated.backend(max_kernels=max_kernels)

    def spread(spec):
        if len(spec.shape) < 4:
            return spec
        strides = list(dense_strides(spec.shape))
        strides[axis] = sign * (2**31 + 4096)
        return TensorSpec(spec.shape, spec.dtype, strides)

    for rule, tensors, arguments in every_kind(whole_numbers((2, 2, 4, 4))):
        dense = problem_of(rule, tensors, arguments)
        inputs, outputs = ({name: spread(s) for name, s in specs.items()} for specs in (dense.inputs, dense.outputs))
        arrays = {name: backend.empty(spec) for name, spec in (inputs | outputs).items()}
        for name, array in tensors.items():
            arrays[name].peek()[...] = array
        backend.prepare(dataclasses.replace(dense, inputs=inputs, outputs=outputs)).run(arrays)
        emulated.stream.synchronize()
        for name, want in zip(outputs, solve(NumpyBackend(), dense, tensors), strict=True):
            assert_identical(arrays[name].peek().copy(), want)


@both_paths
@pytest.mark.parametrize(
    "shape", [(1, 1, 2**35), (2**14, 2**10, 512), (2**30, 8, 4)], ids=["signal", "planes", "batch"]
)
def test_the_far_end_of_a_dense_tensor_past_32_bits(emulated, shape, max_kernels):
    """Memory that is never touched costs nothing, so only the last blocks of each grid are run."""
    backend, tail = emulated.backend(max_kernels=max_kernels), np.arange(1, 65, dtype=np.int8)
    emulated.select_blocks = lambda count: np.arange(count - 2, count)

    def last_cells(problem, **inputs):
        outputs = {name: backend.empty(spec) for name, spec in problem.outputs.items()}
        backend.prepare(problem).run(inputs | outputs)
        emulated.stream.synchronize()
        return outputs, [array.peek().reshape(-1)[-32:] for array in outputs.values()]

    x = backend.empty(TensorSpec(shape, "int8"))
    x.peek().reshape(-1)[-64:] = tail
    pool = problems.max_pool(1, TensorSpec.of(x), 2, return_indices=True)
    pooled, (values, indices) = last_cells(pool, input=x)
    assert (values == tail[1::2]).all()
    assert (indices == np.arange(-63, 0, 2) % shape[-1]).all()

    gather = problems.max_unpool_backward(1, TensorSpec.of(x), pool.outputs["indices"])
    assert (last_cells(gather, grad_output=x, indices=pooled["indices"])[1][0] == values).all()

    if max_kernels:
        unpool = problems.max_unpool(1, *pool.outputs.values(), 2)
        _, (restored,) = last_cells(unpool, input=pooled["output"], indices=pooled["indices"])
        assert (restored == tail[32:] * (np.arange(32) % 2)).all()
