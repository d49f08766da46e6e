"""This module explains where one element of a result comes from, for someone whose kernel got it wrong."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opserve_core.geometry.padding_modes import PaddingMode
from opserve_core.geometry.windows import AXIS_NAMES, Axis
from opserve_core.operators.problem import Family, Problem, is_parameter
from opserve_core.statistics.deviation import Deviation
from opserve_core.statistics.ranks import Quantile
from opserve_core.tables import table
from opserve_kernels.lowering.gaussian_weights import filters_of
from opserve_kernels.reference.statistics.mean import divisors_at
from opserve_kernels.reference.windows import has_too_few, window_patches

from .answers import Arrays

Place: TypeAlias = tuple[int, ...]

MOST_TAPS = 11  # This many are shown along one axis.
MOST_TERMS = 27


def element(name: str, at: Iterable[object]) -> str:
    return f"{name}[{', '.join(map(str, at))}]"


class _Contents(NamedTuple):
    """These are the contents of one window, under its footprint."""

    counted: NDArray[Any]
    gaps: int  # This many cells equal nodata.
    in_padding: int  # With a footprint, this many taps lie over padding that holds no cells.


class _Explainer:
    """An explainer works over `(N, C, spatial axes)`, and names elements in the caller's own order."""

    def __init__(self, problem: Problem, tensors: Arrays) -> None:
        self._problem, self._rank, self._axes = problem, problem.rank, problem.axes[-problem.rank :]
        self._unit_axes = (0,) * (3 - problem.rank)
        self._shape = next(iter(problem.outputs.values())).shape
        self._tensors = {
            name: array if is_parameter(name) else problem.data_format.view(array)[:, :, *self._unit_axes]
            for name, array in tensors.items()
        }
        self._mode = problem.padding_mode
        if "weight" in tensors:
            self._multiplier = len(tensors["weight"]) // self._tensors["input"].shape[1]

    def place_of(self, name: str, own: Place) -> Place:
        if is_parameter(name):
            return own
        at = self._problem.data_format.place_in_view(own, self._shape)
        return at[:2] + at[-self._rank :]

    def _own_order(self, at: Place) -> Place:
        return self._problem.data_format.own_place((*at[:2], *self._unit_axes, *at[2:]), self._shape)

    def _value(self, name: str, at: Place) -> str:
        return f"{element(name, at if is_parameter(name) else self._own_order(at))} = {self._tensors[name][at]!s}"

    def _input_plane(self, plane: Place) -> str:
        whole_axis = -1
        places = [":" if at == whole_axis else at for at in self._own_order((*plane, *[whole_axis] * self._rank))]
        while places and places[-1] == ":":
            places.pop()
        return element("input", places) if places else "input"

    def _divisor(self, outputs: Place) -> int:
        return int(divisors_at(self._problem, [np.array(at) for at in (*self._unit_axes, *outputs)]))

    def _pointed_at(self, at: Place, plane: Sequence[int]) -> Place:
        return (*at[:2], *map(int, np.unravel_index(self._tensors["indices"][at], plane)))

    def _contents(self, at: Place) -> _Contents:
        problem, input = self._problem, self._tensors["input"][:, :, *[None] * len(self._unit_axes)]
        box = tuple(slice(cell, cell + 1) for cell in (*at[:2], *self._unit_axes, *at[2:]))
        blocks = list(window_patches(replace(problem, missing=None), input, box))
        cells = np.concatenate([block.cells[block.counted] for block in blocks])
        counted = cells[~problem.missing.matches(cells)] if problem.missing else cells
        return _Contents(counted, len(cells) - len(counted), sum(int(block.in_padding.sum()) for block in blocks))

    def _window(self, plane: Place, at: Place, winner: Place = (), weights: Place = ()) -> Iterator[str]:
        """Yield a table of the taps of output `at`, with their positions in the input's `plane` along the edges."""
        windows = [range(*axis.bounds(cell), axis.dilation) for axis, cell in zip(self._axes, at[2:], strict=True)]
        positions = [window[:MOST_TAPS] for window in windows]
        footprint, missing = self._problem.footprint, self._problem.missing

        def text(taps: Place) -> str:
            places = [(along[tap], axis) for along, tap, axis in zip(positions, taps, self._axes, strict=True)]
            cell = tuple(self._mode.copied_cell(position, axis.size) for position, axis in places)
            real = all(0 <= position < axis.size for position, axis in zip(cell, self._axes, strict=True))
            overhangs = any(position >= axis.size + axis.after for position, axis in places)
            holds_a_cell = not overhangs and (real or bool(self._mode))
            held = self._tensors["input"][*plane, *cell] if real else self._tensors["input"].dtype.type(0)
            value = str(held) if holds_a_cell else "pad"
            if weights:
                value = f"({value})" if real and missing and missing.matches(np.asarray(held)) else value
                return f"{value} * {self._tensors['weight'][*weights, *taps]!s}"
            if footprint is not None and not footprint[*self._unit_axes, *taps]:
                return ". "
            if holds_a_cell and missing and missing.matches(np.asarray(held)):
                return f"({value})"
            return f"[{value}]" if holds_a_cell and (*plane, *cell) == winner else f"{value} "

        cut = f", cut to {MOST_TAPS} taps an axis" if windows != positions else ""
        yield f"Its window in {self._input_plane(plane)}{', times the weight' if weights else ''}{cut}:"
        rows: list[Sequence[object]] = [["", *(f"{position}{'' if weights else ' '}" for position in positions[-1])]]
        for outer in itertools.product(*(range(len(along)) for along in positions[:-1])):
            label = ", ".join(str(along[tap]) for along, tap in zip(positions, outer, strict=False))
            rows.append([label and f"{label}:", *(text((*outer, tap)) for tap in range(len(positions[-1])))])
        yield from (f"  {line}" for line in table(rows, ">"))
        if footprint is not None:
            yield "A dot is outside the footprint."
        if missing:
            yield f"A cell in parentheses is nodata, and {'gives its window a hole' if weights else 'does not count'}."

    def window(self, name: str, at: Place) -> Iterator[str]:
        return self._window(at[:2], at)

    def _keeps_a_hole(self, at: Place) -> bool:
        missing = self._problem.missing
        return bool(missing and missing.keeps_holes and missing.matches(np.asarray(self._tensors["input"][at])))

    def _move_off_nodata(self, name: str, at: Place, result: str) -> str:
        """Return the remark about a result that may have moved off nodata, or nothing for any other."""
        missing, results = self._problem.missing, self._tensors[name]
        may_have_moved = missing and results[at] == missing.in_result.neighbour(results.dtype)
        return f"A {result} that equals nodata moves to the next value." if may_have_moved else ""

    def _pooled(self, at: Place, outcome: Callable[[_Contents], str], winner: Place = ()) -> Iterator[str]:
        yield from self._window(at[:2], at, winner=winner)
        contents, missing = self._contents(at), self._problem.missing
        index = ", with the index -1" if "indices" in self._tensors else ""
        is_deviation = isinstance(self._problem.statistic, Deviation)
        hole = "a hole" if is_deviation else "nodata"  # A deviation's holes may be NaN, whatever nodata is.
        if self._keeps_a_hole(at):
            yield f'{self._value("input", at)} is a hole, so holes="keep" gives {hole}{index}.'
        elif missing and has_too_few(self._problem, count := len(contents.counted)):
            least = "what min_count and ddof ask for" if is_deviation else "min_count"
            yield f"Counted cells: {count}. That is below {least}, {missing.min_count}, so it gives {hole}{index}."
        else:
            yield outcome(contents)

    def average(self, name: str, at: Place) -> Iterator[str]:
        problem, dtype = self._problem, self._tensors[name].dtype
        rounding = ", and rounded to the nearest, with ties to even" if dtype.kind in "iu" else ""

        def outcome(contents: _Contents) -> str:
            if problem.footprint is None:
                divisor = self._divisor(at[2:]) - contents.gaps
            else:
                divisor = len(contents.counted) + contents.in_padding * problem.divisor.counts_padding
            move = self._move_off_nodata(name, at, "mean")
            return f"The window's sum is divided by {problem.divisor.fixed or divisor}{rounding}. {move}".strip()

        return self._pooled(at, outcome)

    def quantile(self, name: str, at: Place) -> Iterator[str]:
        assert isinstance(self._problem.statistic, Quantile)
        q = self._problem.statistic.q

        def outcome(contents: _Contents) -> str:
            cells = contents.counted
            if (cells != cells).any():
                return "A counted NaN gives NaN."
            middle = "middle" if len(cells) % 2 else "lower of the two middles"
            last = len(cells) - 1
            reason = f"the {middle}" if q == 0.5 else f"which is 1 + floor({q} * {last})"
            return f"Counted cells: {len(cells)}. In order, it is number {math.floor(q * last) + 1}, {reason}."

        return self._pooled(at, outcome)

    def deviation(self, name: str, at: Place) -> Iterator[str]:
        assert isinstance(self._problem.statistic, Deviation)
        ddof = self._problem.statistic.ddof

        def outcome(contents: _Contents) -> str:
            cells = contents.counted.astype(np.float64)
            if len(cells) <= ddof:
                return f"Counted cells: {len(cells)}. That is not above ddof, {ddof}, so it gives NaN."
            if not np.isfinite(cells).all():
                return "A counted cell that is not finite gives NaN."
            return (
                f"Counted cells: {len(cells)}, with a mean of {cells.mean()}. It is the root of the sum of their "
                f"squared deviations over {len(cells) - ddof}. {self._move_off_nodata(name, at, 'result')}"
            ).strip()

        return self._pooled(at, outcome)

    def mode(self, name: str, at: Place) -> Iterator[str]:
        def outcome(contents: _Contents) -> str:
            _, times = np.unique(contents.counted, return_counts=True)
            tie = ", and is the smallest of those that do" if (times == times.max()).sum() > 1 else ""
            return f"Counted cells: {times.sum()}. The commonest value fills {times.max()}{tie}."

        return self._pooled(at, outcome)

    def average_backward(self, name: str, at: Place) -> Iterator[str]:
        bounds = [axis.transposed().bounds(cell) for axis, cell in zip(self._axes, at[2:], strict=True)]
        over = [range(max(start, 0), min(end, axis.out)) for (start, end), axis in zip(bounds, self._axes, strict=True)]
        yield "It is the sum over the windows that hold it:"
        yield from _first(
            f"({self._value('grad_output', (*at[:2], *outputs))}) / {self._divisor(outputs)}"
            for outputs in itertools.product(*over)
        )

    def pool(self, name: str, at: Place) -> Iterator[str]:
        if (index := self._tensors["indices"][at]) < 0:
            return self._pooled(at, lambda _: "The winner is a zero of the padding, whose index is -1.")
        winner = self._pointed_at(at, [axis.size for axis in self._axes])
        outcome = f"The winner is {self._value('input', winner)}, at index {index} of its plane."
        return self._pooled(at, lambda _: outcome, winner)

    def conv(self, name: str, at: Place) -> Iterator[str]:
        image, channel = at[:2]
        yield from self._window((image, channel // self._multiplier), at, weights=(channel, 0))
        if self._keeps_a_hole(cell := (image, channel // self._multiplier, *at[2:])):
            yield f'{self._value("input", cell)} is a hole, so holes="keep" gives nodata.'
            return
        if "bias" in self._tensors:
            yield f"Plus {self._value('bias', (channel,))}."
        if (dtype := self._tensors[name].dtype).kind in "iu":
            yield f"The sum is rounded to the nearest, with ties to even, and saturated to {dtype}."
        if move := self._move_off_nodata(name, at, "sum"):
            yield move

    def gaussian(self, name: str, at: Place) -> Iterator[str]:
        yield from self._window(at[:2], at)
        if self._keeps_a_hole(at):
            yield f'{self._value("input", at)} is a hole, so holes="keep" gives nodata.'
            return
        yield "It is the sum of the cells, each times one weight for each axis. From the middle outwards, those are:"
        for axis_name, filter in zip(AXIS_NAMES[self._rank], filters_of(self._problem)[-self._rank :], strict=True):
            weights = filter._replace(size=filter.whole_radius, padding_mode=PaddingMode.ZEROS).half_weights()
            listed = ", ".join(f"{weight:.6g}" for weight in weights[:MOST_TAPS])
            yield f"  {axis_name}, to a radius of {filter.whole_radius}: {listed}{', ...' * (len(weights) > MOST_TAPS)}"
        if self._problem.missing:
            zeros = ", which zeros of the padding do not" if self._mode is PaddingMode.ZEROS else ""
            yield f"It is divided by the sum of the weights of the cells that count{zeros}. With none, it gives nodata."
        if (dtype := self._tensors[name].dtype).kind in "iu":
            yield f"It is rounded once, at the end: to the nearest, with ties to even, and saturated to {dtype}."
        if move := self._move_off_nodata(name, at, "result"):
            yield move

    def _sent_here(self, source: str, name: str, at: Place, rule: str) -> Iterator[str]:
        plane = at[:2]
        index = np.ravel_multi_index(at[2:], self._tensors[name].shape[2:])
        cells = np.argwhere(self._tensors["indices"][plane] == index)
        if not len(cells):
            yield f"Nothing has its index, {index}, so it is zero."
        else:
            yield f"{rule} whose index is {index}:"
            yield from _first(self._value(source, (*plane, *map(int, cell))) for cell in cells)

    def unpool(self, name: str, at: Place) -> Iterator[str]:
        return self._sent_here("input", name, at, "It is the last of the inputs")

    def pool_backward(self, name: str, at: Place) -> Iterator[str]:
        return self._sent_here("grad_output", name, at, "It is the sum of the gradients")

    def unpool_backward(self, name: str, at: Place) -> Iterator[str]:
        source = self._pointed_at(at, self._tensors["grad_output"].shape[2:])
        yield f"{self._value('indices', at)} points at {self._value('grad_output', source)}."

    def conv_backward(self, name: str, at: Place) -> Iterator[str]:
        if name == "grad_input":
            yield f"It is the sum over the windows that hold it{', or a copy of it' if self._mode else ''}:"
            yield from _first(self._input_gradient_terms(at))
        elif name == "grad_bias":
            yield f"It is the sum of all of channel {at[0]} of grad_output."
        else:
            places = ", ".join(
                f"{axis_name} = {axis.stride} * output {axis_name} {tap * axis.dilation - axis.before:+}"
                for axis_name, axis, tap in zip(AXIS_NAMES[self._rank], self._axes, at[2:], strict=True)
            )
            yield f"It sums channel {at[0]} of grad_output times channel {at[0] // self._multiplier} of input,"
            yield f"at {places}."

    def _input_gradient_terms(self, at: Place) -> Iterator[str]:
        image, channel = at[:2]
        meetings = [_windows_over(axis, cell, self._mode) for axis, cell in zip(self._axes, at[2:], strict=True)]
        copies = range(channel * self._multiplier, (channel + 1) * self._multiplier)
        for copy, meeting in itertools.product(copies, itertools.product(*meetings)):
            cell, taps = zip(*meeting, strict=True)
            yield f"({self._value('grad_output', (image, copy, *cell))}) * ({self._value('weight', (copy, 0, *taps))})"


def _windows_over(axis: Axis, cell: int, mode: PaddingMode) -> list[tuple[int, int]]:
    """Return each window that holds an input cell or a copy of it, with the tap that lands there."""
    padding = [*range(-axis.before, 0), *range(axis.size, axis.size + axis.after)] if mode else []
    positions = [cell, *(position for position in padding if mode.copied_cell(position, axis.size) == cell)]
    offsets = ((at + axis.before - tap * axis.dilation, tap) for at in positions for tap in range(axis.kernel))
    return [
        (at // axis.stride, tap) for at, tap in offsets if at % axis.stride == 0 and 0 <= at < axis.out * axis.stride
    ]


def _first(terms: Iterator[str]) -> Iterator[str]:
    shown = list(itertools.islice(terms, MOST_TERMS)) or ["(none)"]
    yield from (f"  {term}" for term in [*shown, *(["..."] if next(terms, None) else [])])


# A pooling is explained by its statistic's name, and any other problem by its family.
_EXPLANATIONS: dict[str | Family, Callable[[_Explainer, str, Place], Iterator[str]]] = {
    "maximum": _Explainer.pool,
    "minimum": _Explainer.pool,
    "mean": _Explainer.average,
    "deviation": _Explainer.deviation,
    "quantile": _Explainer.quantile,
    "mode": _Explainer.mode,
    Family.EXTREME_GRADIENT: _Explainer.pool_backward,
    Family.AVERAGE_GRADIENT: _Explainer.average_backward,
    Family.UNPOOLING: _Explainer.unpool,
    Family.UNPOOLING_GRADIENT: _Explainer.unpool_backward,
    Family.CONVOLUTION: _Explainer.conv,
    Family.GAUSSIAN: _Explainer.gaussian,
    Family.CONVOLUTION_GRADIENT: _Explainer.conv_backward,
}


def explain(problem: Problem, tensors: Arrays, name: str, at: Place) -> list[str]:
    """Explain one element of a result. `tensors` holds the inputs and the right results.

    A statistic with no explanation of its own shows the element's window.
    """
    subject = problem.pooled_statistic.name if problem.pooled_statistic else problem.family
    explainer = _Explainer(problem, tensors)
    return list(_EXPLANATIONS.get(subject, _Explainer.window)(explainer, name, explainer.place_of(name, at)))
