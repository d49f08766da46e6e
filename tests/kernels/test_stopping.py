"""Calls that would take hours end when their flag is raised."""

import threading
import time

import numpy as np
import pytest

from opserve_kernels import Plan, TensorSpec
from opserve_kernels.cpu.backend import CpuBackend
from opserve_kernels.reference.backend import NumpyBackend
from opserve_kernels.runtime.stopping import StopFlag, Stopped
from tests import problems


def ones(*shape, dtype="float32"):
    return np.broadcast_to(np.ones((), dtype), shape)


ENDLESS = {
    "one huge window": (problems.max_pool, [ones(1, 1, 2**22, 2**22)], {"kernel_size": 2**22, "return_indices": True}),
    "a tall filter": (problems.depthwise_conv, [ones(1, 1, 6000, 6000), ones(1, 1, 3000, 3000)], {}),
    "a sparse filter": (problems.depthwise_conv, [ones(1, 1, 6000, 6000), ones(1, 1, 2000, 2000)], {"dilation": 2}),
    "one long row": (
        problems.max_unpool,
        [ones(1, 1, 1, 2**44), ones(1, 1, 1, 2**44, dtype="int32")],
        {"output_size": [1, 2]},
    ),
    "gradients": (
        problems.depthwise_conv_backward,
        [ones(1, 1, 2001, 2001), ones(1, 1, 4000, 4000), ones(1, 1, 2000, 2000)],
        {},
    ),
}


@pytest.mark.parametrize("backend", [CpuBackend(), NumpyBackend()], ids=["llvm", "numpy"])
@pytest.mark.parametrize(("rule", "tensors", "arguments"), ENDLESS.values(), ids=ENDLESS)
def test_a_raised_flag_ends_the_call(backend, rule, tensors, arguments):
    problem = rule(2, *map(TensorSpec.of, tensors), **arguments)
    for variant in backend.prepare(problem).variants:
        backend.kernels.get(variant)
    flag = StopFlag()
    threading.Timer(0.1, flag.stop).start()
    with flag.watched(), pytest.raises(Stopped):
        Plan(problem, backend)(*tensors)


@pytest.mark.parametrize("shape", [(2**22, 2**22), (2**14, 2**31 - 1)], ids=["square", "long rows"])
def test_a_raised_flag_ends_the_median_of_a_whole_plane(shape):
    backend, x = CpuBackend(), ones(1, 1, *shape)
    problem = problems.median_pool(2, TensorSpec.of(x), shape)
    (variant,) = backend.prepare(problem).variants
    backend.kernels.get(variant)
    flag = StopFlag()
    threading.Timer(0.1, flag.stop).start()
    with flag.watched(), pytest.raises(Stopped):
        Plan(problem, backend)(x)


@pytest.mark.parametrize("algorithm", ["network", "ranks"])
def test_a_median_stops_within_one_long_row(algorithm):
    """The whole row is one unit, which takes seconds. The flag is raised once its first result is written."""
    x = ones(1, 1, 6_000_000, dtype="float64")
    problem = problems.median_pool(1, TensorSpec.of(x), 127, 1, dilation=24_000)
    output, flag = np.zeros(problem.outputs["output"].shape), StopFlag()

    def stop_at_the_first_result():
        while not output[0, 0, 0]:
            time.sleep(0.001)
        flag.stop()

    threading.Thread(target=stop_at_the_first_result, daemon=True).start()
    with flag.watched(), pytest.raises(Stopped):
        CpuBackend(algorithm=algorithm).prepare(problem).run({"input": x, "output": output})
    assert not output[0, 0, -1]
