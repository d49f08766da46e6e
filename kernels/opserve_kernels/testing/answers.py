"""A call's right results, and how far from them a result may be."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from opserve_core.dtypes import FLOAT_DTYPES, sum_dtype
from opserve_core.errors import ArgumentError, shown
from opserve_core.operators import Operator
from opserve_core.problem import Problem, is_parameter
from opserve_core.splitting.pieces import Arrays
from opserve_core.tensors import TensorSpec
from opserve_core.windows import taps_per_window
from opserve_kernels.api.one_off import compute
from opserve_kernels.reference.backend import NumpyBackend

SUM_EPSILONS = 16  # any sum may be off by this many epsilons of its terms' total magnitude


class Question(NamedTuple):
    """A call, with its tensors in memory."""

    operator: Operator
    tensors: Arrays
    options: Mapping[str, Any]

    def problem(self) -> Problem:
        specs = {name: TensorSpec.of(array) for name, array in self.tensors.items()}
        return self.operator.problem(**specs, **self.options)

    def results(self) -> Arrays:
        return compute(self.problem(), self.tensors, NumpyBackend())  # however large: kernels cannot judge themselves

    def with_tensors(self, **tensors: NDArray[Any]) -> "Question":
        return self._replace(tensors={**self.tensors, **tensors})

    def with_options(self, **options: Any) -> "Question":
        return self._replace(options={**self.options, **options})


class Exact(NamedTuple):
    values: NDArray[Any]

    def wrong(self, yours: NDArray[Any]) -> NDArray[np.bool_]:
        right = self.values
        if right.dtype == bool:
            return np.asarray((yours.view(np.uint8) != 0) != right)
        bits = f"u{right.itemsize}"
        differ = yours.astype(right.dtype, copy=False).view(bits) != right.view(bits)
        return np.asarray(differ & ~((yours != yours) & (right != right)))


class Summed(NamedTuple):
    values: NDArray[np.float64]
    magnitudes: NDArray[np.float64]  # the sums of the terms' magnitudes
    rounding: NDArray[np.float64]  # of the result to its dtype
    allowed: NDArray[np.float64]  # the rounding included

    def errors(self, yours: NDArray[Any]) -> NDArray[np.float64]:
        """Infinite where only one side is a number."""
        rounded = self.values.astype(yours.dtype)  # a sum may round to infinity
        same = (np.isinf(rounded) & (yours == rounded)) | ((yours != yours) & np.isnan(self.values))
        errors = np.nan_to_num(np.abs(yours.astype(np.float64) - self.values), nan=np.inf, posinf=np.inf)
        return np.asarray(np.where(same, 0, errors))

    def wrong(self, yours: NDArray[Any]) -> NDArray[np.bool_]:
        errors = self.errors(yours)
        return np.asarray(np.isinf(errors) | (errors > self.allowed))

    def tolerances_needed(self, yours: NDArray[Any]) -> NDArray[np.float64]:
        errors = self.errors(yours)
        excess = np.where(np.isinf(errors), np.inf, np.fmax(errors - self.rounding, 0))
        return np.asarray(np.where(np.isinf(excess) | (excess == 0), excess, excess / self.magnitudes))


def _terms_in(name: str, problem: Problem) -> int:
    """The most that one element of a result sums."""
    if is_parameter(name):
        return problem.inputs["grad_output"].size // problem.outputs[name].shape[0]
    taps = taps_per_window(problem.axes)
    if name == "grad_input" and "weight" in problem.inputs:
        return taps * problem.inputs["weight"].shape[0] // problem.volume("input").shape[1]
    return taps


def _sums(question: Question, dtype: np.dtype[Any], tolerance: float | None) -> dict[str, Summed]:
    wide = {name: array.astype(np.float64) for name, array in question.tensors.items() if name != "indices"}
    exact = question.with_tensors(**wide).results()
    absolute = question.with_tensors(**{name: np.abs(array) for name, array in wide.items()}).results()
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    epsilon, problem = float(np.finfo(sum_dtype(dtype)).eps), question.problem()
    sums = {}
    for name, values in exact.items():
        magnitudes = np.abs(absolute[name])
        rounding = float(limits.eps) / 2 * np.abs(values) + float(limits.smallest_subnormal)
        if tolerance is None:
            # Each addition rounds a running total of about the result's size, and those errors add up as a random walk.
            slack = epsilon * (SUM_EPSILONS * magnitudes + math.sqrt(_terms_in(name, problem)) / 2 * np.abs(values))
        else:
            slack = tolerance * magnitudes
        sums[name] = Summed(values, magnitudes, rounding, rounding + slack)
    return sums


def answers_to(question: Question, tolerance: float | None) -> Mapping[str, Exact | Summed]:
    problem = question.problem()
    dtype = next(iter(problem.outputs.values())).dtype
    if tolerance is not None and not (isinstance(tolerance, int | float | np.floating) and 0 <= tolerance < math.inf):
        rule = "give a number that is not negative, such as 1e-3"
        raise ArgumentError(f"tolerance {shown(tolerance)}: {rule}", "tolerance")
    if not problem.definition.is_exact and dtype in FLOAT_DTYPES:
        return _sums(question, dtype, tolerance)
    if tolerance is not None:
        rule = "is exact, and is compared bit for bit; drop the tolerance"
        raise ArgumentError(f"{problem.name} of {dtype} {rule}", "tolerance")
    return {name: Exact(values) for name, values in question.results().items()}
