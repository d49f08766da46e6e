"""The layers are PyTorch's own kind of operator: they compile, export, trace, pickle and follow autocast."""

import copy
import functools
import io
import multiprocessing
import pickle
import subprocess
import sys

import httpx
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import opserve_client.torch as ours
import opserve_kernels
from harness.server import running_server
from opserve_client import Client, InvalidArgumentError
from opserve_client.torch import convert
from tests.kernels.cuda.requirements import real_gpu

pytestmark = pytest.mark.parity


@pytest.fixture(autouse=True)
def fresh(kernel_calls):
    torch.manual_seed(0)
    torch.compiler.reset()


class Unpooling(nn.Module):
    def __init__(self, rank, is_told_the_size=True):
        super().__init__()
        self.pool = getattr(nn, f"MaxPool{rank}d")(2, return_indices=True, ceil_mode=not is_told_the_size)
        self.unpool, self.is_told_the_size = getattr(nn, f"MaxUnpool{rank}d")(2), is_told_the_size

    def forward(self, x):
        pooled, indices = self.pool(x)
        return self.unpool(pooled, indices, output_size=x.shape if self.is_told_the_size else None)


LAYERS = {
    "max": lambda rank: getattr(nn, f"MaxPool{rank}d")(3, 2, 1, ceil_mode=True),
    "average": lambda rank: getattr(nn, f"AvgPool{rank}d")(3, 2, 1, count_include_pad=False),
    "adaptive max": lambda rank: getattr(nn, f"AdaptiveMaxPool{rank}d")((3, None, 1)[:rank]),
    "adaptive average": lambda rank: getattr(nn, f"AdaptiveAvgPool{rank}d")(2),
    "conv": lambda rank: getattr(nn, f"Conv{rank}d")(4, 8, 3, 2, 1, groups=4, padding_mode="reflect"),
    "same conv": lambda rank: getattr(nn, f"Conv{rank}d")(4, 4, 3, padding="same", groups=4, bias=False),
    "unpool": Unpooling,
    "unpool by default": lambda rank: Unpooling(rank, is_told_the_size=False),
}
each_layer = pytest.mark.parametrize("build", LAYERS.values(), ids=LAYERS)
each_rank = pytest.mark.parametrize("rank", [1, 2, 3])


def sample(rank, channels_last=False, batch=2, side=7):
    x = torch.randn(batch, *range(side, side + rank), 4).movedim(-1, 1)
    return (x if channels_last else x.contiguous()).requires_grad_()


def network():
    names = ["same conv", "unpool", "unpool by default", "max", "average", "conv", "adaptive max"]
    return nn.Sequential(*(LAYERS[name](2) for name in names))


def pair(model, ops):
    return model, convert(copy.deepcopy(model), ops=ops)


def output_and_gradients(model, x):
    output = model(x)
    return output, *torch.autograd.grad(output.square().sum(), [x, *model.parameters()])


def assert_same_with_gradients(got, want, x):
    torch.testing.assert_close(output_and_gradients(got, x), output_and_gradients(want, x), rtol=1e-4, atol=1e-4)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "opserve":
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


@each_layer
@pytest.mark.parametrize(("rank", "channels_last"), [(1, True), (2, False), (3, True)])
def test_opcheck(ops, build, rank, channels_last):
    x = sample(rank, channels_last)
    exported = torch.export.export(convert(build(rank), ops=ops), (x,)).module()
    with Recorder() as recorder:
        exported(x).sum().backward()
    assert len(recorder.calls) >= 2
    for operator, arguments in recorder.calls:
        is_forward = "backward" not in operator.name()
        leaves = [
            value.detach().requires_grad_(is_forward and value.is_floating_point()) if torch.is_tensor(value) else value
            for value in arguments
        ]
        torch.library.opcheck(operator, tuple(leaves))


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


