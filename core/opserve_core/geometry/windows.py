"""This module works out window geometry for any rank, in Python integers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from opserve_core.arguments import WINDOW_MAX, as_list, flag, integer, per_axis
from opserve_core.errors import ArgumentError, shown

AXIS_NAMES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}
MOST_PARTS = 2**50  # An axis has no more parts than this, so that float64 counts them exactly.


@dataclass(frozen=True)
class Axis:
    """An axis describes how a window moves along it: `size` input cells give `out` outputs.

    The defaults are a unit axis.

    An uneven axis, as adaptive pooling has, cuts each cell into several `parts`. Its kernel, stride and `before` count
    parts, a window holds every cell that it touches, and nothing outside the input counts as padding.
    """

    size: int = 1
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    out: int = 1
    parts: int = 1

    @property
    def extent(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def overhang(self) -> int:
        """Return how far the last window reaches past the input. With ceil_mode this can exceed `after`."""
        return max(0, (self.out - 1) * self.stride - self.before + self.extent - self.size)

    @property
    def most_taps(self) -> int:
        return self.kernel if self.parts == 1 else max(1, (self.kernel - 2) // self.parts + 2)

    @property
    def span(self) -> int:
        """Return the most cells from a window's first to its last."""
        return self.extent if self.parts == 1 else self.most_taps

    @property
    def overlap(self) -> float:
        """Return an upper bound on the average number of windows that hold a cell."""
        return self.out * min(self.most_taps, math.ceil(self.size / self.dilation)) / self.size

    def bounds(self, output: Any) -> tuple[Any, Any]:
        """Return where a window starts and ends, padding included. It takes an integer or an array of them."""
        start = output * self.stride - self.before
        return start // self.parts, -(-(start + self.extent) // self.parts)

    def simplified(self) -> "Axis":
        """Return the axis without the fields that make no difference, so that more windows share a kernel."""
        return replace(
            self, stride=self.stride if self.out > 1 else 1, dilation=self.dilation if self.kernel > 1 else 1
        )

    def transposed(self) -> "Axis":
        """Return the axis from the outputs to the input, in which a cell's window is the outputs that hold it.

        The windows must have no dilation.
        """
        return Axis(
            size=self.out,
            kernel=self.parts + self.kernel - self.stride,
            stride=self.parts,
            before=self.kernel - self.stride - self.before,
            out=self.size,
            parts=self.stride,
        )


def kept_axis(size: int) -> Axis:
    """Return an axis with no window, along which each cell is its own output."""
    return Axis(size=size, out=size)


def is_uneven(axes: Sequence[Axis]) -> bool:
    return any(axis.parts > 1 for axis in axes)


def is_on_input_grid(axes: Sequence[Axis]) -> bool:
    """Return whether each cell of the input has its own result: every stride is 1, and no length changes."""
    return all(axis.stride == 1 and axis.out == axis.size for axis in axes)


def taps_per_window(axes: Sequence[Axis]) -> int:
    return math.prod(axis.most_taps for axis in axes)


