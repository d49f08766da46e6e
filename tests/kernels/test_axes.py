"""With `axes`, each plane gets what it would get as an image of an ordinary batch."""

import math
import pickle
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opserve_kernels as ok
from opserve_core.arrays.specs import reach
from opserve_core.errors import ArgumentError
from opserve_core.operators import OPERATORS
from opserve_kernels import TensorSpec
from opserve_kernels.lowering.axes import COST_OF_A_CALL, prepare
from opserve_kernels.reference.backend import NumpyBackend
from opserve_kernels.runtime.backend import Program
from opserve_kernels.runtime.stopping import StopFlag, Stopped
from tests.compare import assert_identical
from tests.kernels import strategies as some
from tests.kernels.backends import backend_named, solve


def problem_of(operator, tensors, **options):
    return operator.problem(**{name: TensorSpec.of(array) for name, array in tensors.items()}, **options)


def scrambled(array, rng):
    """The same values. Half the time its axes lie in another order, and some are reversed or have gaps."""
    if rng.random() < 0.5:
        return array.copy()
    order, steps = rng.permutation(array.ndim), rng.choice([1, 1, 1, -1, 2], array.ndim)
    storage = np.zeros((abs(steps) * array.shape)[order], array.dtype).transpose(np.argsort(order))
    view = storage[tuple(slice(None, None, step) for step in steps)]
    view[...] = array
    return view


@pytest.mark.parametrize("name", ["numpy", "llvm-general", "emulated-cuda-general"])
@settings(max_examples=25)
@given(rng=some.generators, rank=st.integers(1, 3), carried=st.lists(st.integers(1, 3), max_size=5))
def test_any_axes_equal_an_ordinary_batch(name, rng, rank, carried):
    count = rank + len(carried)
    axes, last = sorted(rng.choice(count, rank, replace=False).tolist()), range(-rank, 0)
    given_axes = [axis - count * int(rng.integers(2)) for axis in axes]

    def spread(batch):
        return np.moveaxis(batch.reshape(*carried, *batch.shape[2:]), last, axes)

    def check(family, tensors, **options):
        operator = OPERATORS[family.format(rank)]
        wanted = solve(NumpyBackend(), problem_of(operator, tensors, **options), tensors)
        tensors = {field: scrambled(spread(array), rng) for field, array in tensors.items()}
        options |= {"input_shape": spread(x).shape} if "input_shape" in options else {}
        problem = problem_of(operator, tensors, axes=given_axes, **options)
        for spec in problem.outputs.values():
            assert not spec.size or reach(spec) == (0, spec.size - 1), "a result has no gaps"
        for got, want in zip(solve(backend_named(name), problem, tensors), wanted, strict=True):
            assert_identical(got, spread(want))
        return wanted

    x = rng.integers(1, 99, (math.prod(carried), 1, *rng.integers(2, 6, rank))).astype("float32")
    pooled, indices = check("maxpool{}d", {"input": x}, kernel_size=2, stride=1)
    check("medianpool{}d", {"input": x}, kernel_size=3, padding=1, padding_mode="symmetric")
    check("maxunpool{}d", {"input": pooled, "indices": indices}, kernel_size=2, stride=1)
    check("maxunpool{}d_backward", {"grad_output": x, "indices": indices})
    window = {"input_shape": x.shape, "kernel_size": 2, "stride": 1}
    check("maxpool{}d_backward", {"grad_output": pooled, "indices": indices}, **window)
    check("avgpool{}d_backward", {"grad_output": pooled}, **window)


class Recorder(NumpyBackend):
    def __init__(self, on_run=lambda tensors: None):
        super().__init__()
        self.on_run = on_run

    def prepare(self, problem):
        self.problem = problem
        return Program(self.on_run, cost=7)


def test_carried_axes_become_views_with_the_innermost_as_channels():
    x, out, seen = np.zeros((9, 4, 5), "float32"), np.zeros((3, 4, 5), "float32"), {}
    backend = Recorder(seen.update)
    program = prepare(problem_of(OPERATORS["avgpool1d"], {"input": x}, kernel_size=3, axes=0), backend)
    program.run({"input": x, "output": out})
    assert backend.problem.inputs["input"] == TensorSpec((1, 20, 9), strides=(0, 1, 20))
    assert np.shares_memory(seen["input"], x) and np.shares_memory(seen["output"], out)
    assert program.cost == 7


def test_a_loop_over_groups_is_counted_and_stops():
    x, flag, runs = np.zeros((5, 2, 3, 2, 4), "float32"), StopFlag(), []
    backend = Recorder(lambda tensors: runs.append(flag.stop()))
    program = prepare(problem_of(OPERATORS["avgpool2d"], {"input": x}, kernel_size=1, axes=(1, 3)), backend)
    assert program.cost == 3 * 7 + 2 * COST_OF_A_CALL
    with flag.watched(), pytest.raises(Stopped):
        program.run({"input": x, "output": x.copy()})
    assert len(runs) == 1


@pytest.mark.parametrize(
    ("shape", "axes", "place"),
    [((3, 2, 1, 2, 4, 2, 2, 3), (3, 5), (2, 1, 0, 1, 3, 0, 1, 2)), ((2, 2, 1), (0, 1), (1, 0, 0))],
)
def test_a_bad_index_is_named_in_the_callers_axes(shape, axes, place):
    indices = np.zeros(shape, "int64")
    indices[place] = 16
    with pytest.raises(ArgumentError, match=re.escape(f"16 at indices{list(place)} is outside its plane")) as caught:
        ok.max_unpool2d(np.ones(shape, "float32"), indices, 2, axes=axes)
    assert pickle.loads(pickle.dumps(caught.value)).field == "indices"


def test_a_carried_axis_may_be_empty():
    assert ok.avg_pool1d(np.zeros((4, 0, 3), "float32"), 2, axes=0).shape == (2, 0, 3)


@pytest.mark.parametrize(
    ("shape", "options", "words"),
    [
        ((4, 4, 4), {"axes": 0}, "names 1, but a 2d window"),
        ((4, 4, 4), {"axes": (2, 0)}, "ascending"),
        ((4, 4, 4), {"axes": (2, -1)}, "different"),
        ((4, 4, 4), {"axes": (0, 3)}, "use -3 to 2"),
        ((4, 4, 4), {"axes": (0, True)}, "takes integers"),
        ((4, 4, 4), {"axes": (0, 1), "data_format": "HWC"}, "give one of them"),
        ((4, 4, 4), {"axes": (0, 1), "output_layout": "channels_last"}, "no channels"),
        ((4, 0, 4), {"axes": (0, 1)}, "empty axis"),
        ((2,) * 9, {"axes": (0, 1)}, "2 to 8"),
    ],
)
def test_bad_axes_are_refused(shape, options, words):
    with pytest.raises(ArgumentError, match=words):
        ok.max_pool2d(np.zeros(shape, "float32"), 2, **options)
