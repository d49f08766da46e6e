"""The readable definition of every operator. It takes any valid problem and compiles nothing.

Tensors are `(N, C, D, H, W)` here. A patch array is `(n, c, taps, d, h, w)`: some taps of a block of outputs.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .backend import HostBackend, Launch
from .blocks import blocks
from .geometry import Axis
from .index_check import check_indices
from .problems import Problem
from .tensors import sum_dtype, volume_shape

Tensor: TypeAlias = NDArray[Any]
Box: TypeAlias = tuple[slice, ...]

BLOCK_CELLS = 1 << 16
BYTES_PER_CELL = 96  # bounds the temporaries that are alive at once


def _cells(box: Box) -> int:
    return math.prod(part.stop - part.start for part in box)


def _tap_blocks(kernel: Sequence[int], box: Box) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """For each block of taps in scan order: the box's coordinates and the taps', broadcasting to (taps, d, h, w)."""
    cells = list(np.ogrid[box[2:]])
    for part in blocks(kernel, BLOCK_CELLS // _cells(box)):
        yield cells, [tap.reshape(-1, 1, 1, 1) for tap in np.mgrid[part]]


def _boxes(shape: Sequence[int]) -> Iterator[Box]:
    return blocks(shape, BLOCK_CELLS // 8)


def _gather(tensor: Tensor, batch: slice, channels: Tensor, at: Sequence[Tensor]) -> Tensor:
    """Patches from positions `at`, with zeros for those outside the tensor."""
    inside = [np.clip(position, 0, size - 1) for position, size in zip(at, tensor.shape[2:], strict=True)]
    where: tuple[Any, ...] = (batch, channels.reshape(-1, 1, 1, 1, 1), *inside)
    values = tensor[where].astype(sum_dtype(tensor.dtype))
    return np.where((inside[0] == at[0]) & (inside[1] == at[1]) & (inside[2] == at[2]), values, 0)


def _conv_patches(axes: Sequence[Axis], input: Tensor, multiplier: int, box: Box) -> Iterator[tuple[Any, Tensor]]:
    """Each block of taps, as an index into the box's part of a weight, with its patches."""
    for cells, taps in _tap_blocks([axis.kernel for axis in axes], box):
        at = [a.stride * cell - a.before + a.dilation * tap for a, cell, tap in zip(axes, cells, taps, strict=True)]
        yield (box[1], 0, *taps), _gather(input, box[0], np.r_[box[1]] // multiplier, at)


def _real_tap(axis: Axis, cell: Tensor, tap: Tensor) -> Tensor:
    """Where each window's n-th real tap is. Past the last it repeats that one, which changes no maximum."""
    start = cell * axis.stride - axis.before
    first = np.where(start < 0, start % axis.dilation, start)
    last = np.minimum(start + axis.extent, axis.size) - 1
    return np.asarray(first + np.minimum(tap, (last - first) // axis.dilation) * axis.dilation)


def pool(axes: Sequence[Axis], input: Tensor, output: Tensor, indices: Tensor | None = None) -> None:
    real_taps = [min(axis.kernel, -(-axis.size // axis.dilation)) for axis in axes]
    for box in _boxes(output.shape):
        best = where = None
        for cells, taps in _tap_blocks(real_taps, box):
            at = list(map(_real_tap, axes, cells, taps))
            cut: tuple[Any, ...] = (*box[:2], *at)
            patches = input[cut]
            flat = np.broadcast_to((at[0] * axes[1].size + at[1]) * axes[2].size + at[2], patches.shape)
            if best is not None and where is not None:
                patches, flat = np.concatenate([best, patches], 2), np.concatenate([where, flat], 2)
            winner = patches.argmax(2, keepdims=True)  # the first maximum
            is_nan = patches != patches
            if is_nan.any():
                last_nan = patches.shape[2] - 1 - is_nan[:, :, ::-1].argmax(2, keepdims=True)
                winner = np.where(is_nan.any(2, keepdims=True), last_nan, winner)
            best, where = np.take_along_axis(patches, winner, 2), np.take_along_axis(flat, winner, 2)
        output[box] = np.squeeze(np.asarray(best), 2)
        if indices is not None:
            indices[box] = np.squeeze(np.asarray(where), 2)


def _targets(indices: Tensor, box: Box, plane: Sequence[int]) -> tuple[Tensor, ...]:
    """The coordinates that a block of indices points at."""
    batch, channel, *_ = np.ogrid[box]
    return batch, channel, *np.unravel_index(np.ascontiguousarray(indices[box], np.int64), plane)


def unpool(axes: Sequence[Axis], input: Tensor, indices: Tensor, output: Tensor) -> None:
    output[...] = 0
    for box in _boxes(input.shape):
        # NumPy does not say which of several writes to one cell lands, so keep only the last.
        flat = np.ravel_multi_index(_targets(indices, box, output.shape[2:]), output.shape).ravel()[::-1]
        cells, last = np.unique(flat, return_index=True)
        output[np.unravel_index(cells, output.shape)] = input[box].ravel()[::-1][last]


def unpool_backward(axes: Sequence[Axis], grad_output: Tensor, indices: Tensor, grad_input: Tensor) -> None:
    for box in _boxes(indices.shape):
        grad_input[box] = grad_output[_targets(indices, box, grad_output.shape[2:])]


def pool_backward(axes: Sequence[Axis], grad_output: Tensor, indices: Tensor, grad_input: Tensor) -> None:
    for planes in blocks(grad_input.shape[:2], BLOCK_CELLS // math.prod(grad_input.shape[2:])):
        sums = np.zeros(grad_input[planes].shape, sum_dtype(grad_input.dtype))
        for box in _boxes(indices[planes].shape):
            np.add.at(sums, _targets(indices[planes], box, sums.shape[2:]), grad_output[planes][box].astype(sums.dtype))
        grad_input[planes] = sums


def conv(axes: Sequence[Axis], input: Tensor, weight: Tensor, output: Tensor, bias: Tensor | None = None) -> None:
    for box in _boxes(output.shape):
        sums = np.zeros(output[box].shape, sum_dtype(output.dtype))
        if bias is not None:
            sums += bias[box[1], None, None, None].astype(sums.dtype)
        for taps, patches in _conv_patches(axes, input, len(weight) // input.shape[1], box):
            sums += (patches * weight[taps].astype(sums.dtype)).sum(2)
        output[box] = sums


def conv_input_gradient(axes: Sequence[Axis], grad_output: Tensor, weight: Tensor, grad_input: Tensor) -> None:
    multiplier = len(weight) // grad_input.shape[1]
    for box in _boxes(grad_input.shape):
        sums = np.zeros(grad_input[box].shape, sum_dtype(grad_input.dtype))
        # An input channel feeds `multiplier` outputs; they are summed like one more axis of taps.
        for cells, (copy, *taps) in _tap_blocks([multiplier, *weight.shape[2:]], box):
            at, reached = [], np.True_
            for axis, cell, tap in zip(axes, cells, taps, strict=True):
                window, missed = np.divmod(cell + axis.before - axis.dilation * tap, axis.stride)
                reached = reached & (missed == 0) & (window >= 0) & (window < axis.out)
                at.append(np.clip(window, 0, axis.out - 1))
            channels = np.r_[box[1]].reshape(-1, 1, 1, 1, 1) * multiplier + copy
            terms = grad_output[box[0], channels, *at].astype(sums.dtype) * weight[channels, 0, *taps].astype(
                sums.dtype
            )
            sums += np.where(reached, terms, 0).sum(2)
        grad_input[box] = sums


def conv_backward(
    axes: Sequence[Axis],
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    grad_input: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
) -> None:
    conv_input_gradient(axes, grad_output, weight, grad_input)
    weight_sums, bias_sums = np.zeros(weight.shape), np.zeros(len(weight))
    for box in _boxes(grad_output.shape):
        gradient = grad_output[box].astype(np.float64)
        bias_sums[box[1]] += gradient.sum((0, 2, 3, 4))
        for taps, patches in _conv_patches(axes, input, len(weight) // input.shape[1], box):
            weight_sums[taps] += (patches * gradient[:, :, None]).sum((3, 4, 5), keepdims=True).sum(0)
    grad_weight[...], grad_bias[...] = weight_sums, bias_sums


_DEFINITIONS: dict[str, Callable[..., None]] = {
    definition.__name__: definition
    for definition in (pool, unpool, conv, pool_backward, unpool_backward, conv_backward)
}


def as_volumes(tensors: Mapping[str, Tensor], rank: int) -> dict[str, Tensor]:
    """Views as `(N, C, D, H, W)`; a bias stays as it is."""
    return {name: t if t.ndim == 1 else t.reshape(volume_shape(t.shape, rank)) for name, t in tensors.items()}


class NumpyBackend(HostBackend):
    def prepare(self, problem: Problem) -> Launch:
        def launch(tensors: Mapping[str, Tensor]) -> None:
            if "indices" in problem.inputs:
                check_indices(problem, tensors["indices"])
            with np.errstate(all="ignore"):
                _DEFINITIONS[problem.kind](problem.axes, **as_volumes(tensors, problem.rank))

        sums = 0
        if problem.kind == "pool_backward":
            sums = 8 * math.prod(axis.size for axis in problem.axes)
        elif problem.kind == "conv_backward":
            sums = 16 * problem.inputs["weight"].size
        return Launch(launch, sums + min(problem.work, BLOCK_CELLS) * BYTES_PER_CELL)
