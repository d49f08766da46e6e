"""In process, kernels run on PyTorch's own threads."""

import functools
import multiprocessing
import os
import threading

import pytest
import torch
from torch import nn

import opserve_client.torch as ours
import opserve_kernels
from opserve_client.torch import convert
from tests.parity.networks import each_layer, output_and_gradients, sample

pytestmark = [pytest.mark.parity, pytest.mark.usefixtures("fresh_start")]


@each_layer
def test_results_do_not_depend_on_pytorchs_threads(build, request):
    layer, x, results = convert(build(2), ops=opserve_kernels), sample(2, batch=8, side=150), []
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    for threads in (1, 2):
        torch.set_num_threads(threads)
        results.append(output_and_gradients(layer, x))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    layer, x = ours.MaxPool2d(2, ops=opserve_kernels), torch.randn(8, 16, 64, 64)
    layer(x)
    child = multiprocessing.get_context("fork").Process(target=layer, args=(x,), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_bad_index_is_refused_on_pytorchs_threads():
    x, indices = torch.ones(8, 16, 64, 64), torch.zeros(8, 16, 64, 64, dtype=torch.int64)
    indices[-1, -1, -1, -1] = 1 << 20
    with pytest.raises(ValueError, match="1048576"):
        ours.MaxUnpool2d(2, ops=opserve_kernels)(x, indices)


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="needs Linux's list of threads")
def test_no_threads_are_made_from_step_to_step(kernel_calls, request):
    request.addfinalizer(lambda: (torch.set_num_threads(1), opserve_kernels.set_num_threads(threads)))
    threads, layer, seen = opserve_kernels.get_num_threads(), convert(nn.MaxPool2d(2), opserve_kernels), []
    torch.set_num_threads(4)
    opserve_kernels.set_num_threads(2)
    for _ in range(3):
        layer(torch.ones(8, 16, 64, 64).relu()).relu()
        seen.append(set(map(int, os.listdir("/proc/self/task"))) - {each.native_id for each in threading.enumerate()})
    assert seen[2] <= seen[0]
