"""This algorithm has one thread for each block of small windows, which it keeps in registers."""

from collections.abc import Mapping
from dataclasses import replace

from opserve_core.operators.problem import Problem
from opserve_core.statistics.deviation import Deviation

from ..launches import ABSENT
from ..operators import SCHEDULERS
from ..operators.pooling import merges_boxes, pools, start_pooling
from ..schedule import LaunchSchedule
from ..tiles import POOLING, tile_grid


def tile(problem: Problem, alignments: Mapping[str, int]) -> LaunchSchedule | None:
    schedule = LaunchSchedule(problem, alignments, uses_tiles=True)
    if not pools(problem):
        SCHEDULERS[problem.family](schedule)
        return None if all(launch.variant.is_general for launch in schedule.launches) else schedule
    if not merges_boxes(problem) or problem.padding_mode or problem.missing:
        return None
    if isinstance(problem.statistic, Deviation):  # A tile reads padding as a neutral cell, and this has none.
        return None
    pooling = start_pooling(schedule)
    input, output, indices, _ = pooling.operands
    if not (block := schedule.tile(POOLING, pooling.axes, input)):
        return None
    macros = {**pooling.macros, "FEW_CELLS": 1, "INDEXED": int(indices is not ABSENT)}
    threads = tile_grid(block, output.spec.shape[:2], output.spec.shape[2:])
    schedule.add_step(replace(pooling, file="tile.cu", macros=macros, threads=threads), block)
    schedule.cost = min(problem.taps, input.spec.size)  # Its windows share their loads, so it is one pass over memory.
    return schedule
