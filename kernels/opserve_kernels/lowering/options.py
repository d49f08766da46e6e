"""This module lowers the options that no algorithm has to steps that every back end has.

    holes="keep"             the problem, and then the input's holes are marked in its result
    a convolution's holes    the plain convolution; a maximum over the input's holes; those windows are marked
    a wide convolution       its tensors are converted to float64, and then convolved
    a Gaussian               see `gaussians.py`

A hole's value may make a plain convolution's sum wrong, but only in a window that then gets a hole.
"""

import numpy as np

from opserve_core.arrays.dtypes import BOOL, FLOAT_DTYPES, Dtype, sum_dtype
from opserve_core.geometry.padding_modes import PaddingMode
from opserve_core.geometry.windows import Axis, may_hold_only_padding, taps_per_window
from opserve_core.operators.missing import Missing
from opserve_core.operators.problem import Family, Problem
from opserve_core.statistics.extremes import Maximum
from opserve_kernels.runtime import backend as backends
from opserve_kernels.runtime.backend import Backend, Program

from .gaussians import prepare_gaussian
from .steps import Steps


def convolution_sum_dtype(problem: Problem) -> Dtype:
    """Return the type in which a convolution is summed. It is float64 for a result with more digits than float32."""
    result = problem.outputs["output"].dtype
    is_wide = result.itemsize == 8 or (result.itemsize == 4 and result not in FLOAT_DTYPES)
    return np.dtype("float64") if is_wide else sum_dtype(problem.inputs["input"].dtype)


def _needs_float64_copies(problem: Problem) -> bool:
    is_convolution = problem.family is Family.CONVOLUTION
    return is_convolution and convolution_sum_dtype(problem) != sum_dtype(problem.inputs["input"].dtype)


def _add_float64_copy(steps: Steps, name: str) -> str:
    """Add a step that converts a tensor, and return the name of the copy."""
    steps.add_conversion(name, copy := steps.temporary(name, np.dtype("float64")))
    return copy


def _add_holes_of_convolution(steps: Steps, problem: Problem, missing: Missing) -> None:
    """Give a hole to each window that holds one, or holds a copy of one in its padding. Padded zeros are no holes."""
    result_nodata = missing.in_result.nodata
    if missing.nodata != missing.nodata and result_nodata != result_nodata:  # NaN times any weight is already NaN.
        return
    holes = steps.temporary("input", BOOL)
    windows = steps.temporary("output", BOOL, channels=steps.spec("input").shape[1])
    as_true = Missing(missing.nodata, 1, result_nodata=True)
    steps.add(Family.HOLE_FINDING, {"input": "input"}, {"output": holes}, missing=as_true)
    # A pooling's window must hold a cell, which a convolution's need not.
    needs_zeros = not problem.padding_mode and any(map(may_hold_only_padding, problem.axes))
    steps.add(
        Family.POOLING,
        {"input": holes},
        {"output": windows},
        statistic=Maximum(),
        axes=problem.axes,
        padding_mode=PaddingMode.ZEROS if needs_zeros else problem.padding_mode,
        taps=steps.spec(windows).size * taps_per_window(problem.axes),
    )
    marks = Missing(True, 1, result_nodata=result_nodata)
    steps.add(Family.HOLE_MARKING, {"input": windows}, {"output": "output"}, missing=marks)


def _holds_its_own_cell(axis: Axis) -> bool:
    """Return whether each window on the input's grid reads its own cell. A convolution then keeps holes anyway."""
    return axis.before % axis.dilation == 0


def prepare_with_options(problem: Problem, backend: Backend) -> Program:
    """Return the program for a problem whose tensors have at most one batch axis."""
    if problem.family is Family.GAUSSIAN and problem.inputs["input"].size:
        return prepare_gaussian(problem, backend)
    missing, is_convolution = problem.missing, problem.family is Family.CONVOLUTION
    has_steps = _needs_float64_copies(problem) or (missing and (missing.keeps_holes or is_convolution))
    if not has_steps or not problem.inputs["input"].size:
        return backends.prepare(problem, backend)
    steps, outputs = Steps(problem), {name: name for name in problem.outputs}
    converts = _needs_float64_copies(problem)
    steps.add(
        problem.family,
        {name: _add_float64_copy(steps, name) if converts else name for name in problem.inputs},
        outputs,
        statistic=problem.statistic,
        axes=problem.axes,
        taps=problem.taps,
        padding_mode=problem.padding_mode,
        footprint=problem.footprint,
        missing=missing._replace(keeps_holes=False) if missing and not is_convolution else None,
    )
    if missing and is_convolution:
        _add_holes_of_convolution(steps, problem, missing)
    if missing and missing.keeps_holes and not (is_convolution and all(map(_holds_its_own_cell, problem.axes))):
        steps.add(Family.HOLE_MARKING, {"input": "input"}, outputs, missing=missing)
    return steps.prepare(backend)