def unpadded(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    """Return the same windows, over an input that already has its padding."""
    return tuple(replace(axis, size=axis.before + axis.size + axis.after, before=0, after=0) for axis in axes)


def output_sizes(axes: Sequence[Axis]) -> tuple[int, ...]:
    return tuple(axis.out for axis in axes)


def stride_or_kernel(stride: object, kernel: tuple[int, ...]) -> tuple[int, ...]:
    return kernel if stride is None or as_list(stride) == [] else per_axis(stride, "stride", len(kernel))


def _named_padding(name: str, axis: Axis) -> tuple[int, int]:
    if name.lower() == "valid":
        return 0, 0
    if name.lower() != "same":
        causal = f". For a causal window, give the pair [[{axis.extent - 1}, 0]]" if name.lower() == "causal" else ""
        raise ArgumentError(f'padding {shown(name)} is unknown; the names are "valid" and "same"{causal}', "padding")
    total = max(0, (count_same_windows(axis.size, axis) - 1) * axis.stride + axis.extent - axis.size)
    return total // 2, total - total // 2


def _padding_pairs(padding: object, axes: Sequence[Axis]) -> tuple[list[tuple[int, ...]], bool]:
    """Return (before, after) for each axis, and whether the caller gave plain integers."""
    if isinstance(padding, str):
        return [_named_padding(padding, axis) for axis in axes], False
    pairs = [as_list(entry) for entry in as_list(padding) or []]
    if all(pair is None for pair in pairs):
        return [(cells, cells) for cells in per_axis(0 if padding is None else padding, "padding", len(axes), 0)], True
    if len(pairs) != len(axes) or any(pair is None or len(pair) != 2 for pair in pairs):
        rule = f"must have exactly one [before, after] pair per axis, {len(axes)} in all"
        raise ArgumentError(f"padding {shown(padding)} {rule}", "padding")
    return [per_axis(pair, "padding", 2, 0) for pair in pairs], False


def _floor_sum(count: int, step: int, start: int, divisor: int) -> int:
    """Return the sum of (start + i * step) // divisor for i below count, in logarithmic time."""
    total = 0
    while count:
        total += start // divisor * count + step // divisor * (count * (count - 1) // 2)
        step, start = step % divisor, start % divisor
        count, start = divmod(step * count + start, divisor)
        step, divisor = divisor, step
    return total


def _has_empty_window(axis: Axis) -> bool:
    # A window that starts in the padding first lands at (start mod dilation), which can be past a short input.
    # There may be 2^31 such windows, so they are counted and not visited.
    if axis.dilation <= axis.size:
        return False
    count = min(axis.out, -(-axis.before // axis.stride))
    start = -axis.before % axis.dilation
    shifted = start + axis.dilation - axis.size
    return _floor_sum(count, axis.stride, shifted, axis.dilation) > _floor_sum(count, axis.stride, start, axis.dilation)


def may_hold_only_padding(axis: Axis) -> bool:
    """Return whether the padding is as wide as a window, or a dilated window steps over the whole input."""
    return max(axis.before, axis.after) >= axis.extent or _has_empty_window(axis)


def _check_pool_padding(axis: Axis, name: str, plain: bool) -> None:
    widest = max(axis.before, axis.after)
    most = axis.kernel // 2 if plain else axis.extent - 1
    if widest > most:
        rule = f"is more than half of kernel_size {axis.kernel}" if plain else "would hold a whole window"
        fits_as_pair = plain and axis.dilation > 1 and widest < axis.extent
        other = f", or give a pair for each axis, such as [{widest}, {widest}]" if fits_as_pair else ""
        raise ArgumentError(f"padding {widest} on the {name} axis {rule}; use at most {most}{other}", "padding")


def count_windows(size: Any, axis: Axis, ceil_mode: bool) -> Any:
    """Count the windows along an input of this length.

    It only adds and divides, so the length may be a compiler's symbol.
    """
    room = axis.after - axis.extent
    if ceil_mode:
        room = max(room, min(room + axis.stride - 1, -1))  # A window may hang over the end, but not start past it.
    return (size + axis.before + room) // axis.stride + 1


def count_same_windows(size: Any, axis: Axis) -> Any:
    """Count the windows that the padding "same" gives along an input of this length."""
    return (size + axis.stride - 1) // axis.stride


def _checked_count(axis: Axis, name: str, ceil_mode: bool) -> int:
    padded = axis.size + axis.before + axis.after
    out: int = count_windows(axis.size, axis, ceil_mode)
    if out < 1:
        dilated = f" with dilation {axis.dilation}" if axis.dilation > 1 else ""
        raise ArgumentError(
            f"kernel_size {axis.kernel}{dilated} spans {axis.extent} cells, but the input's "
            f"{name} is {axis.size}, or {padded} with padding; the output would be empty",
            "kernel_size",
        )
    return out


def window_axes(
    sizes: Sequence[int],
    kernel: tuple[int, ...],
    stride: tuple[int, ...],
    padding: object,
    dilation: object,
    *,
    needs_real_cells: bool,
    ceil_mode: bool = False,
) -> tuple[Axis, ...]:
    """Check a window against the input's spatial `sizes`, and count its positions on each axis.

    Where padding holds no cells, each window `needs_real_cells`.
    """
    names = AXIS_NAMES[len(sizes)]
    dilations = per_axis(1 if dilation is None else dilation, "dilation", len(sizes))
    bare = [Axis(*fields) for fields in zip(sizes, kernel, stride, dilations, strict=True)]
    pairs, plain = _padding_pairs(padding, bare)
    axes = []
    for axis, name, (before, after) in zip(bare, names, pairs, strict=True):
        if axis.extent > WINDOW_MAX:
            raise ArgumentError(
                f"kernel_size {axis.kernel} with dilation {axis.dilation} spans {axis.extent} cells on the {name} "
                f"axis; the most is {WINDOW_MAX}",
                "dilation",
            )
        axis = replace(axis, before=before, after=after)
        if needs_real_cells:
            _check_pool_padding(axis, name, plain)
        axis = replace(axis, out=_checked_count(axis, name, ceil_mode))
        if needs_real_cells and _has_empty_window(axis):
            raise ArgumentError(
                f"dilation {axis.dilation} steps over the input's whole {name} of {axis.size}, so a window holds "
                "only padding; use less dilation or padding",
                "dilation",
            )
        axes.append(axis)
    return tuple(axes)


def pooling_axes(
    sizes: Sequence[int],
    kernel_size: object,
    stride: object,
    padding: object,
    dilation: object,
    ceil_mode: object,
    *,
    counts_padding: bool = False,
) -> tuple[Axis, ...]:
    kernel = per_axis(kernel_size, "kernel_size", len(sizes))
    steps = stride_or_kernel(stride, kernel)
    return window_axes(
        sizes,
        kernel,
        steps,
        padding,
        dilation,
        needs_real_cells=not counts_padding,
        ceil_mode=flag(ceil_mode, "ceil_mode"),
    )


def adaptive_axes(sizes: Sequence[int], output_size: object) -> tuple[Axis, ...]:
    """Return windows that share out each axis among its outputs. An `output_size` of None keeps that axis."""
    entries = as_list(output_size)
    if entries is not None and len(entries) == len(sizes):
        outs = [
            size if entry is None else integer(entry, "output_size", 1, WINDOW_MAX)
            for size, entry in zip(sizes, entries, strict=True)
        ]
    else:
        outs = list(per_axis(output_size, "output_size", len(sizes)))
    axes = []
    for name, size, out in zip(AXIS_NAMES[len(sizes)], sizes, outs, strict=True):
        common = math.gcd(size, out)
        axis = Axis(size, kernel=size // common, stride=size // common, out=out, parts=out // common)
        if axis.kernel > WINDOW_MAX or size * axis.parts > MOST_PARTS:
            raise ArgumentError(f"the input's {name} of {size} is too long for output_size {out}", "output_size")
        axes.append(axis)
    return tuple(axes)
