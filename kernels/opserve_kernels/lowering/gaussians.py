"""This module lowers a Gaussian to steps that every back end has.

    with holes     the filtered cells, with 0 for each hole, over the filtered weights of the cells that count
    without        one convolution for each axis, unless the back end has a kernel of its own

Between the steps, cells have the type of the sums. So they are rounded to the result's type once, at the end.
"""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opserve_core.arrays.dtypes import BOOL, FLOAT_DTYPES, Dtype, sum_dtype
from opserve_core.arrays.specs import TensorSpec
from opserve_core.geometry.padding_modes import PaddingMode
from opserve_core.geometry.windows import Axis, kept_axis
from opserve_core.operators.depthwise_conv import CONVOLVED_DTYPES
from opserve_core.operators.missing import Missing
from opserve_core.operators.operands import Arithmetic, Operation
from opserve_core.operators.problem import Family, Problem
from opserve_kernels.runtime.backend import Backend, Program

from .gaussian_weights import AxisFilter, filters_of, gaussian_sum_dtype, weights_cost
from .steps import Steps


def _weight_tensor(filter: AxisFilter, spec: TensorSpec) -> NDArray[Any]:
    """Return a convolution's weight, in which all channels share one filter."""
    return np.broadcast_to(filter.weights().astype(spec.dtype).reshape(spec.shape[2:]), spec.shape)


def _add_convolution(steps: Steps, source: str, target: str, place: int, filter: AxisFilter) -> None:
    """Add the convolution along one of the three axes."""
    spec, radius = steps.spec(source), filter.radius
    axes = list(map(kept_axis, spec.shape[2:]))
    axes[place] = Axis(filter.size, 2 * radius + 1, before=radius, after=radius, out=filter.size)
    shape = (spec.shape[1], 1, *(axis.kernel for axis in axes))
    weight = TensorSpec(shape, sum_dtype(spec.dtype), [int(at == 2 + place) for at in range(5)])
    steps.add(
        Family.CONVOLUTION,
        {"input": source, "weight": steps.constant(weight, partial(_weight_tensor, filter, weight))},
        {"output": target},
        axes=tuple(axes),
        # A convolution multiplies by zeros where it has no padding mode.
        padding_mode=PaddingMode.NONE if filter.padding_mode is PaddingMode.ZEROS else filter.padding_mode,
        taps=spec.size * axes[place].kernel,
    )


def _convolves_in(dtype: Dtype, summed: Dtype) -> bool:
    """Return whether a convolution of this type has weights and sums of the type `summed`."""
    return dtype == summed if dtype in FLOAT_DTYPES else dtype in CONVOLVED_DTYPES and summed == sum_dtype(dtype)


def prepare_as_convolutions(problem: Problem, backend: Backend) -> Program:
    """Return the program for a Gaussian that has no holes, and that filters at least one axis."""
    steps, summed, source = Steps(problem), gaussian_sum_dtype(problem), "input"
    if not _convolves_in(problem.inputs["input"].dtype, summed):
        steps.add_conversion("input", source := steps.temporary("input", summed))
    filters = [(place, filter) for place, filter in enumerate(filters_of(problem)) if filter.radius]
    for number, (place, filter) in enumerate(filters, start=1):
        target = "output" if number == len(filters) else steps.temporary("input", summed)
        _add_convolution(steps, source, target, place, filter)
        source = target
    program = steps.prepare(backend)
    return program._replace(cost=program.cost + weights_cost(problem))


def _add_filter(steps: Steps, problem: Problem, source: str, target: str) -> None:
    """Add the Gaussian without its holes. If it leaves every axis alone, that is a copy."""
    if not any(filter.radius for filter in filters_of(problem)):
        steps.add_conversion(source, target)
        return
    window = {"axes": problem.axes, "sigmas": problem.sigmas, "padding_mode": problem.padding_mode}
    steps.add(Family.GAUSSIAN, {"input": source}, {"output": target}, taps=problem.taps, **window)


def _add_filter_with_holes(steps: Steps, problem: Problem, missing: Missing) -> None:
    summed, hole = gaussian_sum_dtype(problem), missing.in_result.nodata
    holes = steps.temporary("input", BOOL)
    cells, sums, weights = (steps.temporary("input", summed) for _ in range(3))

    def add_arithmetic(operation: Operation, target: str, **operands: str | int) -> None:
        numbers = {role: summed.type(value) for role, value in operands.items() if isinstance(value, int)}
        tensors = {role: name for role, name in operands.items() if isinstance(name, str)}
        steps.add(Family.ELEMENTWISE, tensors, {"output": target}, arithmetic=Arithmetic(operation, numbers, summed))

    as_true = Missing(missing.nodata, 1, result_nodata=True)
    steps.add(Family.HOLE_FINDING, {"input": "input"}, {"output": holes}, missing=as_true)
    add_arithmetic(Operation.WHERE, cells, condition=holes, input=0, other="input")
    _add_filter(steps, problem, cells, sums)
    add_arithmetic(Operation.WHERE, cells, condition=holes, input=0, other=1)
    _add_filter(steps, problem, cells, weights)
    quotients = "output" if steps.spec("output").dtype == summed else cells
    add_arithmetic(Operation.DIVIDE, quotients, input=sums, other=weights)
    if quotients != "output":
        steps.add_conversion(quotients, "output")
    if not missing.keeps_holes:  # Then only the windows in which nothing counts give holes.
        if hole != hole:  # They have given 0 / 0, which is already NaN.
            return
        add_arithmetic(Operation.EQUAL, holes, input=weights, other=0)
    steps.add(Family.HOLE_MARKING, {"input": holes}, {"output": "output"}, missing=Missing(True, 1, result_nodata=hole))


def prepare_gaussian(problem: Problem, backend: Backend) -> Program:
    """Return the program for any Gaussian whose input is not empty."""
    if not problem.missing and any(filter.radius for filter in filters_of(problem)):
        return backend.prepare(problem)
    steps = Steps(problem)
    if problem.missing:
        _add_filter_with_holes(steps, problem, problem.missing)
    else:
        _add_filter(steps, problem, "input", "output")
    return steps.prepare(backend)
