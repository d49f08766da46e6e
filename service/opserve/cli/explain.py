"""Where one element of a result comes from, for someone whose kernel got it wrong."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from opserve_core.operators import Call
from opserve_core.operators.depthwise_conv import DepthwiseConv, DepthwiseConvBackward
from opserve_core.operators.max_pool import MaxPool, MaxPoolBackward
from opserve_core.operators.max_unpool import MaxUnpool, MaxUnpoolBackward
from opserve_core.problem import Problem
from opserve_core.windows import AXIS_NAMES, Axis

from .files import Arrays
from .usage import table

Place: TypeAlias = tuple[int, ...]

MOST_TAPS = 11  # shown along one axis
MOST_TERMS = 27


def element(name: str, at: Iterable[object]) -> str:
    return f"{name}[{', '.join(map(str, at))}]"


class _Explainer:
    def __init__(self, problem: Problem, tensors: Arrays) -> None:
        self._tensors, self._rank, self._axes = tensors, problem.rank, problem.axes[-problem.rank :]
        if "weight" in tensors:
            self._multiplier = len(tensors["weight"]) // tensors["input"].shape[-problem.rank - 1]

    def _value(self, name: str, at: Place) -> str:
        return f"{element(name, at)} = {self._tensors[name][at]!s}"

    def _pointed_at(self, at: Place, plane: Sequence[int]) -> Place:
        return (*at[: -self._rank], *map(int, np.unravel_index(self._tensors["indices"][at], plane)))

    def _window(self, plane: Place, at: Place, winner: Place = (), weights: Place = ()) -> Iterator[str]:
        """The taps of output `at`, with their positions in the input's `plane` along the edges."""
        positions = [
            range(cell * axis.stride - axis.before, 2**65, axis.dilation)[: min(axis.kernel, MOST_TAPS)]
            for axis, cell in zip(self._axes, at[-self._rank :], strict=True)
        ]

        def text(taps: Place) -> str:
            cell = tuple(along[tap] for along, tap in zip(positions, taps, strict=True))
            real = all(0 <= position < axis.size for position, axis in zip(cell, self._axes, strict=True))
            value = str(self._tensors["input"][*plane, *cell]) if real else "pad"
            if weights:
                return f"{value} * {self._tensors['weight'][*weights, *taps]!s}"
            return f"[{value}]" if (*plane, *cell) == winner else f"{value} "

        cut = f", cut to {MOST_TAPS} taps an axis" if any(axis.kernel > MOST_TAPS for axis in self._axes) else ""
        yield f"Its window in {element('input', plane)}{', times the weight' if weights else ''}{cut}:"
        rows: list[Sequence[object]] = [["", *(f"{position}{'' if weights else ' '}" for position in positions[-1])]]
        for outer in itertools.product(*(range(len(along)) for along in positions[:-1])):
            label = ", ".join(str(along[tap]) for along, tap in zip(positions, outer, strict=False))
            rows.append([label and f"{label}:", *(text((*outer, tap)) for tap in range(len(positions[-1])))])
        yield from (f"  {line}" for line in table(rows, ">"))

    def window(self, name: str, at: Place) -> Iterator[str]:
        return self._window(at[: -self._rank], at)

    def pool(self, name: str, at: Place) -> Iterator[str]:
        winner = self._pointed_at(at, [axis.size for axis in self._axes])
        yield from self._window(at[: -self._rank], at, winner=winner)
        yield f"The winner is {self._value('input', winner)}, at index {self._tensors['indices'][at]} of its plane."

    def conv(self, name: str, at: Place) -> Iterator[str]:
        *batch, channel = at[: -self._rank]
        yield from self._window((*batch, channel // self._multiplier), at, weights=(channel, 0))
        if "bias" in self._tensors:
            yield f"Plus {self._value('bias', (channel,))}."

    def _sent_here(self, source: str, name: str, at: Place, rule: str) -> Iterator[str]:
        plane = at[: -self._rank]
        index = np.ravel_multi_index(at[-self._rank :], self._tensors[name].shape[-self._rank :])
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
        source = self._pointed_at(at, self._tensors["grad_output"].shape[-self._rank :])
        yield f"{self._value('indices', at)} points at {self._value('grad_output', source)}."

    def conv_backward(self, name: str, at: Place) -> Iterator[str]:
        if name == "grad_input":
            yield "It is the sum over the windows that hold it:"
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
        *batch, channel = at[: -self._rank]
        meetings = map(_windows_over, self._axes, at[-self._rank :])
        copies = range(channel * self._multiplier, (channel + 1) * self._multiplier)
        for copy, meeting in itertools.product(copies, itertools.product(*meetings)):
            cell, taps = zip(*meeting, strict=True)
            yield f"({self._value('grad_output', (*batch, copy, *cell))}) * ({self._value('weight', (copy, 0, *taps))})"


def _windows_over(axis: Axis, position: int) -> list[tuple[int, int]]:
    """Each window that holds an input position, with the tap that lands on it."""
    offsets = ((position + axis.before - tap * axis.dilation, tap) for tap in range(axis.kernel))
    return [
        (at // axis.stride, tap) for at, tap in offsets if at % axis.stride == 0 and 0 <= at < axis.out * axis.stride
    ]


def _first(terms: Iterator[str]) -> Iterator[str]:
    shown = list(itertools.islice(terms, MOST_TERMS)) or ["(none)"]
    yield from (f"  {term}" for term in [*shown, *(["..."] if next(terms, None) else [])])


_EXPLANATIONS: dict[type[Call], Callable[[_Explainer, str, Place], Iterator[str]]] = {
    MaxPool: _Explainer.pool,
    MaxPoolBackward: _Explainer.pool_backward,
    MaxUnpool: _Explainer.unpool,
    MaxUnpoolBackward: _Explainer.unpool_backward,
    DepthwiseConv: _Explainer.conv,
    DepthwiseConvBackward: _Explainer.conv_backward,
}


def explain(problem: Problem, tensors: Arrays, name: str, at: Place) -> list[str]:
    """`tensors` holds the inputs and the right results. By default, an element's window is shown."""
    explanation = _EXPLANATIONS.get(problem.definition, _Explainer.window)
    return list(explanation(_Explainer(problem, tensors), name, at))
