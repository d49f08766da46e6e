"""This module reads pieces from a graph's inputs, and writes their results into its outputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opserve_core.arrays.specs import TensorSpec
from opserve_core.arrays.stored import read_box, spec_of, write_box
from opserve_core.geometry.boxes import Box, slices_of
from opserve_core.operators.problem import is_parameter

from . import sizing
from .pieces import Arrays, Assembler, Piece


class Storage:
    """A storage holds the arrays of one run. Any thread may read from it, but only one may write."""

    def __init__(self, sources: Mapping[str, Any], specs: Mapping[str, TensorSpec], targets: Mapping[str, Any]) -> None:
        """Make a new array for each of the outputs in `specs` that has none among the `targets`."""
        self._sources = sources
        self._results = {
            name: targets[name] if name in targets else np.ndarray(spec.shape, spec.dtype, strides=spec.byte_strides)
            for name, spec in specs.items()
        }
        self._assembler = Assembler()
        self._sums = {name: np.zeros(spec.shape) for name, spec in specs.items() if is_parameter(name)}

    def read(self, name: str, box: Box) -> NDArray[Any]:
        source = self._sources[name]
        # What could not be cut small may not fit in memory either, so it is read where it lies.
        return read_box(source, name, slices_of(box), spec_of(source).dtype, most_copied_bytes=2 * sizing.PIECE_BYTES)

    def write(self, piece: Piece, results: Arrays) -> None:
        if not (results := self._assembler.add(piece, results)):
            return
        for name, box in piece.writes.items():
            if name in self._sums:
                with np.errstate(invalid="ignore"):
                    self._sums[name][slices_of(box)] += results[name].astype(np.float64)
            else:
                write_box(self._results[name], slices_of(box), results[name])

    def finish(self) -> dict[str, Any]:
        """Return the outputs, once every piece has been written."""
        for name, total in self._sums.items():
            with np.errstate(over="ignore"):
                self._results[name][...] = total.astype(self._results[name].dtype)
        return self._results
