"""This module has a request for each operator, with the results that the oracle gives."""

import operator as compare
import statistics

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from harness import oracle
from harness.calls import sample

SIZES = {1: (11,), 2: (6, 7), 3: (4, 5, 6)}
DTYPES = [
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "uint8",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint16",
    "uint32",
    "uint64",
    "bool",
]


def ranked(x, rank, pick):
    """Apply `pick` to sorted discs three cells across, with stride 2, symmetric padding and 0 as a missing cell."""
    padded = np.pad(x, [(0, 0)] * 2 + [(1, 1)] * rank, "symmetric")
    disc = np.abs(np.indices([3] * rank) - 1).sum(0) <= 1
    windows = sliding_window_view(padded, disc.shape, range(2, 2 + rank))
    windows = windows[:, :, *[slice(None, None, 2)] * rank, disc]
    return np.apply_along_axis(lambda cells: pick(sorted(cells[cells != 0]) or np.zeros(1, x.dtype)), -1, windows)


def cases(rank):
    """Return the request and the results of each operator of a rank."""
    x, weight, bias = sample((2, 3, *SIZES[rank])), sample((6, 1, *[3] * rank), seed=1), sample((6,), seed=2)
    window, fields = [(3, 2, 1, 1, 1)] * rank, {"kernel_size": 3, "stride": 2, "padding": 1}
    y, indices = oracle.max_pool(x, window)
    convolved = oracle.depthwise_conv(x, weight, bias, window).astype(np.float32)
    gradient = sample(convolved.shape, seed=3)
    gradients = [part.astype(np.float32) for part in oracle.depthwise_conv_backward(gradient, x, weight, window)]
    quarters = oracle.mean_windows(SIZES[rank], window, divisor_override=4)
    means, (least, least_at) = (
        oracle.means(x, quarters).astype(np.float32),
        oracle.max_pool(x, window, beats=compare.lt),
    )
    outs = [size - 1 for size in SIZES[rank]]  # Every window is then two cells long, so that means are exact.
    adaptive = oracle.adaptive_windows(SIZES[rank], outs)
    pairs, (most, most_at) = {cell: (real, len(real)) for cell, real in adaptive.items()}, oracle.picks(x, adaptive)
    labels = sample(x.shape, "uint8") % 4
    neighbours = [1] * (rank - 1) + [2]  # The standard deviation of two cells is half of their distance.
    heights, sigmas = (10 * x).astype(np.int16), [0.4, 0.6, 0.9][-rank:]  # Rounded sums are the same on every back end.
    smoothed = np.rint(oracle.gaussian(heights, sigmas, truncate=2)).astype(np.int16)
    with_gaps = fields | {"footprint": "disc", "padding_mode": "symmetric", "nodata": 0}
    return {
        f"medianpool{rank}d": ({"input": x, **with_gaps}, {"output": ranked(x, rank, statistics.median_low)}),
        f"quantilepool{rank}d": (
            {"input": x, "q": 0.75, **with_gaps},
            {"output": ranked(x, rank, lambda cells: cells[3 * (len(cells) - 1) // 4])},
        ),
        f"stdpool{rank}d": ({"input": x, "kernel_size": neighbours, "stride": 1}, {"output": np.abs(np.diff(x)) / 2}),
        f"gaussian{rank}d": ({"input": heights, "sigma": sigmas, "truncate": 2}, {"output": smoothed}),
        f"modepool{rank}d": ({"input": labels, **with_gaps}, {"output": ranked(labels, rank, statistics.mode)}),
        f"maxpool{rank}d": ({"input": x, **fields}, {"output": y, "indices": indices}),
        f"maxunpool{rank}d": (
            {"input": y, "indices": indices, "output_size": x.shape, **fields},
            {"output": oracle.max_unpool(y, indices, SIZES[rank])},
        ),
        f"depthwise_conv{rank}d": ({"input": x, "weight": weight, "bias": bias, **fields}, {"output": convolved}),
        f"avgpool{rank}d": ({"input": x, **fields, "divisor_override": 4}, {"output": means}),
        f"avgpool{rank}d_backward": (
            {"grad_output": y, "input_shape": x.shape, **fields, "divisor_override": 4},
            {"grad_input": oracle.means_backward(y, quarters, x.shape).astype(np.float32)},
        ),
        f"minpool{rank}d": ({"input": x, **fields}, {"output": least, "indices": least_at}),
        f"minpool{rank}d_backward": (
            {"grad_output": y, "indices": least_at, "input_shape": x.shape, **fields},
            {"grad_input": oracle.max_pool_backward(y, least_at, x.shape).astype(np.float32)},
        ),
        f"adaptive_maxpool{rank}d": ({"input": x, "output_size": outs}, {"output": most, "indices": most_at}),
        f"adaptive_maxpool{rank}d_backward": (
            {"grad_output": most, "indices": most_at, "input_shape": x.shape},
            {"grad_input": oracle.max_pool_backward(most, most_at, x.shape).astype(np.float32)},
        ),
        f"adaptive_avgpool{rank}d": (
            {"input": x, "output_size": outs},
            {"output": oracle.means(x, pairs).astype(np.float32)},
        ),
        f"adaptive_avgpool{rank}d_backward": (
            {"grad_output": most, "input_shape": x.shape},
            {"grad_input": oracle.means_backward(most, pairs, x.shape).astype(np.float32)},
        ),
        f"maxpool{rank}d_backward": (
            {"grad_output": y, "indices": indices, "input_shape": x.shape, **fields},
            {"grad_input": oracle.max_pool_backward(y, indices, x.shape).astype(np.float32)},
        ),
        f"maxunpool{rank}d_backward": ({"grad_output": x, "indices": indices}, {"grad_input": y}),
        f"depthwise_conv{rank}d_backward": (
            {"grad_output": gradient, "input": x, "weight": weight, **fields},
            dict(zip(("grad_input", "grad_weight", "grad_bias"), gradients, strict=True)),
        ),
    }


CASES = cases(1) | cases(2) | cases(3)
