"""What other libraries compute under the same names. A result that follows one of them is no accident."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opserve_core.operators import averages, extremes
from opserve_core.problem import Problem

from .answers import Exact, Question, Summed, answers_to

Answers: TypeAlias = Mapping[str, Exact | Summed]
Conventions: TypeAlias = Iterator[tuple[str, Answers]]  # each one in words, with its results


def _indices_if_the_last_wins(question: Question, problem: Problem) -> NDArray[Any]:
    """Pool each value's rank, with its position to settle ties."""
    input = question.tensors["input"]
    distinct, ranks = np.unique(input.astype(np.float64) if input.dtype.kind == "V" else input, return_inverse=True)
    ranks = ranks.reshape(input.shape)
    if problem.definition is extremes.MinPool:
        ranks = np.where(input != input, len(distinct), -ranks)  # NaN wins either way
    keys = ranks * input.size + np.arange(input.size).reshape(input.shape)
    keys = -keys if problem.definition is extremes.MinPool else keys
    return question.with_tensors(input=keys).results()["indices"]


def _touches_padding(problem: Problem) -> NDArray[np.bool_]:
    """For each window, over the three spatial axes."""
    bounds = [axis.bounds(np.arange(axis.out)) for axis in problem.axes]
    along = [(start < 0) | (end > axis.size) for (start, end), axis in zip(bounds, problem.axes, strict=True)]
    return np.asarray(functools.reduce(np.logical_or.outer, along))


def _of_extremes(question: Question, problem: Problem, right: Answers) -> Conventions:
    def offset_as_in_onnx(indices: NDArray[Any]) -> Exact:
        indices = indices.astype(np.int64, order="C")
        volumes, plane_cells = problem.data_format.view(indices), np.prod([axis.size for axis in problem.axes])
        volumes += plane_cells * np.arange(np.prod(volumes.shape[:2])).reshape(*volumes.shape[:2], 1, 1, 1)
        return Exact(indices)

    onnx = "ONNX's indices, which count through the whole tensor; here they count within one plane"
    last_wins = "ties going to the last cell; here the first wins"
    of_the_last = _indices_if_the_last_wins(question, problem)
    yield onnx, {"indices": offset_as_in_onnx(right["indices"].values)}
    yield last_wins, {"indices": Exact(of_the_last)}
    yield f"{onnx}; and with {last_wins}", {"indices": offset_as_in_onnx(of_the_last)}

    output = right["output"].values.copy()
    volumes = problem.data_format.view(output)
    loses_to_zero = volumes > 0 if problem.definition is extremes.MinPool else volumes < 0
    volumes[loses_to_zero & _touches_padding(problem)] = 0
    yield "padding that holds zeros; here padding never wins", {"output": Exact(output)}


def _of_convolutions(question: Question, tolerance: float | None) -> Conventions:
    weight = question.tensors["weight"]
    spatial = tuple(range(2, weight.ndim))
    flipped = dict(answers_to(question.with_tensors(weight=np.flip(weight, spatial)), tolerance))
    if "grad_weight" in flipped:
        flipped["grad_weight"] = Summed(*(np.flip(array, spatial) for array in flipped["grad_weight"]))
    yield "a flipped kernel, as in a true convolution; here it is not flipped", flipped
    zero_padded = question.with_options(padding_mode="zeros")
    yield "padding that holds zeros, whatever the padding_mode", answers_to(zero_padded, tolerance)


def conventions(question: Question, right: Answers, tolerance: float | None) -> Conventions:
    problem = question.problem()
    if issubclass(problem.definition, extremes.Extreme):
        yield from _of_extremes(question, problem, right)
    elif "weight" in problem.inputs:
        yield from _of_convolutions(question, tolerance)
    elif problem.definition in (averages.AvgPool, averages.AvgPoolBackward):
        for counts, words in ((True, "padding counted as zeros"), (False, "padding left out of the divisor")):
            other = question.with_options(count_include_pad=counts)
            yield f"{words}, as with count_include_pad={counts}", answers_to(other, tolerance)
