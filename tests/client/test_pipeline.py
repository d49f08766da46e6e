import msgpack
import numpy as np
import pytest

import opserve_kernels
from harness.server import running_server
from opserve_client import Client, InvalidArgumentError, OpserveError, nn
from tests.client.scripted import refuse
from tests.compare import assert_identical

X = np.random.default_rng(0).integers(-9, 9, (2, 3, 8, 8)).astype("float32")
WEIGHT = np.arange(27, dtype="float32").reshape(3, 1, 3, 3)


def conv_pool_unpool(ops):
    pooled, indices = ops.max_pool2d(ops.depthwise_conv2d(X, WEIGHT, padding=1), 2, return_indices=True)
    return ops.max_unpool2d(pooled, indices, 2), pooled


def test_the_same_code_builds_a_pipeline_and_makes_direct_calls(ops):
    steps = ops.pipeline(device="cpu", output_layout="channels_last")
    (restored, pooled), want = conv_pool_unpool(steps), conv_pool_unpool(ops)
    for got, array in zip(steps.run(restored, pooled, restored), [*want, want[0]], strict=True):
        np.testing.assert_array_equal(got, array, strict=True)
        assert got.transpose(0, 2, 3, 1).flags.carray


def test_a_pipeline_runs_again_on_what_its_arrays_then_hold(ops):
    x, steps = np.zeros((1, 2, 2), "float32"), ops.pipeline()
    largest = nn.MaxPool2d(2, ops=steps)(x)
    for value in (3, 7):
        x[0, 1, 0] = value
        assert steps.run(largest).item() == value


def test_each_array_travels_once_and_none_of_a_refused_step(fake):
    fake.script = [refuse(500, "internal")]
    with Client(fake.url) as ops:
        steps = ops.pipeline()
        with pytest.raises(InvalidArgumentError):
            steps.depthwise_conv2d(X + 1, "no weight")
        outputs = steps.depthwise_conv2d(steps.depthwise_conv2d(X, WEIGHT), WEIGHT), steps.max_pool2d(X, 2)
        with pytest.raises(OpserveError):
            steps.run(*outputs)
    (seen,) = fake.seen
    assert [tensor["data"] for tensor in msgpack.unpackb(seen.body)["tensors"].values()] == [
        X.tobytes(),
        WEIGHT.tobytes(),
    ]


def test_a_mistake_names_its_step_and_field(ops):
    steps = ops.pipeline()
    last = steps.max_pool2d(steps.max_pool2d(X, 2), 3, padding=2)
    with pytest.raises(InvalidArgumentError, match="step_1") as refusal:
        steps.run(last)
    assert refusal.value.field.endswith("padding")


@pytest.mark.parametrize(
    ("field", "mistake"),
    [
        ("input", lambda ops, ref: ops.pipeline().max_pool2d(ref, 2)),
        ("input", lambda ops, ref: ops.max_pool2d(ref, 2)),
        ("outputs", lambda ops, ref: ops.pipeline().run(ref)),
        ("outputs", lambda ops, ref: ops.pipeline().run(X)),
        ("other", lambda ops, ref: ref + "2"),
        ("other", lambda ops, ref: ref + 10**30),
        ("dtype", lambda ops, ref: ref.astype("text")),
        ("input", lambda ops, ref: bool(ref > 0)),
        ("device", lambda ops, ref: ops.pipeline().max_pool2d(X, 2, device=0)),
    ],
)
def test_misuse_is_refused_before_sending(connect, fake, field, mistake):
    ops = connect(fake.url)
    with pytest.raises(InvalidArgumentError) as refusal:
        mistake(ops, ops.pipeline().max_pool2d(X, 2))
    assert (refusal.value.field, fake.seen) == (field, [])


@pytest.fixture(scope="module")
def tight_url():
    limits = "--max-body-bytes", 40_000, "--max-output-bytes", 60_000
    with running_server("--cpu-backend", "numpy", "--allow-shared-memory", *limits) as server:
        yield server.url


@pytest.mark.parametrize("shared_memory", [False, True])
@pytest.mark.parametrize("padding_mode", ["reflect", "circular"], ids=["together", "step by step"])
def test_arithmetic_past_the_limits_is_cut(tight_url, shared_memory, padding_mode):
    image = np.random.default_rng(0).integers(0, 999, (300, 280)).astype("uint16")

    def run(steps):
        halved = steps.avg_pool2d(steps.max_pool2d(image, 3, 1, 1, padding_mode=padding_mode), 2)
        contrast = halved - steps.min_pool2d(image, 2)
        return steps.run(steps.where(contrast > 700, contrast * np.float32(0.3), -np.inf).astype("uint8"))

    with Client(tight_url, shared_memory=shared_memory) as ops:
        assert_identical(run(ops.pipeline()), run(opserve_kernels.pipeline()))


def test_a_data_format_holds_for_every_step(ops):
    mask = np.random.default_rng(0).random((9, 8, 3)) > 0.3
    steps = ops.pipeline(data_format="HWC")
    opened = steps.run(steps.max_pool2d(steps.min_pool2d(mask, 3, 1, 1), 3, 1, 1))
    want = ops.max_pool2d(ops.min_pool2d(mask.transpose(2, 0, 1), 3, 1, 1), 3, 1, 1)
    np.testing.assert_array_equal(opened, want.transpose(1, 2, 0), strict=True)
    assert steps.run(steps.max_pool2d(mask, 3, data_format="CHW")).shape == (9, 2, 1)
