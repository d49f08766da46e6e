"""The back end that runs the definitions. The compiled ones leave to it whatever they lack."""

import importlib
from collections.abc import Mapping

import numpy as np

from opserve_core.operators.problem import Problem
from opserve_kernels.runtime.backend import HostBackend, Program

from . import convolution, indexed
from .index_check import check_indices
from .patches import BLOCK_CELLS, Solver, Tensor
from .statistics import mean
from .windows import most_visited

BYTES_PER_CELL = 96  # bounds the temporary arrays that are alive at once


def _solver_for(problem: Problem) -> Solver:
    if statistic := problem.definition.statistic:
        held_bytes = 0 if problem.definition.is_separable else most_visited(problem) * BYTES_PER_CELL  # a whole window
        return Solver(importlib.import_module(f"{__package__}.statistics.{statistic}").solve, held_bytes)
    if "indices" in problem.inputs:
        return indexed.solver_for(problem)
    return convolution.solver_for(problem) if "weight" in problem.inputs else Solver(mean.solve_gradient)


def prepare_reference(problem: Problem) -> Program:
    """A program over host arrays."""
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
