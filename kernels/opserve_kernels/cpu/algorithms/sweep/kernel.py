"""The sweep's kernel.

for each unit:
    for each of its output rows:
        merge the window's source rows into one row
        merge along that row, and write the results
    if the statistic's shortcut may have failed: do the unit again, carefully
"""

import functools

from ...jit.code import Code, Value
from ...jit.packing import unpack
from .columns import merge_afresh, merge_sliding, sum_running
from .rows import finish_by_scanning, finish_from_runs, pad_merged_rows
from .unit import Unit
from .variants import Method, SweepSizes, SweepVariant


def _scan_merged_row(unit: Unit, row: Value, merged: Value) -> None:
    finish_by_scanning(unit, row, lambda offset, mask: unit.statistic.only(mask, unit.load(merged + offset)))


def _sweep(unit: Unit) -> None:
    method, builds_runs = unit.variant.down.method, unit.variant.along.run_taps
    depth, height, _ = unit.sizes.axes
    finish_row = functools.partial(finish_from_runs if builds_runs else _scan_merged_row, unit)
    if builds_runs:
        pad_merged_rows(unit)
    if method is Method.SLIDING:
        (sum_running if unit.statistic.can_subtract else merge_sliding)(unit, finish_row)
    elif method is Method.IN_PLACE:
        with unit.code.loop(*unit.rows) as row:
            z, y = unit.taps_of(depth, unit.depth)[0], unit.taps_of(height, row)[0]
            finish_by_scanning(unit, row, unit.source_row(z, y))
    else:
        merge_afresh(unit, finish_row)


def write_sweep_kernel(variant: SweepVariant, code: Code, numbers: Value, *arguments: Value) -> None:
    """Its tensors are the source, this thread's scratch memory, the target and the indices."""
    *tensors, start, stop = arguments
    sizes, statistic = unpack(code, numbers, SweepSizes()), variant.statistic
    with code.odometer(start, stop, sizes.grid()) as place:
        _sweep(unit := Unit(variant, statistic, sizes, tensors, place))
        if statistic.takes_a_shortcut:
            with code.when(unit.watch.has_doubts(), likely=False):
                _sweep(Unit(variant, statistic.careful, sizes, tensors, place))
