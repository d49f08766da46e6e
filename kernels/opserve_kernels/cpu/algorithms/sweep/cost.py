"""This module estimates what one pass of the sweep costs."""

import math
from collections.abc import Sequence

from opserve_core.arrays.specs import TensorSpec
from opserve_core.geometry.windows import Axis

from ..costs import LOOP, access, nanoseconds
from ..states import lanes_for
from .rows import factors_of, passes_for, scans_channels, takes_prefixes
from .variants import Method, SweepSizes, SweepVariant

# These costs count instructions.
CALL = 15_000  # A call takes scratch memory, in Python.
UNIT = 900  # A unit finds its place, and starts on rows that nothing has prefetched.
ROW = 42  # An output row, or a window that is scanned, finds its place.
TURN = 2  # This is one turn of a loop that reads a vector at a time.
KEEP = 3  # This stores a register in a buffer.
STALL = 40  # In a short row, a pass's loads wait for the stores of the one before.
UNEVEN = 30  # Finding where an uneven window starts and ends takes divisions.
SCATTERING = 1.45  # Reading and writing take turns, unless rows are read in place.


def _down_a_row(variant: SweepVariant, depth: Axis, height: Axis, unit_rows: int, elements: float) -> float:
    statistic, down, lanes = variant.statistic, variant.down, lanes_for(variant.statistic)
    vectors = math.ceil(elements / lanes)
    registers, merge = statistic.registers(lanes), statistic.merge_instructions(lanes)
    read = access(statistic.dtype, lanes, variant.spacings.source) + merge + 3 * statistic.has_positions
    watch = 2 * statistic.picks_a_cell * statistic.takes_a_shortcut
    last_read = access(statistic.dtype, lanes, variant.spacings.source, masked=True) * (elements % lanes > 0)

    def rows_at_once(count: float) -> float:
        return 2 * LOOP + vectors * (count * (read + watch + 1) + (KEEP + 1) * registers) + count * last_read

    slices, rows = (axis.overlap * axis.size / axis.out for axis in (depth, height))
    if down.method is Method.SLIDING:
        new_rows = rows / unit_rows + min(rows, height.stride / height.parts)
        return new_rows * (rows_at_once(2) if statistic.can_subtract else 3 * rows_at_once(1))
    if down.method is Method.AFRESH:
        return slices * (rows // down.rows * rows_at_once(down.rows) + rows % down.rows * rows_at_once(1))
    if down.method is Method.IN_PLACE:
        return down.rows * down.slices * (vectors * (read + watch) + last_read + LOOP)
    reads = down.slices * (down.rows + down.windows - 1) / down.windows
    together = LOOP + vectors * (reads * read + down.slices * (watch + 1) + 2 * merge + KEEP * registers)
    at_borders = 1 - (1 - min(1, (down.rows + down.windows) / height.out)) * (1 - (down.slices - 1) / depth.size)
    share = 1 if elements < lanes else at_borders
    return (1 - share) * together + share * slices * rows * rows_at_once(1)


def _along_a_row(variant: SweepVariant, width: Axis, outputs: int) -> float:
    statistic, along, lanes = variant.statistic, variant.along, lanes_for(variant.statistic)
    channels, registers = variant.channels, statistic.registers(lanes)
    merge = statistic.merge_instructions(lanes) + registers  # A merge also loads its state.
    if along.block_taps:
        vectors, shuffles = along.block_taps, 0.0
        for factor in factors_of(along.block_taps):
            shuffles += vectors * factor
            vectors //= factor
        return 2 * LOOP + math.ceil(outputs / (lanes // channels)) * (shuffles * registers + along.block_taps * merge)
    if not along.run_taps:
        cells = width.overlap * width.size / width.out
        if scans_channels(variant, lanes):
            scan = math.ceil(channels / lanes) * (LOOP + cells * (merge + TURN) + (KEEP + 1) * registers)
        else:
            scan = (math.ceil(cells * channels / lanes) + math.log2(lanes / channels)) * merge
        return outputs * (ROW + UNEVEN * variant.is_uneven + scan)
    *earlier, last = (len(each.runs) + len(each.taps) for each in passes_for(along.run_taps, statistic.may_repeat))
    passes = sum(loads * merge + KEEP * registers for loads in earlier)
    if takes_prefixes(variant, lanes):
        passes, last = (3 + math.log2(lanes / channels)) * 3 * registers, 2
    if along.stride == 1 or (along.stride and channels <= lanes):
        last_pass = math.ceil(outputs * channels / lanes) * along.stride * (last * merge + 2 * (along.stride > 1))
    else:
        last_pass = outputs * math.ceil(channels / lanes) * (last * merge + 4 * registers)
    spanned = ((outputs - 1) * width.stride + width.extent) * channels
    start = LOOP + STALL * (spanned < 8 * lanes)
    return start * (len(earlier) + 1) + math.ceil(spanned / lanes) * passes + last_pass


def cost_of(variant: SweepVariant, sizes: SweepSizes, tensors: Sequence[TensorSpec]) -> float:
    statistic, lanes, (depth, height, width) = variant.statistic, lanes_for(variant.statistic), sizes.axes
    step = width.stride / width.parts
    elements = min(width.size, (sizes.unit_columns - 1) * step + max(width.most_taps, width.extent // width.parts))
    elements *= variant.channels
    written = [(statistic.result_dtype, variant.spacings.target), (variant.index_dtype, variant.spacings.indices)]
    write, last_write = (
        sum(access(dtype, lanes, spacing, masked=masked) + 2 for dtype, spacing in written if dtype)
        for masked in (False, True)
    )
    write += 0 if variant.writes_states else statistic.finish_instructions(lanes)
    results = sizes.unit_columns * variant.channels
    row = (
        ROW
        + _down_a_row(variant, depth, height, sizes.unit_rows, elements)
        + _along_a_row(variant, width, sizes.unit_columns)
    )
    row += math.ceil(results / lanes) * write + last_write * (results % lanes > 0)
    *slices, bands, spans = sizes.grid()
    instructions = CALL + math.prod(slices) * spans * (bands * UNIT + height.out * row)
    return nanoseconds(instructions, tensors, 1 if variant.down.method is Method.IN_PLACE else SCATTERING)
