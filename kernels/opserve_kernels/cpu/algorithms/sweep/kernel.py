"""This module emits the sweep's kernel.

for each unit:
    for each of its output rows:
        merge the window's source rows into one row
        merge along that row, and write the results
    if the statistic's shortcut may have failed: do the unit again, carefully
"""

from ...jit.code import Code, Value
from ...jit.packing import unpack
from .columns import merge_afresh, merge_sliding, read_in_place, sum_running
from .rows import finish_blocks, finish_by_scanning, finish_from_runs, pad_merged_rows
from .unit import Unit
from .variants import Method, SweepSizes, SweepVariant


def _sweep(unit: Unit) -> None:
    method, along = unit.variant.down.method, unit.variant.along
    finish_from_reader = finish_blocks if along.block_taps else finish_by_scanning

    def finish_row(row: Value, merged: Value) -> None:
        if along.run_taps:
            finish_from_runs(unit, row, merged)
        else:
            finish_from_reader(unit, row, lambda offset, mask: unit.statistic.only(mask, unit.load(merged + offset)))

    if along.run_taps:
        pad_merged_rows(unit)
    if method is Method.SLIDING:
        (sum_running if unit.statistic.can_subtract else merge_sliding)(unit, finish_row)
    elif method is Method.IN_PLACE:
        with unit.code.loop(*unit.rows) as row:
            finish_from_reader(unit, row, read_in_place(unit, row))
    else:
        merge_afresh(unit, finish_row)


def write_sweep_kernel(variant: SweepVariant, code: Code, numbers: Value, *arguments: Value) -> None:
    """Emit the kernel, whose tensors are the source, this thread's scratch memory, the target and the indices."""
    *tensors, start, stop = arguments
    sizes, statistic = unpack(code, numbers, SweepSizes()), variant.statistic
    with code.odometer(start, stop, sizes.grid()) as place:
        _sweep(unit := Unit(variant, statistic, sizes, tensors, place))
        if statistic.takes_a_shortcut:
            with code.when(unit.watch.has_doubts(), likely=False):
                _sweep(Unit(variant, statistic.careful, sizes, tensors, place))
