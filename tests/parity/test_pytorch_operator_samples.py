"""The samples with which PyTorch tests its own operators, forward and backward."""

import functools
import random
import sys

import pytest
import torch
from torch.testing import make_tensor

import opserve_kernels
from opserve_client import InvalidArgumentError
from opserve_client._providers import Provider
from opserve_client._torch.operators import TORCH_OPERATORS
from opserve_core.operators import OPERATORS
from tests.parity.pytorch_samples import op_db

pytestmark = [pytest.mark.parity, pytest.mark.filterwarnings("ignore:Using padding='same'")]

INFOS = {(info.name.removeprefix("nn.functional."), info.variant_test_name): info for info in op_db}
FORWARD = [operator for operator in OPERATORS.values() if operator.definition.gradient]
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 2e-2}
each_operator = pytest.mark.parametrize("operator", FORWARD, ids=lambda operator: operator.name)


def name_in_pytorch(operator):
    return operator.function_name.replace("min_", "max_").removeprefix("depthwise_")


def samples_of(info, dtype, most):
    """At most so many. Max pooling has thousands, which differ in small ways."""
    torch.manual_seed(0)  # once: seeding for each sample takes longer than running it
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=dtype.is_floating_point, set_seed=False))
    assert samples
    return random.Random(0).sample(samples, min(most, len(samples)))


def named(operator, sample):
    names = [name for name in operator.definition.fields() if name not in ("data_format", "axes")]
    return dict(zip(names, (sample.input, *sample.args), strict=False)) | sample.kwargs


def arguments_of(operator, sample):
    """By name. A convolution's channels become groups of their own, with the sample's geometry."""
    arguments = named(operator, sample)
    if "weight" in arguments:
        channels, weight = arguments["input"].shape[-operator.rank - 1], arguments["weight"]
        arguments.pop("groups", None)
        draw = functools.partial(
            make_tensor, dtype=weight.dtype, device="cpu", low=-2, high=2, requires_grad=weight.requires_grad
        )
        arguments["weight"] = draw(2 * channels, 1, *weight.shape[2:])
        if arguments.get("bias") is not None:
            arguments["bias"] = draw(2 * channels)
        arguments.setdefault("bias", None)
    if "indices" in operator.results:
        arguments.setdefault("return_indices", False)
    return arguments


def by_pytorch(operator, arguments):
    function = getattr(torch.nn.functional, name_in_pytorch(operator))
    if "weight" in arguments:
        return function(**arguments, groups=arguments["input"].shape[-operator.rank - 1])
    if operator.name.startswith("min"):
        reverse = torch.neg if arguments["input"].is_floating_point() else torch.bitwise_not  # -x would overflow
        results = function(**arguments | {"input": reverse(arguments["input"])})
        return (reverse(results[0]), results[1]) if arguments["return_indices"] else reverse(results)
    return function(**arguments)


def with_gradients(results, arguments):
    results = results if isinstance(results, tuple) else (results,)
    inputs = [value for value in arguments.values() if getattr(value, "requires_grad", False)]
    weights = torch.rand(results[0].shape, generator=torch.Generator().manual_seed(0)).bfloat16()  # exact in any type
    return *results, *(torch.autograd.grad(results[0], inputs, weights.to(results[0].dtype)) if inputs else ())


def widened(value):
    """PyTorch's own sums in half types round at every step."""
    return value.double() if torch.is_tensor(value) and value.dtype in (torch.float16, torch.bfloat16) else value


def assert_as_pytorch(ops, operator, sample):
    arguments = arguments_of(operator, sample)
    wide, dtype = {name: widened(value) for name, value in arguments.items()}, sample.input.dtype
    want = with_gradients(by_pytorch(operator, wide), wide)
    want = [tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in want]
    got = with_gradients(TORCH_OPERATORS[operator.name].call(Provider(ops), arguments), arguments)
    torch.testing.assert_close(list(got), want, rtol=TOLERANCES.get(dtype, 0), atol=TOLERANCES.get(dtype, 0))
    if operator.is_exact:
        assert torch.equal(got[0], want[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@each_operator
def test_samples(ops, operator, dtype):
    most = sys.maxsize if ops is opserve_kernels else 300
    for sample in samples_of(INFOS[name_in_pytorch(operator), ""], dtype, most):
        assert_as_pytorch(ops, operator, sample)


@each_operator
def test_samples_with_gaps_and_of_other_variants(operator):
    for info in (info for (name, _), info in INFOS.items() if name == name_in_pytorch(operator)):
        for sample in samples_of(info, torch.float32, 20):
            assert_as_pytorch(opserve_kernels, operator, sample.noncontiguous())


@each_operator
def test_samples_of_every_other_dtype(operator):
    info = INFOS[name_in_pytorch(operator), ""]
    for dtype in info.supported_dtypes("cpu") - {torch.float32, torch.float64}:
        samples = samples_of(info, dtype, 6)
        if dtype.is_complex or (dtype == torch.int64 and not operator.is_exact):
            with pytest.raises(ValueError, match=str(dtype).removeprefix("torch.")):
                TORCH_OPERATORS[operator.name].call(Provider(opserve_kernels), arguments_of(operator, samples[0]))
            continue
        for sample in samples:
            assert_as_pytorch(opserve_kernels, operator, sample)


@each_operator
def test_what_pytorch_must_refuse_is_refused(ops, operator):
    errors = INFOS[name_in_pytorch(operator), ""].error_inputs("cpu")
    # PyTorch has no use for a plane without channels. Here it is an input like any other.
    samples = [error.sample_input for error in errors if error.sample_input.input.ndim != operator.rank]
    assert samples
    for sample in samples:
        arguments = named(operator, sample)
        arguments.pop("groups", None)
        with pytest.raises(opserve_kernels.ArgumentError if ops is opserve_kernels else InvalidArgumentError):
            getattr(ops, operator.function_name)(**arguments)


def test_samples_of_the_backward_operator(ops):
    info = INFOS["max_pool2d_with_indices_backward", ""]
    for sample in samples_of(info, torch.float64, 100):
        x, window = (
            sample.input.detach(),
            {name: value for name, value in sample.kwargs.items() if name != "return_indices"},
        )
        output, indices = torch.nn.functional.max_pool2d(x, **window, return_indices=True)
        got = ops.max_pool2d_backward(torch.ones_like(output), indices, x.shape, **window)
        torch.testing.assert_close(torch.as_tensor(got), info.op(x, **sample.kwargs), rtol=0, atol=0)