def test_a_saved_program_runs_in_another_process_with_its_own_key(tmp_path):
    with running_server("--api-key", "secret") as server:
        model = convert(nn.MaxPool2d(2), ops=Client(server.url, api_key="secret"))
        torch.export.save(torch.export.export(model, (torch.rand(1, 1, 2, 2),)), tmp_path / "model.pt2")
        assert b"secret" not in (tmp_path / "model.pt2").read_bytes() + pickle.dumps(model)
        script = """import os, torch, opserve_client.torch
os.environ["OPSERVE_API_KEY"] = "secret"
assert torch.export.load("model.pt2").module()(torch.arange(4.0).view(1, 1, 2, 2)).item() == 3"""
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_pickling(ops):
    original, converted = pair(network(), ops)
    torch.save(converted, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same_with_gradients(loaded, original, sample(2, side=21))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_tracing_records_the_calls_and_not_their_answers(ops):
    original, converted = pair(network(), ops)
    assert_same_with_gradients(torch.fx.symbolic_trace(converted), original, sample(2, side=26))
    unpool, indices = ours.MaxUnpool1d(2, ops=ops), torch.tensor([[0, 3]])
    with pytest.raises(InvalidArgumentError, match="freeze"):
        torch.jit.trace(lambda x: unpool(x, indices, [5]), torch.ones(1, 2))
    del original[1], converted[1]
    assert_same_with_gradients(torch.jit.trace(converted, sample(2, side=21)), original, sample(2, batch=3, side=26))


@each_layer
@each_rank
def test_meta_tensors_need_no_service(build, rank):
    original, converted = pair(build(rank), Client(transport=httpx.MockTransport(pytest.fail)))
    x = sample(rank)
    result = converted.to("meta")(x.to("meta"))
    assert (result.shape, result.is_meta) == (original(x).shape, True)


def test_meta_tensors_are_checked():
    with pytest.raises(ValueError, match="padding 2 on the height"):
        ours.MaxPool2d(2, padding=2)(torch.empty(1, 1, 8, 8, device="meta"))
    with pytest.raises(InvalidArgumentError, match="4 channels"):
        ours.DepthwiseConv2d(4, 4, 3, device="meta")(torch.empty(1, 2, 8, 8, device="meta"))


@each_layer
@each_rank
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_gives_pytorchs_types(ops, build, rank, dtype):
    original, converted = pair(build(rank), ops)
    x = sample(rank)
    with torch.autocast("cpu"):
        got, want = converted(x.to(dtype)), original(x.to(dtype))
    torch.testing.assert_close(got, want, rtol=0.02, atol=0.02)
    got.sum().backward()
    assert all(tensor.grad.dtype == torch.float32 for tensor in (x, *converted.parameters()))


@each_layer
@each_rank
@pytest.mark.parametrize("with_gradients", [False, True])
def test_channels_last_is_kept_where_pytorch_has_it(ops, build, rank, with_gradients):
    layout = [torch.contiguous_format, torch.channels_last, torch.channels_last_3d][rank - 1]
    with torch.set_grad_enabled(with_gradients):
        assert convert(build(rank), ops=ops)(sample(rank, channels_last=True)).is_contiguous(memory_format=layout)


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


def test_a_layer_follows_its_arguments_from_call_to_call():
    x, indices, unpool = torch.ones(1, 1, 2), torch.tensor([[[0, 3]]]), ours.MaxUnpool1d(2, ops=opserve_kernels)
    assert [unpool(x, indices, np.array([size])).shape[-1] for size in (4, 5)] == [4, 5]
    conv = ours.DepthwiseConv1d(1, 1, 1, bias=False, ops=opserve_kernels).requires_grad_(False)
    for value, padding in ((2, 0), (3, 0), (3, 1)):
        conv.padding = padding
        conv.weight.fill_(value)
        assert conv(x).tolist() == [[[0] * padding + [value] * 2 + [0] * padding]]


def test_a_bad_index_is_refused_on_pytorchs_threads():
    x, indices = torch.ones(8, 16, 64, 64), torch.zeros(8, 16, 64, 64, dtype=torch.int64)
    indices[-1, -1, -1, -1] = 1 << 20
    with pytest.raises(ValueError, match="1048576"):
        ours.MaxUnpool2d(2, ops=opserve_kernels)(x, indices)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool], ids=str)
def test_the_plain_functions_read_and_write_tensors_and_give_arrays(dtype):
    x, out = torch.randn(2, 3, 8, 8).relu().to(dtype).transpose(2, 3), torch.empty(2, 3, 4, 4, dtype=dtype)
    result = opserve_kernels.max_pool2d(x, 2, out=out)
    assert (type(result), result.ctypes.data) == (np.ndarray, out.data_ptr())
    assert torch.equal(out.float(), nn.MaxPool2d(2)(x.float()))


def test_a_lazily_negated_tensor_is_not_read_without_its_sign():
    with pytest.raises(ValueError, match="resolve_neg"):
        opserve_kernels.max_pool1d(torch.tensor([1j, 2j]).conj().imag, 2)


@pytest.mark.gpu
@each_layer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_cuda_tensors_stay_on_their_gpu_and_stream(build, dtype):
    real_gpu()
    on_cpu, on_gpu = pair(build(2).to(dtype), opserve_kernels)
    on_cpu, on_gpu = on_cpu.double(), on_gpu.cuda()
    x = sample(2, side=12).to(dtype)
    source = x.detach().cuda()
    output_and_gradients(on_gpu, source.clone().requires_grad_())  # compiles the kernels
    late = torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # work on any other stream would find zeros
        got = output_and_gradients(on_gpu, late.copy_(source).requires_grad_())
        assert all(tensor.is_cuda for tensor in got)
        for tensor, want in zip(got, output_and_gradients(on_cpu, x.double()), strict=True):
            assert (tensor.cpu() - want).abs().max() <= 4 * torch.finfo(dtype).eps * want.abs().max()


@pytest.mark.parametrize("field", ["axes", "footprint", "padding_mode", "nodata", "min_count"])
def test_a_field_that_pytorch_lacks_is_refused(field):
    with pytest.raises(ValueError, match=f"takes no {field}"):
        torch.ops.opserve.avg_pool1d(torch.ones(1, 4), None, repr({"kernel_size": 2, field: 1}), "opserve_kernels")
