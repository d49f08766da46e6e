"""A track follows one axis through all of a graph's steps, to say what a piece needs of each tensor along it.

A piece is the whole graph, with cells dropped from the start and the end of every tensor. If each step loses a whole
number of strides, the remaining windows lie exactly where they did. Only the ones that touch a new edge are wrong:

    input     a b c d e f g h i j k l      piece:  c d e f g h i j
    kernel 3  A B C D E F G H I J K L              ? D E F G H I ?
    stride 2   P   Q   R   S   T   U                ?   R   S   ?

The fewest cells that can be dropped in this way are a period. Each tensor has its own number of cells in a period.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from functools import partial
from typing import NamedTuple

from opserve_core.geometry.padding_modes import PaddingMode
from opserve_core.geometry.windows import Axis
from opserve_core.graph import CheckedGraph, CheckedStep
from opserve_core.operators.problem import Family, is_parameter

from .reaches import Reach


class _CannotCut(Exception):
    """Some step does not allow a cut along this axis."""


class _Link(NamedTuple):
    """A link says how one result of a step depends on one of its inputs, along the axis."""

    source: str
    result: str
    ratio: Fraction  # The result has this many cells for each of the source's.
    needs: Callable[[range], range]  # It gives the source's cells that a range of the result's needs.
    window: Axis | None = None  # The result slides this window over the source.
    mode: PaddingMode = PaddingMode.NONE
    unpools: bool = False


class Track:
    """A track knows the period of one axis, and the tensors that run along it."""

    def __init__(self, links: list[_Link], own_axes: Mapping[str, int], graph: CheckedGraph) -> None:
        self.own_axes = own_axes  # A weight's first axis runs along its convolution's channels.
        self.lengths = {name: graph.tensors[name].shape[axis] for name, axis in own_axes.items()}
        self.period = _cells_per_period(links, set(own_axes))
        self._links = links
        padded = [link for link in links if link.window and (link.window.before or link.window.after)]
        # With circular padding, a piece reads on past the input's ends, and both of its edges are new ones.
        self._wraps = any(link.mode is PaddingMode.CIRCULAR for link in padded)
        if self._wraps:
            is_on_one_grid = len(set(self.lengths.values())) == 1 and set(self.period.values()) == {1}
            has_edges = any(link.mode is not PaddingMode.CIRCULAR for link in padded)
            if not is_on_one_grid or has_edges or any(link.unpools for link in links):
                raise _CannotCut

    def reaches(self, wanted: Mapping[str, range]) -> dict[str, Reach]:
        """Return the cells of each tensor in the smallest piece that gets the wanted ranges of results right."""
        needed = {name: cells for name, cells in wanted.items() if cells}
        for link in reversed(self._links):
            if link.result in needed:
                cells = link.needs(needed[link.result])
                if link.window and not self._wraps:
                    cells = _inside(link.window, cells)
                needed[link.source] = _hull(needed.get(link.source, cells), cells)
        first = min(cells.start // self.period[name] for name, cells in needed.items())
        last = min((self.lengths[name] - cells.stop) // self.period[name] for name, cells in needed.items())
        if self._wraps and first + last <= 0:
            first = last = 0
        # A step must be valid in the piece even if none of its results are wanted there.
        while (short := self._periods_short(first + last)) > 0 and (first > 0 or last > 0):
            from_first = min(short, max(first, 0))
            first, last = first - from_first, last - min(short - from_first, max(last, 0))
        mode = PaddingMode.CIRCULAR if self._wraps else PaddingMode.NONE
        return {
            name: Reach(range(first * self.period[name], length - last * self.period[name]), length, mode)
            for name, length in self.lengths.items()
        }

    def _periods_short(self, dropped: int) -> int:
        """Return how many fewer periods may be dropped, if each tensor is to keep a cell and hold a whole window."""
        least = dict.fromkeys(self.lengths, 1)
        for link in self._links:
            if link.window:
                least[link.source] = max(least[link.source], link.window.span)
        return dropped - min((self.lengths[name] - cells) // self.period[name] for name, cells in least.items())


def track_along(graph: CheckedGraph, axis: int) -> Track | None:
    """Return the track of an axis, or None if the graph cannot be cut along it."""
    try:
        own_axes: dict[str, int | None] = {}
        for step in graph.steps:
            for role, name in step.names.items():
                if own_axes.setdefault(name, _own_axis(step, role, axis)) != _own_axis(step, role, axis):
                    raise _CannotCut
        links = [link for step in graph.steps for link in _links_of(graph, step, axis)]
        along = {name: own for name, own in own_axes.items() if own is not None}
        # The pieces' shares of a weight's gradient are added up, so no two pieces may hold the same cell.
        is_summed = any(name not in along for name in graph.results)
        if is_summed and any(link.window or link.ratio != 1 for link in links):
            raise _CannotCut
        return Track(links, along, graph)
    except _CannotCut:
        return None


def _own_axis(step: CheckedStep, role: str, axis: int) -> int | None:
    if not is_parameter(role):
        return axis
    return 0 if step.problem.data_format.letters[axis] == "C" else None


def _links_of(graph: CheckedGraph, step: CheckedStep, axis: int) -> Iterator[_Link]:
    problem, names = step.problem, step.names
    for role in problem.inputs:
        producer = _pooling_with_indices(graph, names[role])
        if producer and role != "indices" and axis in producer.problem.data_format.spatial:
            raise _CannotCut  # The step reads indices as numbers, and those depend on where the piece starts.
    if axis not in problem.data_format.spatial:
        yield from _plane_links(graph, step, axis)
    elif problem.family is Family.UNPOOLING:
        yield from _unpooling_links(graph, step, axis)
    elif problem.family.is_gradient:
        raise _CannotCut
    else:
        window = _window_along(step, axis)
        for role in problem.outputs:
            ratio, needs = Fraction(window.parts, window.stride), partial(_cells_under, window)
            yield _Link(names["input"], names[role], ratio, needs, window, problem.padding_mode)


def _plane_links(graph: CheckedGraph, step: CheckedStep, axis: int) -> Iterator[_Link]:
    """Yield the links along the batch or the channels. A convolution may have several outputs for each channel."""
    if "indices" in step.problem.inputs:
        producer = _pooling_with_indices(graph, step.names["indices"])
        if producer and axis in producer.problem.data_format.spatial:
            raise _CannotCut
    lengths = {
        role: graph.tensors[name].shape[own]
        for role, name in step.names.items()
        if (own := _own_axis(step, role, axis)) is not None
    }
    for source in lengths.keys() & step.problem.inputs.keys():
        for result in lengths.keys() & step.problem.outputs.keys():
            ratio = Fraction(lengths[result] or 1, lengths[source] or 1)
            yield _Link(step.names[source], step.names[result], ratio, partial(_scaled, 1 / ratio))


def _unpooling_links(graph: CheckedGraph, step: CheckedStep, axis: int) -> Iterator[_Link]:
    """Yield the links of an unpooling that undoes an earlier step, each of whose indices lies in its own window."""
    pooling, names, data_format = (
        _pooling_with_indices(graph, step.names["indices"]),
        step.names,
        step.problem.data_format,
    )
    if pooling is None or pooling.problem.padding_mode or pooling.problem.missing:
        raise _CannotCut
    planes = (data_format.spatial_part(graph.tensors[name].shape) for name in (pooling.names["input"], names["output"]))
    if pooling.problem.data_format.spatial != data_format.spatial or len(set(planes)) > 1:
        raise _CannotCut
    window = _window_along(pooling, axis)
    ratio, needs = Fraction(window.stride, window.parts), partial(windows_over, window)
    for role in step.problem.inputs:
        yield _Link(names[role], names["output"], ratio, needs, unpools=True)


def _pooling_with_indices(graph: CheckedGraph, name: str) -> CheckedStep | None:
    """Return the step whose indices have this name, if there is one."""
    steps = (step for step in graph.steps if "indices" in step.problem.outputs and step.names["indices"] == name)
    return next(steps, None)


def _window_along(step: CheckedStep, axis: int) -> Axis:
    problem = step.problem
    return problem.axes[-problem.rank :][problem.data_format.spatial.index(axis)]


def _cells_per_period(links: list[_Link], names: set[str]) -> dict[str, int]:
    """Return the fewest cells that each tensor can lose, if every link is to keep its ratio."""
    scales = {min(names): Fraction(1)}
    while any((link.source in scales) != (link.result in scales) for link in links):
        for link in links:
            if link.source in scales:
                scales.setdefault(link.result, scales[link.source] * link.ratio)
            elif link.result in scales:
                scales[link.source] = scales[link.result] / link.ratio
    if scales.keys() != names or any(scales[link.result] != scales[link.source] * link.ratio for link in links):
        raise _CannotCut
    common = math.lcm(*(scale.denominator for scale in scales.values()))
    return {name: int(scale * common) for name, scale in scales.items()}


def _scaled(ratio: Fraction, cells: range) -> range:
    return range(math.floor(cells.start * ratio), math.ceil(cells.stop * ratio))


def _hull(first: range, second: range) -> range:
    return range(min(first.start, second.start), max(first.stop, second.stop))


def _cells_under(window: Axis, outputs: range) -> range:
    return range(window.bounds(outputs[0])[0], window.bounds(outputs[-1])[1])


def _inside(window: Axis, cells: range) -> range:
    """Return the real cells among these, with all that their padding may copy."""
    start, stop = cells.start, cells.stop
    if cells.start < 0:
        stop = max(stop, window.before + 1)
    if cells.stop > window.size:
        start = min(start, window.size - window.after - 1)
    return range(max(start, 0), min(stop, window.size))


def windows_over(window: Axis, cells: range) -> range:
    """Return the windows that hold any of these cells. Those that lie off either end go with that end."""
    start, stop = (cell * window.parts + window.before for cell in (cells.start, cells.stop))
    first = (start - window.extent) // window.stride + 1 if cells.start else 0
    end = (stop - 1) // window.stride + 1 if cells.stop < window.size else window.out
    first = min(max(first, 0), window.out - 1)
    return range(first, min(max(end, first + 1), window.out))
