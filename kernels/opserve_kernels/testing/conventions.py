"""This module lists what other libraries compute under the same names.

A result that follows one of them is no accident.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opserve_core.errors import ArgumentError
from opserve_core.geometry.padding_modes import PaddingMode
from opserve_core.operators import OPERATORS
from opserve_core.operators.problem import Problem
from opserve_core.statistics.extremes import Minimum
from opserve_core.statistics.ranks import Quantile
from opserve_kernels.reference.windows import sorted_windows

from .answers import Answer, Exact, Question, Summed, answers_to

Answers: TypeAlias = Mapping[str, Answer]
Conventions: TypeAlias = Iterator[tuple[str, Answers]]  # Each is a convention in words, with its results.

_PADDINGS = {
    "zeros": 'holds zeros, which SciPy calls "constant"',
    "symmetric": 'mirrors the input with its edge cell, which SciPy calls "reflect" and takes by default',
    "reflect": 'mirrors the input without its edge cell, which SciPy calls "mirror"',
    "replicate": 'repeats the edge cell, which SciPy calls "nearest"',
    "circular": 'goes round the input, which SciPy calls "wrap"',
}


def _indices_if_the_last_wins(question: Question, problem: Problem) -> NDArray[Any]:
    """Pool each value's rank, with its position to settle ties."""
    input = question.tensors["input"]
    distinct, ranks = np.unique(input.astype(np.float64) if input.dtype.kind == "V" else input, return_inverse=True)
    ranks = ranks.reshape(input.shape)
    if isinstance(problem.statistic, Minimum):
        ranks = np.where(input != input, len(distinct), -ranks)  # NaN wins either way
    keys = ranks * input.size + np.arange(input.size).reshape(input.shape)
    keys = -keys if isinstance(problem.statistic, Minimum) else keys
    if problem.missing:
        unused = int(keys.max()) + 1
        keys, question = np.where(problem.missing.matches(input), unused, keys), question.with_options(nodata=unused)
    if question.options.get("axes") is None:  # As integers, the keys could be taken for a colour picture.
        question = question.with_options(data_format=problem.data_format.letters, output_layout=None)
    return question.with_tensors(input=keys).results()["indices"]


def _in_own_order(volumes: NDArray[Any], problem: Problem) -> NDArray[Any]:
    """Return a result over `(N, C, D, H, W)`, with the caller's axes."""
    order, shape = problem.data_format.order, problem.outputs["output"].shape
    return volumes.reshape([shape[at] for at in order]).transpose(np.argsort(order))


def _of_extremes(question: Question, problem: Problem, right: Answers) -> Conventions:
    def offset_as_in_onnx(indices: NDArray[Any]) -> Exact:
        volumes, plane_cells = problem.data_format.view(indices), np.prod([axis.size for axis in problem.axes])
        starts = plane_cells * np.arange(np.prod(volumes.shape[:2])).reshape(*volumes.shape[:2], 1, 1, 1)
        return Exact(_in_own_order(np.where(volumes < 0, volumes, volumes + starts), problem))

    onnx = "ONNX's indices, which count through the whole tensor; here they count within one plane"
    yield onnx, {"indices": offset_as_in_onnx(right["indices"].values)}
    if not problem.padding_mode:  # A mode's cells have no positions of their own to settle ties.
        last_wins = "ties going to the last cell; here the first wins"
        of_the_last = _indices_if_the_last_wins(question, problem)
        yield last_wins, {"indices": Exact(of_the_last)}
        yield f"{onnx}; and with {last_wins}", {"indices": offset_as_in_onnx(of_the_last)}


def _of_medians(question: Question, problem: Problem, right: Answers) -> Conventions:
    medians = problem.data_format.view(right["output"].values).copy()
    input = problem.data_format.view(question.tensors["input"])
    for box, cells, counts in sorted_windows(problem, input, medians.shape):
        stays = problem.missing.matches(medians[box]) if problem.missing else False
        stays = stays | (medians[box] != medians[box])
        medians[box] = np.where(stays, medians[box], np.take_along_axis(cells, counts // 2, 2)[:, :, 0])
    upper = "the upper of two middles, as in SciPy; here it is the lower"
    yield upper, {"output": Exact(_in_own_order(medians, problem))}


def _of_convolutions(question: Question, tolerance: float | None) -> Conventions:
    weight = question.tensors["weight"]
    spatial = tuple(range(2, weight.ndim))
    flipped = dict(answers_to(question.with_tensors(weight=np.flip(weight, spatial)), tolerance))
    if isinstance(sums := flipped.get("grad_weight"), Summed):
        values, magnitudes, rounding, allowed = (np.flip(array, spatial) for array in sums[:4])
        flipped["grad_weight"] = Summed(values, magnitudes, rounding, allowed)
    yield "a flipped kernel, as in a true convolution; here it is not flipped", flipped


def _other_options(problem: Problem) -> Iterator[tuple[str, dict[str, Any]]]:
    fields = OPERATORS[problem.name].definition.fields()
    if "count_include_pad" in fields:
        for counts, words in ((True, "padding counted as zeros"), (False, "padding left out of the divisor")):
            yield f"{words}, as with count_include_pad={counts}", {"count_include_pad": counts}
    if "truncate" in fields:
        yield "a filter that reaches 3 sigmas, as OpenCV's does for uint8; here that is truncate=3", {"truncate": 3}
        yield "a filter that reaches 4 sigmas, as SciPy's does; here that is truncate=4", {"truncate": 4}
    if "ddof" in fields:
        yield "a divisor of n, as in NumPy and xarray; here that is ddof=0", {"ddof": 0}
        yield "a divisor of n - 1, as in PyTorch and pandas; here that is ddof=1", {"ddof": 1}
    if "padding_mode" in fields and PaddingMode.ZEROS.if_padded(problem.axes):
        for mode, words in _PADDINGS.items():
            yield f'padding that {words}; here that is padding_mode="{mode}"', {"padding_mode": mode}
    if problem.missing:
        other = "fill" if problem.missing.keeps_holes else "keep"
        yield f'holes="{other}"', {"holes": other}
    if problem.footprint is not None:
        mirrored = np.flip(problem.footprint).reshape(problem.footprint.shape[-problem.rank :])
        yield "a mirrored footprint, as in SciPy's grey_dilation; here it is not mirrored", {"footprint": mirrored}


def conventions(question: Question, right: Answers, tolerance: float | None) -> Conventions:
    problem = question.problem()
    if problem.statistic and problem.statistic.has_indices:
        yield from _of_extremes(question, problem, right)
    elif problem.statistic == Quantile(0.5):
        yield from _of_medians(question, problem, right)
    elif "weight" in problem.inputs:
        yield from _of_convolutions(question, tolerance)
    for words, options in _other_options(problem):
        with contextlib.suppress(ArgumentError):  # Not every call can take each of the other options.
            yield words, answers_to(question.with_options(**options), tolerance)
