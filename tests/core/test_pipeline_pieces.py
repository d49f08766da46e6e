"""However a pipeline is cut, its pieces together equal the whole, and its steps made one by one."""

import math
import random

import numpy as np
import pytest

import opserve_kernels as ok
from opserve_core.arrays.stored import spec_of
from opserve_core.errors import ArgumentError
from opserve_core.geometry.padding_modes import MODE_NAMES
from opserve_core.graph import check
from opserve_core.pieces import sizing
from opserve_core.pieces.driver import Driver
from opserve_core.pieces.executor import Executor, TooLarge
from opserve_core.pieces.splitters import splitter_for
from opserve_core.pieces.storage import Storage
from opserve_kernels.api import GraphProgram, NumpyBackend
from tests.compare import assert_identical
from tests.effort import is_quick

MOST_PIECES = 24


class Reference(Executor):
    """It compiles nothing, and notes the bytes of each piece that it takes."""

    def __init__(self, most_bytes=math.inf):
        self.most_bytes, self.seen = most_bytes, []

    def run(self, graph, arrays, progress=None):
        checked = check(graph, {name: ok.TensorSpec.of(array) for name, array in arrays.items()})
        if (nbytes := sum(array.nbytes for array in arrays.values()) + checked.peak_bytes) > self.most_bytes:
            raise TooLarge("too large")
        self.seen.append((graph.name, nbytes))
        return GraphProgram(checked, NumpyBackend()).run_from_host(dict(arrays))


def planned(steps, *outputs):
    graph = steps._graph_of(*outputs)
    arrays = {name: steps._arrays[name] for step in graph.steps for name in step.inputs.values() if "." not in name}
    return splitter_for(graph, check(graph, {name: spec_of(array) for name, array in arrays.items()})), arrays


