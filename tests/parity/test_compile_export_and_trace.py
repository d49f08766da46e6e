"""A converted model compiles, exports and traces, and its graphs call the `ops` that it was given."""

import copy
import gc

import pytest
import torch
from torch import nn

import opserve_client.torch as ours
import opserve_kernels
from opserve_client import Client, InvalidArgumentError, UnauthorizedError
from opserve_client.torch import convert, revert
from tests.parity.networks import (
    assert_same_with_gradients,
    network,
    pair,
    sample,
)

pytestmark = [pytest.mark.parity, pytest.mark.usefixtures("fresh_start")]


@pytest.mark.parametrize("channels_last", [False, True])
def test_compile_as_one_graph(ops, channels_last):
    original, converted = pair(network(), ops)
    assert_same_with_gradients(torch.compile(converted, fullgraph=True), original, sample(2, channels_last, side=21))


def test_a_compiled_graph_serves_other_sizes():
    original, converted = pair(network(), opserve_kernels)
    compiled = torch.compile(converted, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_with_gradients(compiled, original, sample(2, batch=3, side=21))
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch, side in ((5, 30), (2, 43)):
            assert_same_with_gradients(compiled, original, sample(2, batch=batch, side=side))


def test_compiled_layers_of_one_class_keep_their_own_windows():
    x = sample(2)
    for kernel in (2, 3, 4):
        layer = torch.compile(ours.MaxPool2d(kernel, ops=opserve_kernels), fullgraph=True, backend="aot_eager")
        assert torch.equal(layer(x), nn.MaxPool2d(kernel)(x))


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_free_sizes_and_gradients_afterwards(ops, strict):
    original, converted = pair(network(), ops)
    free = {0: torch.export.Dim("batch"), 2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC}
    with torch.no_grad():
        exported = torch.export.export(converted, (sample(2, side=21).detach(),), dynamic_shapes=[free], strict=strict)
    assert_same_with_gradients(exported.module(), original, sample(2, batch=3, side=34))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_tracing_records_the_calls_and_not_their_answers(ops):
    original, converted = pair(network(), ops)
    assert_same_with_gradients(torch.fx.symbolic_trace(converted), original, sample(2, side=26))
    unpool, indices = ours.MaxUnpool1d(2, ops=ops), torch.tensor([[0, 3]])
    with pytest.raises(InvalidArgumentError, match="freeze"):
        torch.jit.trace(lambda x: unpool(x, indices, [5]), torch.ones(1, 2))
    del original[1], converted[1]
    assert_same_with_gradients(torch.jit.trace(converted, sample(2, side=21)), original, sample(2, batch=3, side=26))


IN_THIS_PROCESS = {
    "deepcopy": lambda model, x: copy.deepcopy(model),
    "compile": lambda model, x: torch.compile(model, fullgraph=True, backend="aot_eager"),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "jit.trace": torch.jit.trace,
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("use", IN_THIS_PROCESS.values(), ids=IN_THIS_PROCESS)
def test_the_given_client_is_called_even_after_the_model_is_gone(server_url, wrong_server, monkeypatch, use):
    monkeypatch.setenv("OPSERVE_URL", wrong_server.url)
    x = torch.randn(1, 2, 8, 8)
    derived = use(convert(nn.Sequential(nn.MaxPool2d(2), ours.MaxPool2d(2)), Client(server_url)), x)
    gc.collect()
    assert torch.equal(derived(x), nn.MaxPool2d(4)(x))
    assert not wrong_server.requests


FORMS_OF_A_PROGRAM = {
    "program": lambda program, change: change(program).module(),
    "module": lambda program, change: change(program.module()),
    "unflattened": lambda program, change: change(torch.export.unflatten(program)),
    "inside a model": lambda program, change: change(nn.Sequential(program.module(), nn.AvgPool2d(1))),
}
each_form = pytest.mark.parametrize("form", FORMS_OF_A_PROGRAM.values(), ids=FORMS_OF_A_PROGRAM)


@each_form
def test_convert_gives_an_exported_program_new_ops_and_revert_refuses_it(server_url, wrong_server, kernel_calls, form):
    x, model = torch.randn(1, 2, 8, 8), convert(nn.Sequential(nn.MaxPool2d(2)), Client(wrong_server.url))
    program = torch.export.export(model, (x,))
    with pytest.raises(InvalidArgumentError, match="revert the original model"):
        form(program, revert)
    changed = form(program, lambda each: convert(each, Client(server_url)))
    gc.collect()
    assert torch.equal(changed(x), nn.MaxPool2d(2)(x))
    assert (kernel_calls[0], wrong_server.requests) == ("max_pool2d", [])


@pytest.mark.parametrize("form", ["program", "module", "unflattened"])
def test_a_program_that_was_exported_unconverted_is_refused(form):
    program = torch.export.export(nn.Sequential(nn.MaxPool2d(2)), (torch.randn(1, 2, 8, 8),))
    with pytest.raises(InvalidArgumentError, match="convert the model first"):
        FORMS_OF_A_PROGRAM[form](program, convert)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_torchscript_is_refused():
    traced = torch.jit.trace(nn.Sequential(ours.MaxPool2d(2, ops=opserve_kernels)), torch.randn(1, 2, 8, 8))
    for change in (convert, revert):
        with pytest.raises(InvalidArgumentError, match="trace it again"):
            change(nn.Sequential(traced, nn.MaxPool2d(2)))
    with pytest.raises(InvalidArgumentError, match="the model that it was made from"):
        convert(torch.jit.script(nn.MaxPool2d(2)))


def test_a_compiled_model_follows_convert_and_revert(client, wrong_server, kernel_calls):
    model, x = convert(nn.Sequential(nn.MaxPool2d(2)), Client(wrong_server.url)), torch.randn(1, 2, 8, 8)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with pytest.raises(UnauthorizedError):
        compiled(x)
    assert torch.equal(convert(compiled, client)(x), revert(compiled)(x))
    assert (kernel_calls, len(wrong_server.requests)) == (["max_pool2d"], 1)
