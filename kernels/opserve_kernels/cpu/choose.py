"""Which algorithm solves a problem: the cheapest of those that apply."""

import functools
from collections.abc import Callable

import numpy as np

from opserve_core.operators.averages import AverageBackward
from opserve_core.problem import Problem

from .algorithms.gradients.average import through_pooling
from .algorithms.gradients.convolution import conv_backward
from .algorithms.indexed.schedule import indexed
from .algorithms.schedule import Schedule
from .algorithms.strips.schedule import general, tile
from .algorithms.sweep.schedule import sweep, two_sweeps
from .jit.machine import machine

# Each takes a problem, and whether that may have kernels of its own.
ALGORITHMS: list[Callable[[Problem, bool], Schedule | None]] = [
    tile,
    sweep,
    two_sweeps,
    general,
    indexed,
    conv_backward,
]

# No memory holds a tensor past this, and below it every offset fits the kernels' 64-bit arithmetic.
_MAX_BYTES = 2**56


def is_new_window(problem: Problem) -> bool:
    mode = problem.padding_mode
    if "weight" in problem.inputs:
        return (
            problem.inputs["input"].dtype.kind in "iu" or mode.name == "SYMMETRIC" or not mode.copies_once(problem.axes)
        )
    return bool(mode or problem.missing) or problem.footprint is not None


def offers(problem: Problem, specialise: bool) -> dict[str, Schedule]:
    """The schedule of each algorithm that applies, by its name."""
    specs = [*problem.inputs.values(), *problem.outputs.values()]
    lacks_the_type = specs[0].dtype == np.float16 and not machine().converts_float16
    if lacks_the_type or is_new_window(problem) or max(spec.nbytes for spec in specs) > _MAX_BYTES:
        return {}
    return {algorithm.__name__: found for algorithm in ALGORITHMS if (found := algorithm(problem, specialise))}


def choose(problem: Problem, specialise: bool, forced: str | None = None) -> Schedule | None:
    """`forced` names an algorithm to take wherever it applies. What none takes runs on the reference."""
    if issubclass(problem.definition, AverageBackward):
        return through_pooling(problem, functools.partial(choose, specialise=specialise, forced=forced))
    found = offers(problem, specialise)
    return found[forced] if forced in found else min(found.values(), key=lambda schedule: schedule.cost, default=None)