def add_drawn_step(draw, steps, x, shape, mode):
    """Sums are of small integers and are not divided, so that they are exact. It gives the results, `output` first."""
    kernel = [draw.choice([1, 2, 3, 3, 5]) for _ in "hw"]
    stride = [1, 1] if mode == "circular" else [draw.choice([1, 1, 2, 3]) for _ in "hw"]
    pairs = [[draw.randrange(side + 2 * bool(mode)) for _ in "ab"] for side in kernel]
    window = {"stride": stride, "padding": "same" if mode == "circular" else draw.choice([pairs, "same", "valid"])}
    pooling = window | {"ceil_mode": draw.random() < 0.3, "padding_mode": mode}
    kind = draw.choice(
        ["max", "max", "sum", "median", "conv", "adaptive", "unpool", "across", "arithmetic", "arithmetic"]
    )
    if kind == "arithmetic":
        grown = steps.max_pool2d(x, kernel, 1, "same", padding_mode=mode)
        return [steps.where(grown > np.arange(math.prod(shape)).reshape(shape) % 12, grown - x, 2 * x)]
    if kind == "max":
        holes = {"nodata": 3, "min_count": 2} if draw.random() < 0.3 else {}
        return steps.max_pool2d(x, kernel, dilation=draw.choice([1, 1, 2]), return_indices=True, **pooling, **holes)
    if kind == "sum":
        return [steps.avg_pool2d(x, kernel, divisor_override=1, **pooling)]
    if kind == "median":
        return [steps.median_pool2d(x, 3, footprint="disc", **pooling | {"padding": "same"})]
    if kind == "conv":
        filters = shape[1] * draw.choice([1, 2])
        weight = np.array([draw.randint(-1, 1) for _ in range(filters * math.prod(kernel))], "float64")
        weight, bias = weight.reshape(filters, 1, *kernel), np.arange(filters, dtype="float64")
        return [steps.depthwise_conv2d(x, weight, bias, padding_mode=mode or "zeros", **window)]
    if kind == "adaptive":
        sizes = [max(1, length * draw.choice([1, 2, 3]) // draw.choice([2, 3])) for length in shape[2:]]
        return steps.adaptive_max_pool2d(x, sizes, return_indices=True)
    if kind == "across":
        return [steps.min_pool1d(x, 2, 1, "same", axes=draw.choice([0, 1, 3]))]
    values, indices = steps.max_pool2d(x, kernel, stride, [side // 2 for side in kernel], return_indices=True)
    return [steps.max_unpool2d(values, indices, output_size=shape[2:]), indices]


def drawn_pipeline(seed):
    draw, steps = random.Random(seed), ok.pipeline()
    shape = (draw.randint(1, 3), draw.randint(1, 3), draw.randint(12, 48), draw.randint(12, 48))
    tensors = [(steps.input(np.random.default_rng(seed).integers(0, 9, shape).astype("float64")), shape)]
    results, only_mode = [], draw.choice([None, None, None, "circular"])
    while len(tensors) < 2 + seed % 3:
        x, shape = draw.choice([tensors[-1], tensors[-1], *tensors])
        made = add_drawn_step(draw, steps, x, shape, only_mode or draw.choice([None] * 4 + MODE_NAMES))
        try:
            tensors.append((made[0], planned(steps, made[0])[0].checked.outputs[made[0].name].shape))
        except ArgumentError:
            continue
        results += made
    return planned(steps, tensors[-1][0], *draw.sample(results, draw.randint(0, min(2, len(results))))), draw


def test_pieces_equal_the_whole():
    spatial_cuts = 0
    for seed in range(count := 100 if is_quick() else 600):
        (splitter, arrays), draw = drawn_pipeline(seed)
        lengths = list(splitter.shape)
        for axis in draw.choices(axes := splitter.cuttable_axes(lengths), k=3 * bool(axes)):
            shorter = [*lengths[:axis], draw.randint(1, lengths[axis]), *lengths[axis + 1 :]]
            if math.prod(-(-whole // part) for whole, part in zip(splitter.shape, shorter, strict=True)) <= MOST_PIECES:
                lengths = shorter
        storage, executor = Storage(arrays, splitter.checked.outputs, {}), Reference()
        for piece in splitter.pieces(lengths, storage.read):
            storage.write(piece, executor.run(piece.graph, piece.inputs(storage.read)))
        spatial_cuts += tuple(lengths[2:]) != splitter.shape[2:]
        got = storage.finish()
        for name, want in executor.run(splitter.graph, arrays).items():
            assert np.array_equal(got[name], want), (seed, name, lengths)
    assert spatial_cuts > count / 2


def test_a_piece_has_the_halos_of_all_the_steps_and_no_more():
    steps = ok.pipeline()
    opened = steps.max_pool2d(steps.min_pool2d(np.zeros((100, 100)), 5, 1, 2), 7, 1, 3)
    splitter, _ = planned(steps, opened)
    assert splitter.piece((range(40, 50), range(10))).reads == {"input_0": [(range(35, 55), range(15))]}


@pytest.mark.parametrize("shape", [(), (50,), (4, 3, 5, 2, 6, 7)], ids=str)
def test_arithmetic_is_cut_along_every_axis_with_no_halo(shape):
    steps = ok.pipeline()
    x = steps.input(np.zeros(shape))
    splitter, _ = planned(steps, steps.where(x > 1, x, 0).astype("uint8"))
    box = tuple(range(1, 2) for _ in shape)
    assert splitter.cuttable_axes(shape) == list(range(len(shape)))
    assert splitter.piece(box).reads == {"input_0": [box]}


X = np.random.default_rng(0).integers(0, 9, (2, 2, 96, 120)).astype("float64")
WEIGHT = np.ones((2, 1, 3, 3))


def circular_then_halved(ops):
    return [ops.max_pool2d(ops.max_pool2d(X[:1, :1], 3, 1, 1, padding_mode="circular"), 2)]


def less_the_halved(ops):
    return [X[:1, :1, ::2, ::2] - circular_then_halved(ops)[0] / 4]


def unrelated_steps(ops):
    return [ops.max_pool2d(X, 2), ops.min_pool1d(X.ravel(), 5)]


def pooled_indices(ops):
    return [ops.median_pool2d(ops.max_pool2d(X[0, 0], 2, return_indices=True)[1], 3)]


def with_gradients(ops):
    small = X.reshape(48, 2, 20, 24)
    peaks, where = ops.max_pool2d(ops.depthwise_conv2d(small, WEIGHT, padding=1), 2, return_indices=True)
    return ops.depthwise_conv2d_backward(
        ops.max_pool2d_backward(peaks, where, small.shape, 2), small, WEIGHT, padding=1
    )


@pytest.mark.parametrize("in_files", [False, True])
@pytest.mark.parametrize(
    "chain", [circular_then_halved, less_the_halved, unrelated_steps, pooled_indices, with_gradients]
)
def test_any_pipeline_runs_within_an_executors_limit(chain, in_files, tmp_path, monkeypatch):
    monkeypatch.setattr(sizing, "PIECE_BYTES", 20_000)
    monkeypatch.setattr(sizing, "BYTES_PER_CALL", 1)
    steps, executor = ok.pipeline(), Reference(most_bytes=50_000)
    splitter, arrays = planned(steps, *chain(steps))
    name, spec = next(iter(splitter.checked.outputs.items()))
    targets = {name: np.memmap(tmp_path / "out", spec.dtype, "w+", shape=spec.shape)} if in_files else {}
    got = Driver(executor).run(splitter, arrays, targets)
    for array, want in zip(got.values(), chain(ok), strict=True):
        assert_identical(np.asarray(array), want)
    assert {name == "pipeline" for name, _ in executor.seen} == {chain is with_gradients}
