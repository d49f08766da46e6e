"""What a type checker must make of the SDK. mypy checks this file with the source; nothing runs it."""

from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

from opserve_client import AsyncClient, Client, Ref, TensorInfo

Array = NDArray[Any]


def blocking(ops: Client, x: Array, flag: bool) -> None:
    assert_type(ops.max_pool2d(x, np.int64(3), padding=[(0, 1), (1, 0)]), Array)
    assert_type(ops.max_pool3d(x, 3, return_indices=True), tuple[Array, Array])
    assert_type(ops.max_pool1d(x, 3, return_indices=flag), Array | tuple[Array, Array])
    assert_type(ops.max_unpool2d(x, x, output_size=x.shape), Array)
    assert_type(ops.depthwise_conv2d_backward(x, x, x), tuple[Array, Array, Array])
    assert_type(ops.shape.max_pool2d(TensorInfo((1, 4, 4)), 2), TensorInfo)
    steps = ops.pipeline()
    y, indices = assert_type(steps.max_pool2d(x, 2, return_indices=True), tuple[Ref, Ref])
    assert_type(steps.run(steps.max_unpool2d(y, indices, 2)), Array)
    assert_type(steps.run(y, indices), tuple[Array, ...])
    ops.max_pool2d(x, 2, strides=2)  # type: ignore[call-overload]
    ops.depthwise_conv2d(y, x)  # type: ignore[arg-type]


async def awaited(ops: AsyncClient, x: Array) -> None:
    assert_type(await ops.max_pool2d(x, 3), Array)
    assert_type(await ops.max_pool2d(x, 3, return_indices=True), tuple[Array, Array])
    assert_type(await ops.shape.depthwise_conv1d(x, x), TensorInfo)
    assert_type(await ops.devices(), dict[str, Any])
    steps = ops.pipeline()
    assert_type(await steps.run(steps.max_pool2d(x, 2)), Array)
