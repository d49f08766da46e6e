"""This module chooses the algorithm that solves a problem, which is the cheapest of those that apply."""

import functools
from collections.abc import Callable

import numpy as np

from opserve_core.operators.problem import Family, Problem

from .algorithms.arithmetic import arithmetic
from .algorithms.gaussian.schedule import gaussian
from .algorithms.gradients.average import through_pooling
from .algorithms.gradients.convolution import conv_backward
from .algorithms.holes import holes
from .algorithms.indexed.schedule import indexed
from .algorithms.padded import through_padded_copy
from .algorithms.schedule import Schedule
from .algorithms.staged.convolution import convolution
from .algorithms.staged.histogram import histogram
from .algorithms.staged.network import network
from .algorithms.staged.ranks import ranks
from .algorithms.staged.rolling import rolling
from .algorithms.staged.runs import runs
from .algorithms.staged.scans import scans
from .algorithms.staged.selection import selection
from .algorithms.stencil.schedule import stencil
from .algorithms.strips.schedule import general, tile
from .algorithms.sweep.schedule import sweep, two_sweeps
from .algorithms.transposition import transposition
from .jit.machine import machine


def padded(problem: Problem, specialise: bool) -> Schedule | None:
    return through_padded_copy(problem, functools.partial(choose, specialise=specialise))


# Each takes a problem, and whether that may have kernels of its own.
ALGORITHMS: list[Callable[[Problem, bool], Schedule | None]] = [
    tile,
    sweep,
    two_sweeps,
    stencil,
    general,
    convolution,
    runs,
    scans,
    rolling,
    network,
    ranks,
    histogram,
    selection,
    padded,
    indexed,
    conv_backward,
    holes,
    gaussian,
    arithmetic,
    transposition,
]

# No memory holds a tensor past this, and below it every offset fits the kernels' 64-bit arithmetic.
_MAX_BYTES = 2**56
_MAX_TAPS = 2**62  # Kernels count a window's taps in 64 bits, and three long sides can make more.


def offers(problem: Problem, specialise: bool) -> dict[str, Schedule]:
    """Return the schedule of each algorithm that applies, by its name."""
    specs = [*problem.inputs.values(), *problem.outputs.values()]
    numbers = problem.arithmetic.numbers.values() if problem.arithmetic else ()
    lacks_the_type = any(each.dtype == np.float16 for each in (*specs, *numbers)) and not machine().converts_float16
    if lacks_the_type or max(spec.nbytes for spec in specs) > _MAX_BYTES or problem.taps_per_window > _MAX_TAPS:
        return {}
    return {algorithm.__name__: found for algorithm in ALGORITHMS if (found := algorithm(problem, specialise))}


def choose(problem: Problem, specialise: bool, forced: str | None = None) -> Schedule | None:
    """Return the cheapest schedule, or that of the algorithm named `forced` if it applies.

    With None, the problem runs on the reference.
    """
    if problem.family is Family.AVERAGE_GRADIENT:
        return through_pooling(problem, functools.partial(choose, specialise=specialise, forced=forced))
    found = offers(problem, specialise)
    return found[forced] if forced in found else min(found.values(), key=lambda schedule: schedule.cost, default=None)
