"""Every interface gives the same bits for the same call, and the same kind of error for the same mistake."""

import asyncio
import subprocess
import sys

import dask.array
import numpy as np
import pytest
import zarr

import opserve_client
import opserve_kernels as ok
from harness.calls import call
from opserve_client import AsyncClient, Client
from opserve_client.dask import lazy
from opserve_core.operators import OPERATORS
from tests.compare import assert_identical

X = np.random.default_rng(0).standard_normal((256, 256), np.float32)
CALLS = {
    "mean": ("avgpool2d", X, {"kernel_size": 3, "stride": 1}),
    "wide mean": ("avgpool2d", X, {"kernel_size": 15, "stride": 2, "padding": "same"}),
    "adaptive mean": ("adaptive_avgpool2d", X, {"output_size": 100}),
    "sum": ("avgpool2d", (X * 50).astype("int8"), {"kernel_size": 4, "divisor_override": 1}),
    "share": ("avgpool2d", X > 0, {"kernel_size": 4, "output_dtype": "float64"}),
    "deviation": ("stdpool2d", X, {"kernel_size": 7, "stride": 1, "ddof": 1}),
    "Gaussian": ("gaussian2d", X, {"sigma": 1.5, "truncate": 3}),
    "quantile": ("quantilepool2d", X, {"kernel_size": 5, "stride": 1, "q": 0.2}),
}


def function_of(ops, route):
    return getattr(ops, OPERATORS[route].function_name)


def by_pipeline(ops, route, x, options):
    steps = ops.pipeline()
    return steps.run(function_of(steps, route)(x, **options))


def by_async_client(url, route, x, options):
    async def run():
        async with AsyncClient(url) as ops:
            return await function_of(ops, route)(x, **options)

    return asyncio.run(run())


def by_command(folder, route, x, options, *flags):
    np.save(folder / "x.npy", x)
    flags += tuple(text for name, value in options.items() for text in (f"--{name}", str(value)))
    command = [sys.executable, "-c", "from opserve.cli import main; main()", "run", route, *flags]
    subprocess.run([*command, "--input", folder / "x.npy", "-o", folder / "y.npy"], check=True, capture_output=True)
    return np.load(folder / "y.npy")


@pytest.fixture(scope="module")
def client(server_url):
    with Client(server_url) as client:
        yield client


@pytest.fixture
def python_interfaces(client):
    return {
        "function": lambda route, x, options: function_of(ok, route)(x, **options),
        "plan": lambda route, x, options: function_of(ok, route).plan(x, **options)(x),
        "Zarr": lambda route, x, options: function_of(ok, route)(zarr.array(x), **options),
        "pipeline": lambda *call: by_pipeline(ok, *call),
        "client": lambda route, x, options: function_of(client, route)(x, **options),
        "async client": lambda *call: by_async_client(client.url, *call),
        "client's pipeline": lambda *call: by_pipeline(client, *call),
        "Dask": lambda route, x, options: function_of(lazy(ok), route)(dask.array.asarray(x), **options).compute(),
        "Dask on a client": lambda route, x, options: function_of(lazy(client), route)(x, **options).compute(),
    }


@pytest.mark.parametrize(("route", "x", "options"), CALLS.values(), ids=CALLS)
def test_every_interface_gives_the_same_bits(python_interfaces, server_url, tmp_path, route, x, options):
    interfaces = python_interfaces | {
        "HTTP": lambda route, x, options: call(f"{server_url}/{route}", {"input": x, **options})["output"],
        "command": lambda *call: by_command(tmp_path, *call),
    }
    if options.get("kernel_size") == 3:  # Each command takes a second to start.
        interfaces["command with a URL"] = lambda *call: by_command(tmp_path, *call, "--url", server_url)
    want = function_of(ok, route)(x, **options)
    for name, run in interfaces.items():
        print(name)
        assert_identical(run(route, x, options), want)


def peaks_and_contrast(steps, x):
    x = steps.input(x)
    top_hat = x - steps.max_pool2d(steps.min_pool2d(x, 5, 1, "same"), 5, 1, "same")
    is_peak = (x == steps.max_pool2d(x, 3, 1, "same")) & (top_hat > np.float64(0.1))
    return is_peak, steps.where(is_peak, top_hat * 99.5, -np.inf).astype(np.uint8), 1 / top_hat + np.int32(3)


def test_arithmetic_gives_numpys_bits_at_every_interface(client):
    top_hat = X - ok.max_pool2d(ok.min_pool2d(X, 5, 1, "same"), 5, 1, "same")
    is_peak = np.equal(X, ok.max_pool2d(X, 3, 1, "same")) & (top_hat > np.float64(0.1))
    with np.errstate(divide="ignore"):
        wanted = is_peak, (top_hat * 99.5 * is_peak).round().clip(0, 255).astype(np.uint8), 1 / top_hat + np.int32(3)
    with Client(client.url, encoding="json") as json_client:
        for ops, x in [(ok, X), (ok, zarr.array(X)), (client, X), (client, zarr.array(X)), (json_client, X)]:
            steps = ops.pipeline()
            for got, want in zip(steps.run(*peaks_and_contrast(steps, x)), wanted, strict=True):
                assert_identical(got, want)


def test_one_class_catches_a_bad_argument_at_every_interface(python_interfaces):
    assert opserve_client.ArgumentError is ok.ArgumentError
    for run in python_interfaces.values():
        with pytest.raises(ok.ArgumentError, match="kernel_size") as refusal:
            run("maxpool2d", X, {"kernel_size": 0})
        assert refusal.value.field == "kernel_size"


def test_a_misspelt_keyword_names_the_function(client):
    for ops in (ok, client, client.shape, client.pipeline(), lazy(ok)):
        with pytest.raises(TypeError, match=r"^max_pool2d\(\) got an unexpected keyword argument 'strides'"):
            ops.max_pool2d(X, 2, strides=1)
