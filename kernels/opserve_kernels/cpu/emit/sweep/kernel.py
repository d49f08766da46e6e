"""The sweep.

for each unit, and each of its output rows:
    merge the window's source rows into one row
    merge along that row, and write the results
"""

from opserve_core.dtypes import FLOAT_DTYPES

from ...jit.code import Code, Value
from ...jit.packing import unpack
from .columns import merge_afresh, merge_sliding, sum_running
from .folds import Keys, Ranks, Sums
from .rows import finish_by_scanning, finish_from_runs
from .unit import Unit
from .variants import Buffer, Statistic, SweepSizes, SweepVariant


def _sweep(unit: Unit) -> None:
    variant, code = unit.variant, unit.code
    depth, height, width = unit.sizes.axes

    def finish_row(row: Value, merged: Value) -> None:
        if variant.run_taps:
            finish_from_runs(unit, row, merged)
        else:
            finish_by_scanning(unit, row, lambda offset, mask: mask.select(unit.load(merged, offset), 0))

    if variant.run_taps:  # which read the padding from the buffer
        cells = (unit.columns[1] - 1 - unit.columns[0]) * width.stride + width.extent
        code.clear(unit.buffer(Buffer.MERGED), cells * (variant.channels * unit.fold.state_bytes))
    if variant.slides and variant.can_subtract:
        sum_running(unit, finish_row)
    elif variant.slides:
        merge_sliding(unit, finish_row)
    elif variant.rows_at_once:
        merge_afresh(unit, finish_row)
    else:
        with code.loop(*unit.rows) as row:
            z, y = unit.taps_of(depth, unit.depth)[0], unit.taps_of(height, row)[0]
            finish_by_scanning(unit, row, unit.source_row(z, y))


def write_sweep_kernel(variant: SweepVariant, code: Code, numbers: Value, *arguments: Value) -> None:
    """Its tensors are the source, this thread's scratch memory, the target and the indices."""
    *tensors, start, stop = arguments
    sizes = unpack(code, numbers, SweepSizes())
    if variant.slides or variant.rows_at_once:
        code.clear(tensors[1], sizes.buffer_bytes * len(Buffer))
    with code.odometer(start, stop, sizes.grid()) as place:
        if variant.statistic is Statistic.MEAN:
            _sweep(Unit(variant, sizes, Sums(code, variant, sizes), tensors, place))
        elif variant.index_dtype:
            _sweep(Unit(variant, sizes, Keys(code, variant), tensors, place))
        else:
            ranks = Ranks(code, variant)
            _sweep(Unit(variant, sizes, ranks, tensors, place))
            if variant.dtype in FLOAT_DTYPES:
                with code.when(ranks.may_be_wrong(), likely=False):
                    _sweep(Unit(variant, sizes, Keys(code, variant), tensors, place))
