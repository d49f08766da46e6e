"""A call's right results, and how far from them a result may be."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from opserve_core.arrays.dtypes import FLOAT_DTYPES, limits
from opserve_core.arrays.specs import TensorSpec
from opserve_core.errors import ArgumentError, shown
from opserve_core.operators import Operator
from opserve_core.operators.missing import Missing
from opserve_core.operators.problem import Problem, is_parameter
from opserve_core.statistics.error_bounds import bound_of_a_sum
from opserve_kernels.lowering.axes import prepare
from opserve_kernels.reference.backend import NumpyBackend

Arrays: TypeAlias = dict[str, NDArray[Any]]


class Question(NamedTuple):
    """A call, with its tensors in memory."""

    operator: Operator
    tensors: Mapping[str, NDArray[Any]]
    options: Mapping[str, Any]

    def problem(self) -> Problem:
        specs = {name: TensorSpec.of(array) for name, array in self.tensors.items()}
        return self.operator.problem(**specs, **self.options)

    def results(self) -> Arrays:
        """Compute the results with the reference, however large they are, since kernels cannot judge themselves."""
        problem, backend = self.problem(), NumpyBackend()
        results = {name: backend.empty(spec) for name, spec in problem.outputs.items()}
        prepare(problem, backend).run({**self.tensors, **results})
        return results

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
    missing: Missing | None = None

    def errors(self, yours: NDArray[Any]) -> NDArray[np.float64]:
        """Infinite where only one side is a number, or only one is nodata."""
        rounded = self.values.astype(yours.dtype)  # a sum may round to infinity
        same = (np.isinf(rounded) & (yours == rounded)) | ((yours != yours) & np.isnan(self.values))
        errors = np.nan_to_num(np.abs(yours.astype(np.float64) - self.values), nan=np.inf, posinf=np.inf)
        errors = np.where(same, 0, errors)
        if self.missing:
            errors[self.missing.matches(yours) != self.missing.matches(self.values)] = np.inf
        return np.asarray(errors)

    def wrong(self, yours: NDArray[Any]) -> NDArray[np.bool_]:
        errors = self.errors(yours)
        return np.asarray(np.isinf(errors) | (errors > self.allowed))

    def tolerances_needed(self, yours: NDArray[Any]) -> NDArray[np.float64]:
        errors = self.errors(yours)
        excess = np.where(np.isinf(errors), np.inf, np.fmax(errors - self.rounding, 0))
        return np.asarray(np.where(np.isinf(excess) | (excess == 0), excess, excess / self.magnitudes))


class Rounded(NamedTuple):
    """Float sums, rounded to integers. One that is near a half may go either way."""

    values: NDArray[Any]
    least: NDArray[Any]
    most: NDArray[Any]

    def wrong(self, yours: NDArray[Any]) -> NDArray[np.bool_]:
        return np.asarray((yours < self.least) | (yours > self.most))


Answer: TypeAlias = Exact | Summed | Rounded


def _terms_in(name: str, problem: Problem) -> int:
    """The most that one element of a result sums."""
    if is_parameter(name):
        return problem.inputs["grad_output"].size // problem.outputs[name].shape[0]
    taps = problem.taps_per_window
    if name == "grad_input" and "weight" in problem.inputs:
        return taps * problem.inputs["weight"].shape[0] // problem.volume("input").shape[1]
    return taps


def _exact_sums_and_magnitudes(question: Question) -> tuple[Arrays, Arrays]:
    wide = {name: array.astype(np.float64) for name, array in question.tensors.items() if name != "indices"}
    absolute = {name: np.abs(array) for name, array in wide.items()}
    exact = of_magnitudes = question
    if missing := question.problem().missing:
        marker = -abs(missing.nodata)  # no other cell's magnitude equals it
        absolute["input"][missing.matches(wide["input"])] = marker
        exact, of_magnitudes = question.with_options(nodata=missing.nodata), question.with_options(nodata=marker)
    magnitudes = of_magnitudes.with_tensors(**absolute).results()
    return exact.with_tensors(**wide).results(), {name: np.abs(array) for name, array in magnitudes.items()}


def _with_gaps(means: Summed, missing: Missing, dtype: np.dtype[Any]) -> Summed:
    """A gap is exact. A mean that rounds to nodata moves to the next value, so it may be a step further off."""
    is_gap, neighbour = missing.matches(means.values), missing.neighbour(dtype)
    is_near = np.abs(means.values - missing.nodata) <= means.allowed
    step = np.where(is_near, abs(neighbour - missing.nodata), 0)
    values = np.where(missing.matches(means.values.astype(dtype)) & ~is_gap, neighbour, means.values)
    rounding, allowed = (np.where(is_gap, 0, margin + step) for margin in (means.rounding, means.allowed))
    return Summed(values, means.magnitudes, rounding, allowed, missing)


def _sums(question: Question, dtype: np.dtype[Any], tolerance: float | None) -> dict[str, Summed]:
    exact, all_magnitudes = _exact_sums_and_magnitudes(question)
    precision, problem = ml_dtypes.finfo(dtype), question.problem()  # type: ignore[no-untyped-call]
    sums = {}
    for name, values in exact.items():
        magnitudes, terms = all_magnitudes[name], _terms_in(name, problem)
        rounding = float(precision.eps) / 2 * np.abs(values) + float(precision.smallest_subnormal)
        bound = problem.statistic.error_bound(dtype, terms) if problem.statistic else bound_of_a_sum(dtype, terms)
        slack = bound.allowed(values, magnitudes) if tolerance is None else tolerance * magnitudes
        summed = Summed(values, magnitudes, rounding, rounding + slack)
        sums[name] = _with_gaps(summed, problem.missing, dtype) if problem.missing else summed
    return sums


def _most_exact_magnitude(parameters: NDArray[np.float32]) -> float:
    """Whole multiples of these all lie on one binary grid, on which float32 counts 2^24 steps without rounding."""
    ratios = (float(value).as_integer_ratio() for value in np.unique(parameters[np.isfinite(parameters)]))
    return 2**24 / max((denominator for _, denominator in ratios), default=1)


def _rounded_sums(question: Question, tolerance: float | None) -> Rounded:
    """Of a convolution of integers."""
    sums, magnitudes = (results["output"] for results in _exact_sums_and_magnitudes(question))
    dtype, terms = question.tensors["input"].dtype, question.problem().taps_per_window + 1  # with a bias
    if tolerance is None:
        parameters = np.concatenate([array.ravel() for name, array in question.tensors.items() if is_parameter(name)])
        worst_case = terms * 2.0**-24 * magnitudes
        slack = np.minimum(worst_case, bound_of_a_sum(parameters.dtype, terms).allowed(sums, magnitudes))
        slack[magnitudes <= _most_exact_magnitude(parameters)] = 0
    else:
        slack = tolerance * magnitudes
    values = question.results()["output"]
    least, most = (np.rint(sums + error).clip(*limits(dtype)) for error in (-slack, slack))
    return Rounded(values, np.fmin(least, values).astype(dtype), np.fmax(most, values).astype(dtype))


def answers_to(question: Question, tolerance: float | None) -> Mapping[str, Answer]:
    problem = question.problem()
    dtype = next(iter(problem.outputs.values())).dtype
    if tolerance is not None and not (isinstance(tolerance, int | float | np.floating) and 0 <= tolerance < math.inf):
        rule = "give a number that is not negative, such as 1e-3"
        raise ArgumentError(f"tolerance {shown(tolerance)}: {rule}", "tolerance")
    if not problem.is_exact and dtype in FLOAT_DTYPES:
        return _sums(question, dtype, tolerance)
    if "weight" in problem.inputs:
        return {"output": _rounded_sums(question, tolerance)}
    if tolerance is not None:
        rule = "is exact, and is compared bit for bit; drop the tolerance"
        raise ArgumentError(f"{problem.name} of {dtype} {rule}", "tolerance")
    return {name: Exact(values) for name, values in question.results().items()}
