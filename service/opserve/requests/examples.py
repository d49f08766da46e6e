"""A small request for each operator at any rank. All describe a window of 2 on an input whose sides are 4."""

import itertools
from typing import Any, TypeAlias

Request: TypeAlias = dict[str, Any]


def _counting(rank: int, side: int) -> Request:
    return {"dtype": "float32", "shape": [1, 1] + [side] * rank, "data": list(range(1, side**rank + 1))}


def _last_taps(rank: int) -> Request:
    corners = itertools.product((1, 3), repeat=rank)
    flat = [sum(at * 4**axis for axis, at in enumerate(reversed(corner))) for corner in corners]
    return _counting(rank, 2) | {"dtype": "int64", "data": flat}


def max_pool(rank: int) -> Request:
    return {"input": _counting(rank, 4), "kernel_size": 2}


def max_unpool(rank: int) -> Request:
    return {"input": _counting(rank, 2), "indices": _last_taps(rank), "kernel_size": 2}


def depthwise_conv(rank: int) -> Request:
    return {"input": _counting(rank, 4), "weight": _counting(rank, 2), "stride": 2}


def max_pool_backward(rank: int) -> Request:
    return max_unpool_backward(rank) | {
        "grad_output": _counting(rank, 2),
        "input_shape": [1, 1] + [4] * rank,
        "kernel_size": 2,
    }


def max_unpool_backward(rank: int) -> Request:
    return {"grad_output": _counting(rank, 4), "indices": _last_taps(rank)}


def depthwise_conv_backward(rank: int) -> Request:
    return {"grad_output": _counting(rank, 2)} | depthwise_conv(rank)


def pipeline() -> Request:
    return {
        "tensors": {"x": _counting(2, 4), "w": _counting(2, 3)},
        "steps": [
            {"name": "conv", "op": "depthwise_conv2d", "input": "x", "weight": "w", "padding": 1},
            {"name": "pool", "op": "maxpool2d", "input": "conv.output", "kernel_size": 2},
            {"name": "up", "op": "maxunpool2d", "input": "pool.output", "indices": "pool.indices", "kernel_size": 2},
        ],
        "outputs": ["up.output"],
    }
