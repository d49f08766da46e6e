"""This module makes inputs on which kernels often go wrong."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from opserve_core.arrays.dtypes import FLOAT_DTYPES, limits
from opserve_core.operators.problem import Problem


def _with_edges(problem: Problem, array: NDArray[Any], value: int) -> NDArray[Any]:
    """Return a copy with `value` on the first and last cells of each spatial axis, and on the last that a window
    reaches.
    """
    array = array.copy()
    for at in range(-problem.rank, 0):
        axis = problem.axes[at]
        reach = min(axis.size, int(axis.bounds(axis.out - 1)[1]))
        np.moveaxis(problem.data_format.view(array), at, 0)[[0, max(reach - 1, 0), -1]] = value
    return array


def hard_inputs_for(problem: Problem) -> dict[str, NDArray[Any]]:
    shape, dtype = problem.inputs["input"].shape, problem.inputs["input"].dtype
    random = np.random.default_rng(0)
    ordinary = random.integers(2, 100, shape)
    # About one window in two holds such a cell, so both kinds of window are tried.
    is_rare = random.random(shape) < min(0.5, 0.7 / problem.taps_per_window)
    is_rare.flat[:1] = True
    cases = {
        "ties": random.integers(0, 2, shape),
        "constant": np.ones(shape),
        "high edges": _with_edges(problem, ordinary, 127),
        "low edges": _with_edges(problem, ordinary, 0),
        "positive": ordinary,  # Padding that is read as zeros would win a minimum.
    }
    if dtype.kind not in "ub":
        cases["negative"] = -ordinary
    if dtype in FLOAT_DTYPES:
        cases["NaN"] = np.where(is_rare, np.nan, ordinary)
        cases["infinities"] = np.where(is_rare, random.choice([-np.inf, np.inf], shape), ordinary)
        cases["all -inf"], cases["all +inf"] = np.full(shape, -np.inf), np.full(shape, np.inf)
        cases["signed zeros"] = random.choice([-0.0, 0.0], shape)
    elif dtype.kind != "b":
        cases["limits"] = random.choice(np.array(limits(dtype), dtype), shape)
    return {name: np.asarray(array).astype(dtype) for name, array in cases.items()}
