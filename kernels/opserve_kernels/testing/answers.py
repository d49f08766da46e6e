"""This module works out a call's right results, and how far from them a result may be."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from opserve_core.arrays.dtypes import FLOAT_DTYPES, sum_dtype
from opserve_core.arrays.specs import TensorSpec
from opserve_core.errors import ArgumentError, shown
from opserve_core.operators import Operator
from opserve_core.operators.missing import Missing
from opserve_core.operators.problem import Family, Problem, is_parameter
from opserve_core.statistics.deviation import Deviation
from opserve_core.statistics.error_bounds import bound_of_a_sum
from opserve_core.statistics.mean import Mean
from opserve_kernels.lowering.axes import prepare
from opserve_kernels.lowering.gaussian_weights import gaussian_sum_dtype
from opserve_kernels.lowering.options import convolution_sum_dtype
from opserve_kernels.reference.backend import NumpyBackend
from opserve_kernels.reference.patches import normalised
from opserve_kernels.reference.rounding import rounded

Arrays: TypeAlias = dict[str, NDArray[Any]]


class Question(NamedTuple):
    """A question is a call, with its tensors in memory."""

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
    magnitudes: NDArray[np.float64]  # These are the sums of the terms' magnitudes.
    rounding: NDArray[np.float64]  # This is the error of rounding the result to its dtype.
    allowed: NDArray[np.float64]  # This includes the rounding.
    missing: Missing | None = None

    def errors(self, yours: NDArray[Any]) -> NDArray[np.float64]:
        """Return the errors, which are infinite where only one side is a number, or only one is nodata."""
        nearest = self.values.astype(yours.dtype)  # A sum may round to infinity.
        same = (np.isinf(nearest) & (yours == nearest)) | ((yours != yours) & np.isnan(self.values))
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
    """These are float sums, rounded to integers. One that is near a half may go either way."""

    values: NDArray[Any]
    least: NDArray[Any]
    most: NDArray[Any]
    missing: Missing | None = None  # It describes the result's holes.

    def wrong(self, yours: NDArray[Any]) -> NDArray[np.bool_]:
        wrong = (yours < self.least) | (yours > self.most)
        if self.missing:
            wrong |= self.missing.matches(yours) != self.missing.matches(self.values)
        return np.asarray(wrong)


Answer: TypeAlias = Exact | Summed | Rounded


def _terms_in(name: str, problem: Problem) -> int:
    """Return the most terms that one element of a result sums."""
    if is_parameter(name):
        return problem.inputs["grad_output"].size // problem.outputs[name].shape[0]
    if problem.family is Family.GAUSSIAN:  # Its axes are summed one after another.
        return sum(axis.kernel for axis in problem.axes)
    taps = problem.taps_per_window
    if name == "grad_input" and "weight" in problem.inputs:
        return taps * problem.inputs["weight"].shape[0] // problem.volume("input").shape[1]
    return taps


def _exact_sums_and_magnitudes(question: Question) -> tuple[Arrays, Arrays]:
    """Return the results in float64, and the same sums over the magnitudes of their terms."""
    problem = question.problem()
    wide = {name: normalised(array).astype(np.float64) for name, array in question.tensors.items() if name != "indices"}
    absolute = {name: np.abs(array) for name, array in wide.items()}
    if "output_dtype" in question.operator.definition.fields():
        question = question.with_options(output_dtype="float64")
    exact = of_magnitudes = question
    if missing := problem.missing:
        marker = -abs(float(missing.nodata))  # No other cell's magnitude equals it.
        absolute["input"][missing.matches(normalised(question.tensors["input"]))] = marker
        exact, of_magnitudes = question.with_options(nodata=missing.nodata), question.with_options(nodata=marker)
    if problem.pooled_statistic and problem.inputs["input"].dtype not in FLOAT_DTYPES:
        wide = {}  # Integers are pooled exactly as they are, and float64 does not hold them all.
    if isinstance(problem.statistic, Deviation):  # Its terms are squares, so their magnitudes give the result itself.
        deviations = exact.with_tensors(**wide).results()
        return deviations, deviations
    magnitudes = of_magnitudes.with_tensors(**absolute).results()
    return exact.with_tensors(**wide).results(), {name: np.abs(array) for name, array in magnitudes.items()}


def _with_gaps(means: Summed, missing: Missing, dtype: np.dtype[Any]) -> Summed:
    """Make the holes exact. A result that rounds to nodata moves to the next value, so it may be a step further off."""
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
        sums[name] = _with_gaps(summed, problem.missing.in_result, dtype) if problem.missing else summed
    return sums


def _most_exact_magnitude(parameters: NDArray[Any], dtype: np.dtype[Any]) -> float:
    """Return how large a sum of whole multiples of the parameters can be, with no rounding in `dtype`.

    Those multiples all lie on one binary grid, on which a float counts as many steps as its digits allow.
    """
    ratios = (float(value).as_integer_ratio() for value in np.unique(parameters[np.isfinite(parameters)]))
    return 2 / float(np.finfo(dtype).eps) / max((denominator for _, denominator in ratios), default=1)


def _rounding_slack(question: Question, sums: NDArray[Any], magnitudes: NDArray[Any]) -> NDArray[Any]:
    """Return how far each float sum may be from the exact one, before it is rounded to an integer."""
    problem, input_dtype = question.problem(), question.tensors["input"].dtype
    terms = _terms_in("output", problem) + 1  # One more is for a bias, or for the division.
    if problem.statistic:
        summed = sum_dtype(input_dtype) if input_dtype in FLOAT_DTYPES else np.dtype("float64")
        return np.asarray(problem.statistic.error_bound(summed, terms).allowed(sums, magnitudes))
    if problem.family is Family.GAUSSIAN:
        return np.asarray(bound_of_a_sum(gaussian_sum_dtype(problem), terms).allowed(sums, magnitudes))
    dtype = convolution_sum_dtype(problem)
    worst_case = terms * float(np.finfo(dtype).eps) / 2 * magnitudes
    slack = np.minimum(worst_case, bound_of_a_sum(dtype, terms).allowed(sums, magnitudes))
    if input_dtype not in FLOAT_DTYPES:
        parameters = np.concatenate([array.ravel() for name, array in question.tensors.items() if is_parameter(name)])
        slack[magnitudes <= _most_exact_magnitude(parameters, dtype)] = 0
    return np.asarray(slack)


def _rounded_sums(question: Question, tolerance: float | None) -> Rounded:
    """Return the answer for a result of integers that are rounded from float sums."""
    sums, magnitudes = (results["output"] for results in _exact_sums_and_magnitudes(question))
    slack = _rounding_slack(question, sums, magnitudes) if tolerance is None else tolerance * magnitudes
    slack = np.where(np.isfinite(slack), slack, 0)
    values, missing = question.results()["output"], question.problem().missing
    least = np.minimum(rounded(sums - slack, values.dtype), values)
    most = np.maximum(rounded(sums + slack, values.dtype), values)
    if not missing:
        return Rounded(values, least, most)
    missing = missing.in_result
    neighbour, is_hole = np.array(missing.neighbour(values.dtype), values.dtype), missing.matches(values)
    may_move = (least <= missing.nodata) & (missing.nodata <= most)
    least, most = (
        np.where(may_move, np.minimum(least, neighbour), least),
        np.where(may_move, np.maximum(most, neighbour), most),
    )
    return Rounded(values, np.where(is_hole, values, least), np.where(is_hole, values, most), missing)


def answers_to(question: Question, tolerance: float | None) -> Mapping[str, Answer]:
    problem = question.problem()
    dtype = next(iter(problem.outputs.values())).dtype
    if tolerance is not None and not (isinstance(tolerance, int | float | np.floating) and 0 <= tolerance < math.inf):
        rule = "give a number that is not negative, such as 1e-3"
        raise ArgumentError(f"tolerance {shown(tolerance)}: {rule}", "tolerance")
    if not problem.is_exact and dtype in FLOAT_DTYPES:
        return _sums(question, dtype, tolerance)
    is_exact_mean = isinstance(problem.statistic, Mean) and problem.inputs["input"].dtype not in FLOAT_DTYPES
    if not (problem.is_exact or is_exact_mean):
        return {"output": _rounded_sums(question, tolerance)}
    if tolerance is not None:
        rule = "is exact, and is compared bit for bit; drop the tolerance"
        raise ArgumentError(f"{problem.name} of {dtype} {rule}", "tolerance")
    return {name: Exact(values) for name, values in question.results().items()}
