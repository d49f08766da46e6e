import msgpack
import numpy as np
import pytest

from opserve_client import Client, InvalidArgumentError, OpserveError, nn
from tests.client.scripted import refuse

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
        ("device", lambda ops, ref: ops.pipeline().max_pool2d(X, 2, device=0)),
    ],
)
def test_misuse_is_refused_before_sending(connect, fake, field, mistake):
    ops = connect(fake.url)
    with pytest.raises(InvalidArgumentError) as refusal:
        mistake(ops, ops.pipeline().max_pool2d(X, 2))
    assert (refusal.value.field, fake.seen) == (field, [])


def test_a_data_format_holds_for_every_step(ops):
    mask = np.random.default_rng(0).random((9, 8, 3)) > 0.3
    steps = ops.pipeline(data_format="HWC")
    opened = steps.run(steps.max_pool2d(steps.min_pool2d(mask, 3, 1, 1), 3, 1, 1))
    want = ops.max_pool2d(ops.min_pool2d(mask.transpose(2, 0, 1), 3, 1, 1), 3, 1, 1)
    np.testing.assert_array_equal(opened, want.transpose(1, 2, 0), strict=True)
    assert steps.run(steps.max_pool2d(mask, 3, data_format="CHW")).shape == (9, 2, 1)
