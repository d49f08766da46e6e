"""In process, a converted model's CUDA tensors stay on their GPU."""

import pytest
import torch

import opserve_kernels
from tests.kernels.cuda.requirements import real_gpu
from tests.parity.networks import each_layer, output_and_gradients, pair, sample

pytestmark = [pytest.mark.parity, pytest.mark.usefixtures("fresh_start")]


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
