"""This module chooses a register tile, which is the block of windows that one thread computes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from opserve_core.arrays.specs import TensorSpec, is_channels_last
from opserve_core.geometry.windows import Axis, is_uneven

from .launches import BLOCK_THREADS, Grid, Launch

# A table maps (channels-last, large) to a tile's (rows, columns, channels).
# The first shape is for elements of 4 bytes or more, and the second for narrower ones.
# A tile reads each cell once for all its windows, and narrow elements need more of them to fill a 16-byte access.
# Large windows overlap more, so they repay a taller tile.
Shapes: TypeAlias = Mapping[tuple[bool, bool], tuple[tuple[int, int, int], tuple[int, int, int]]]

_POOLING_SHAPES: Shapes = {
    (False, False): ((4, 2, 1), (2, 4, 1)),
    (False, True): ((7, 4, 1), (7, 4, 1)),
    (True, False): ((1, 1, 4), (1, 1, 4)),
    (True, True): ((2, 2, 4), (2, 2, 4)),
}
_CONVOLUTION_SHAPES: Shapes = {
    (False, False): ((1, 8, 1), (2, 8, 1)),
    (False, True): ((4, 4, 1), (4, 4, 1)),
    (True, False): ((4, 4, 2), (2, 4, 4)),
    (True, True): ((4, 4, 2), (4, 4, 1)),
}
_ROUTING_SHAPES: Shapes = {
    (False, False): ((1, 1, 1), (1, 2, 1)),
    (False, True): ((2, 4, 1), (2, 4, 1)),
    (True, False): ((1, 1, 4), (1, 1, 4)),
    (True, True): ((2, 2, 2), (2, 2, 2)),
}


class TileKind(NamedTuple):
    """These properties of a kernel decide how many registers its tile takes."""

    shapes: Shapes
    is_weighted: bool = False  # It holds weights and loops over depth. The others hold indices and unroll the depth.
    owns_cells: bool = False  # Its results are the cells that its windows step over.
    keeps_taps: bool = False  # It loops, so it needs every tap until the end.


POOLING = TileKind(_POOLING_SHAPES)
ROUTING = TileKind(_ROUTING_SHAPES, owns_cells=True)
CONVOLUTION = TileKind(_CONVOLUTION_SHAPES, is_weighted=True)
INPUT_GRADIENT = CONVOLUTION._replace(owns_cells=True, keeps_taps=True)
WEIGHT_GRADIENT = CONVOLUTION._replace(keeps_taps=True)

LARGE_OVERLAP = 16  # A window is large when each cell lies in at least this many.

# A tile is unrolled, so these bound its compile time and keep it within a thread's 255 registers.
MOST_STRIDE, MOST_EXTENT = 8, 64
MOST_LOADS, MOST_TERMS, MOST_REGISTERS = 512, 2048, 176
ACCESS_BYTES = 16


class ThreadTile(NamedTuple):
    kind: TileKind
    rows: int
    columns: int
    lanes: int  # A lane is a channel.
    band: int  # This many rows of the kernel are unrolled at a time.
    channels_last: bool


def _fits(tile: ThreadTile, axes: Sequence[Axis], itemsize: int) -> bool:
    kind, (depth, height, width) = tile.kind, axes
    slices = 1 if kind.is_weighted else depth.kernel
    rows = (tile.rows - 1) * height.stride + (tile.band - 1) * height.dilation + 1
    span = (tile.columns - 1) * width.stride + width.extent
    windows, taps = tile.rows * tile.columns, tile.band * width.kernel
    results = windows * (height.stride * width.stride if kind.owns_cells else 1)
    live = results + span + taps if kind.is_weighted else 2 * (results + span)
    live += taps // 2 if kind.keeps_taps else 0
    return (
        slices * rows * span <= MOST_LOADS
        and slices * windows * taps * tile.lanes <= MOST_TERMS
        and live * tile.lanes * (2 if itemsize == 8 else 1) <= MOST_REGISTERS
    )


def _ever_smaller(tile: ThreadTile) -> Iterator[ThreadTile]:
    yield tile
    if tile.lanes > 1:
        yield from _ever_smaller(tile._replace(lanes=tile.lanes // 2))
    elif tile.columns > tile.rows:
        yield from _ever_smaller(tile._replace(columns=tile.columns // 2))
    elif tile.rows > 1:
        yield from _ever_smaller(tile._replace(rows=tile.rows // 2))


def choose_tile(kind: TileKind, axes: Sequence[Axis], fine: TensorSpec, multiplier: int = 1) -> ThreadTile | None:
    """Return the table's tile for windows that slide over `fine`, shrunk until it fits, or None if none does."""
    itemsize, channels_last = fine.dtype.itemsize, is_channels_last(fine)
    too_wide = any(axis.stride > MOST_STRIDE or max(axis.extent, axis.before) > MOST_EXTENT for axis in axes)
    if too_wide or is_uneven(axes):
        return None
    _, height, width = axes
    large = height.kernel * width.kernel >= LARGE_OVERLAP * height.stride * width.stride
    rows, columns, lanes = kind.shapes[channels_last, large][itemsize < 4]
    if height.out == 1:  # For a signal, the tile's rows are laid end to end.
        rows, columns = 1, min(rows * columns, 8)
        while not channels_last and columns > 1 and columns * width.stride * itemsize > 2 * ACCESS_BYTES:
            columns //= 2  # Otherwise the threads of a warp would read too far apart.
    lanes = math.gcd(lanes, fine.shape[1] if multiplier == 1 else 1, ACCESS_BYTES // itemsize)
    candidates = list(_ever_smaller(ThreadTile(kind, rows, columns, lanes, height.kernel, channels_last)))
    if kind.is_weighted and not kind.owns_cells:
        # Looping over the kernel's rows beats a tile too small to share its loads.
        shared = sum(tile.rows * tile.columns >= 4 for tile in candidates)
        candidates.insert(shared, ThreadTile(kind, rows=1, columns=8, lanes=1, band=1, channels_last=channels_last))
    return next((tile for tile in candidates if _fits(tile, axes, itemsize)), None)


def _pack(spec: TensorSpec, tile: ThreadTile, step: int, alignment: int) -> int:
    """Return how many elements one aligned access moves, wholly in or out of bounds; 0 if they are not adjacent."""
    axis = 1 if tile.channels_last else 4
    if spec.strides[axis] != 1:
        return 0
    others = spec.strides[:axis] + spec.strides[axis + 1 :]
    run = tile.lanes if tile.channels_last else step
    return math.gcd(run, spec.shape[axis], alignment // spec.dtype.itemsize, *others)


def tile_grid(tile: ThreadTile, planes: Sequence[int], windows: Sequence[int]) -> Grid:
    (batch, channels), (depth, height, width) = planes, windows
    shape = (batch, channels // tile.lanes, depth, -(-height // tile.rows), -(-width // tile.columns))
    return Grid(shape, tile.channels_last)


def tiled(launch: Launch, tile: ThreadTile, alignments: Mapping[str, int]) -> Launch:
    """Return a launch adapted to a tile.

    Windows slide over its first, fine, operand. The next is coarse, with a cell for each window, and so are indices.
    """
    axes, spatial = launch.axes, launch.operands[: 2 if tile.kind.is_weighted else 3]
    macros = {**launch.macros, "TILED": 1, "CHANNELS_LAST": int(tile.channels_last)}
    macros |= {"TH": tile.rows, "TW": tile.columns, "LANES": tile.lanes, "BAND": tile.band}
    for letter, axis in zip("DHW", axes, strict=True):
        values = (axis.kernel, axis.stride, axis.dilation, axis.before)
        macros |= {field + letter: value for field, value in zip("KSDP", values, strict=True)}
    steps = {"FINE": tile.columns * axes[2].stride, "COARSE": tile.columns, "INDEX": tile.columns}
    for (role, step), (name, spec) in zip(steps.items(), spatial, strict=False):
        macros[f"{role}_PACK"] = _pack(spec, tile, step, alignments[name]) if name else 0

    # 32-bit arithmetic is faster. It will do if it can number the threads, and any cell that a tile may touch
    # within its plane, padding included. The offset of the plane itself always has 64 bits.
    spans = [
        max(axis.size, axis.out * axis.stride) + more * axis.stride + axis.extent + axis.before
        for axis, more in zip(axes, (0, tile.rows, tile.columns), strict=True)
    ]
    reaches = [
        sum(span * abs(stride) for span, stride in zip(spans, operand.spec.strides[2:], strict=True))
        for operand in spatial
    ]
    counts = (math.prod(launch.threads.shape) + math.prod(launch.cells) + BLOCK_THREADS) * tile.lanes
    other_sizes = [spec.size for _, spec in launch.operands[len(spatial) :]]
    largest = max(counts * launch.multiplier, math.prod(spans), *reaches, *other_sizes)
    return replace(launch, macros=macros, bits=32 if largest < 2**31 else 64)
