"""Calls that would take hours end when their flag is raised."""

import threading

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
