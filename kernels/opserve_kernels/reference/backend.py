"""This module is the back end that runs the definitions. The compiled ones leave to it whatever they lack."""

import importlib
from collections.abc import Callable, Mapping

import numpy as np

from opserve_core.operators.problem import Family, Problem
from opserve_kernels.lowering.gaussians import prepare_as_convolutions
from opserve_kernels.runtime.backend import HostBackend, Program

from . import arithmetic, convolution, holes, indexed
from .index_check import check_indices
from .patches import BLOCK_CELLS, Solver, Tensor
from .statistics import mean
from .windows import most_visited

BYTES_PER_CELL = 96  # This bounds the temporary arrays that are alive at once.

_SOLVERS_OF_FAMILIES: dict[Family, Callable[[Problem], Solver]] = {
    Family.EXTREME_GRADIENT: indexed.solver_for,
    Family.AVERAGE_GRADIENT: lambda problem: Solver(mean.solve_gradient),
    Family.UNPOOLING: indexed.solver_for,
    Family.UNPOOLING_GRADIENT: indexed.solver_for,
    Family.CONVOLUTION: convolution.solver_for,
    Family.CONVOLUTION_GRADIENT: convolution.solver_for,
    Family.ELEMENTWISE: lambda problem: Solver(arithmetic.solve),
    Family.HOLE_FINDING: lambda problem: Solver(holes.find_holes),
    Family.HOLE_MARKING: lambda problem: Solver(holes.mark_holes),
}


def _solver_for(problem: Problem) -> Solver:
    if statistic := problem.pooled_statistic:
        # A statistic that is not separable holds a whole window.
        held_bytes = 0 if problem.is_separable else most_visited(problem) * BYTES_PER_CELL
        return Solver(importlib.import_module(f"{__package__}.statistics.{statistic.name}").solve, held_bytes)
    return _SOLVERS_OF_FAMILIES[problem.family](problem)


def prepare_reference(problem: Problem) -> Program:
    """Return a program over host arrays."""
    if problem.family is Family.GAUSSIAN:
        return prepare_as_convolutions(problem, NumpyBackend())
    solver = _solver_for(problem)

    def run(tensors: Mapping[str, Tensor]) -> None:
        if "indices" in problem.inputs:
            check_indices(problem, tensors["indices"])
        with np.errstate(all="ignore"):
            solver.solve(problem, **problem.volumes(tensors))

    return Program(run, problem.taps, solver.held_bytes + min(problem.taps, BLOCK_CELLS) * BYTES_PER_CELL)


class NumpyBackend(HostBackend):
    def prepare(self, problem: Problem) -> Program:
        return prepare_reference(problem)
