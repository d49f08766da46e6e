"""The back end that runs the definitions. The compiled ones leave to it whatever they lack."""

from collections.abc import Mapping

import numpy as np

from opserve_core.problem import Problem
from opserve_kernels.runtime.backend import HostBackend, Program

from . import convolution, indexed, pooling
from .index_check import check_indices
from .patches import BLOCK_CELLS, Tensor

BYTES_PER_CELL = 96  # bounds the temporary arrays that are alive at once

SOLVERS = pooling.SOLVERS | indexed.SOLVERS | convolution.SOLVERS


def prepare_reference(problem: Problem) -> Program:
    """A program over host arrays."""
    solver = SOLVERS[problem.definition]

    def run(tensors: Mapping[str, Tensor]) -> None:
        if "indices" in problem.inputs:
            check_indices(problem, tensors["indices"])
        with np.errstate(all="ignore"):
            solver.solve(problem, **problem.volumes(tensors))

    return Program(run, problem.taps, solver.held_bytes(problem) + min(problem.taps, BLOCK_CELLS) * BYTES_PER_CELL)


class NumpyBackend(HostBackend):
    def prepare(self, problem: Problem) -> Program:
        return prepare_reference(problem)
