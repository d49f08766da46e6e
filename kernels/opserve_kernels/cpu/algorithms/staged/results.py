"""This module writes one unit's results.

Whole vectors go straight to outputs whose elements adjoin, and others go through scratch memory.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ...jit.code import Value
from ...jit.elements import Element
from ...windows import address_at
from .stage import Stage


class Lanes(NamedTuple):
    """`Lanes` says which windows along a row make one vector."""

    width: int
    channels: int
    stride: int  # This is 0 if it is too large for a shuffle, so that a vector has the channels of one window.

    @property
    def elements(self) -> int:
        """Return how many of its lanes are results."""
        return self.width if self.stride == 1 else (self.width // self.channels if self.stride else 1) * self.channels

    @property
    def spanned(self) -> int:
        """Return the number of staged elements among which its windows start."""
        return self.width * max(1, self.stride)

    def picked(self, spanned: Value) -> Value:
        if self.stride <= 1:
            return spanned
        return spanned.pick(
            lane // self.channels * self.channels * self.stride + lane % self.channels for lane in range(self.width)
        )


ONE_LANE = Lanes(width=1, channels=1, stride=1)


class _Rows(NamedTuple):
    """`_Rows` says where a unit's results lie.

    The steps count the elements to the next slice, row, and element of a row.
    """

    start: Value
    steps: Sequence[Value]

    def address(self, place: Sequence[Value], element: Element) -> Value:
        return self.start + address_at(place[0].code.integer(0), self.steps, place) * element.size


class Results:
    def __init__(self, stage: Stage, lanes: Lanes) -> None:
        code, variant, sizes = stage.code, stage.variant, stage.sizes
        self._stage, self._lanes, self._row_length = stage, lanes, stage.outputs[2] * variant.channels
        self.element = stage.element if variant.converts_to is None else Element(code, variant.converts_to)
        outputs = [(self.element, stage.target, sizes.target, variant.spacings.target)]
        if variant.index_dtype:
            outputs.append(
                (Element(code, variant.index_dtype), stage.indices_or_filters, sizes.indices, variant.spacings.indices)
            )
        suits = lanes == ONE_LANE or (lanes.elements == lanes.width and all(output[3] for output in outputs))
        self.is_direct = (self._row_length >= lanes.width) & int(suits)
        self._outputs = []
        for element, tensor, strides, spacing in outputs:
            start = tensor + address_at(code.integer(0), strides, [*stage.plane, *stage.first]) * element.size
            real = _Rows(start, [*strides[3:5], code.integer(1) if spacing else strides[5]])
            scratch = [stage.claim(sizes.results[0] * element.size), *sizes.results[1:], code.integer(1)]
            start, *steps = map(self.is_direct.select, [real.start, *real.steps], scratch)
            self._outputs.append((element, spacing, real, _Rows(start, steps)))

    @contextmanager
    def along_a_row(self, vectors: int = 1) -> Iterator[list[Value]]:
        """Yield the offsets of so many vectors at a time. A direct row's last ones step back, and need no mask."""
        elements = self._lanes.elements
        last = self.is_direct.select(self._row_length - elements, 2**62)
        with self._stage.code.loop(0, self._row_length, vectors * elements) as first:
            yield [(first + vector * elements).min(last) for vector in range(vectors)]

    def prefetch(self, place: Sequence[Value]) -> None:
        """Fetch the memory in which the results at this place will be kept."""
        element, _, _, rows = self._outputs[0]
        element.code.prefetch(rows.address(place, element), write=True)

    def keep(self, place: Sequence[Value], *results: Value, fetches_ahead: bool = True) -> None:
        """Store results, as they are in memory, and then any indices, at a slice, row and offset within the unit."""
        for (element, _, _, rows), result in zip(self._outputs, results, strict=False):
            address, ahead = rows.address(place, element), rows.steps[1] * self._stage.variant.rows_at_once
            if fetches_ahead and self._lanes != ONE_LANE:
                element.code.prefetch(address + ahead * element.size, write=True)
            element.code.store(address, result.resized(element.stored))

    def write_the_rest(self) -> None:
        code, outputs, width = self._stage.code, self._stage.outputs, self._lanes.width
        if width == 1:
            return
        with (
            code.when(~self.is_direct),
            code.loop(0, outputs[0]) as z,
            code.loop(0, outputs[1]) as y,
            code.loop(0, self._row_length, width) as offset,
        ):
            mask, place = code.first_lanes(self._row_length - offset, width), [z, y, offset]
            for element, spacing, real, kept in self._outputs:
                results = code.load(kept.address(place, element), element.stored, width)
                element.write(real.address(place, element), mask, spacing, real.steps[2] * element.size, results)
