"""The samples with which PyTorch tests its own operators, forward and backward."""

import warnings

import pytest
import torch
from hypothesis import settings

from opserve_client._providers import Provider
from opserve_client._torch.operators import TORCH_OPERATORS
from opserve_core.operators import OPERATORS

our_profile = settings.get_current_profile_name()
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from torch.testing._internal.common_methods_invocations import op_db
settings.load_profile(our_profile)  # that import loads PyTorch's own

pytestmark = pytest.mark.parity

INFOS = {info.name.removeprefix("nn.functional."): info for info in op_db if not info.variant_test_name}
FORWARD = [operator for operator in OPERATORS.values() if operator.definition.gradient]
MOST_SAMPLES = 300  # over HTTP; max pooling has thousands, which differ in small ways


def arguments_of(operator, sample):
    """By name. A convolution's channels become groups of their own, with the sample's geometry."""
    names = [name for name in operator.definition.fields() if name != "data_format"]
    arguments = dict(zip(names, (sample.input, *sample.args), strict=False)) | sample.kwargs
    if "weight" in arguments:
        channels, weight = arguments["input"].shape[-operator.rank - 1], arguments["weight"]
        arguments.pop("groups", None)
        arguments["weight"] = torch.randn(2 * channels, 1, *weight.shape[2:], dtype=weight.dtype, requires_grad=True)
        if arguments.get("bias") is not None:
            arguments["bias"] = torch.randn(2 * channels, dtype=weight.dtype, requires_grad=True)
        arguments.setdefault("bias", None)
    if "indices" in operator.results:
        arguments.setdefault("return_indices", False)
    return arguments


def by_pytorch(operator, function, arguments):
    if "weight" in arguments:
        return function(**arguments, groups=arguments["input"].shape[-operator.rank - 1])
    if operator.name.startswith("min"):
        results = function(**arguments | {"input": -arguments["input"]})
        return (-results[0], results[1]) if arguments["return_indices"] else -results
    return function(**arguments)


def with_gradients(results, arguments):
    results = results if isinstance(results, tuple) else (results,)
    inputs = [value for value in arguments.values() if getattr(value, "requires_grad", False)]
    weights = torch.rand(results[0].shape, dtype=results[0].dtype, generator=torch.Generator().manual_seed(0))
    return *results, *torch.autograd.grad(results[0], inputs, weights)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("operator", FORWARD, ids=lambda operator: operator.name)
def test_samples(ops, operator, dtype):
    torch.manual_seed(0)
    name = operator.function_name.replace("min_", "max_").removeprefix("depthwise_")
    samples = list(INFOS[name].sample_inputs("cpu", dtype, requires_grad=True))
    assert samples
    in_process = not hasattr(ops, "url")
    for sample in samples[:: 1 if in_process else 1 + len(samples) // MOST_SAMPLES]:
        arguments = arguments_of(operator, sample)
        want = with_gradients(by_pytorch(operator, getattr(torch.nn.functional, name), arguments), arguments)
        got = with_gradients(TORCH_OPERATORS[operator.name].call(Provider(ops), arguments), arguments)
        tolerance = 1e-4 if dtype == torch.float32 else 1e-12
        torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)
        if operator.definition.is_exact:
            assert torch.equal(got[0], want[0])
