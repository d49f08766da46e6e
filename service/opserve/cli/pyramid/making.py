"""The work of `opserve pyramid`, from its flags to its result."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import typer

from opserve_core.arrays.stored import chunk_shape, read_box, spec_of
from opserve_core.geometry.boxes import Box, slices_of
from opserve_core.tables import table
from opserve_kernels import ArgumentError, DeviceLostError, TensorSpec

from ..files import blaming
from ..progress import progress_bars
from ..tensors import load_tensors
from ..usage import Mistake, note
from ..values import parse_number
from .axes import in_ome_order
from .cascade import Cells, fill_levels
from .chunk_writer import ChunkWriter
from .levels import MOST_BOX_BYTES, Level, all_levels, cuts_for
from .output import PyramidOutput
from .pooling import operator_for, pooling


class _Input:
    """The input, with its axes in OME-Zarr's order."""

    def __init__(self, flags: Mapping[str, Any]) -> None:
        # Any `axes` keeps the file's own from being arranged for one operator.
        as_in_file = {**flags, "data_format": None, "axes": "-1"}
        tensors, arrangement = load_tensors(operator_for(flags["method"], 1), ["input"], as_in_file)
        self._array = tensors["input"]
        nodata: Any = arrangement.nodata if flags["nodata"] is None else parse_number(flags["nodata"])
        with blaming(f"--input {flags['input']}"):
            self._order, description = in_ome_order(arrangement.description, self._array.shape, flags["data_format"])
        self.description = description._replace(nodata=nodata)
        self.spec = TensorSpec([self._array.shape[at] for at in self._order], spec_of(self._array).dtype)
        self.spatial_axes = [at for at, letter in enumerate(description.axes or "") if letter in "ZYX"]
        file_chunk = chunk_shape(self._array) or [1] * len(self._order)
        self.chunk = [file_chunk[at] for at in self._order]

    def read(self, box: Box) -> Cells:
        in_file = slices_of(tuple(box[at] for at in np.argsort(self._order)))
        cells = read_box(self._array, "input", in_file, self.spec.dtype, most_copied_bytes=MOST_BOX_BYTES)
        return np.ascontiguousarray(cells.transpose(self._order))


def _chosen_levels(input: _Input, chunk: Sequence[int], count: int | None) -> list[Level]:
    levels = list(all_levels(input.spec.shape, [input.description.spacing(at).size for at in input.spatial_axes]))
    if count is None:
        count = 1 + sum(any(level.shape[at] > chunk[at] for at in input.spatial_axes) for level in levels)
    if count > len(levels):
        raise Mistake(f"--levels {count}: {list(input.spec.shape)} is down to one cell after {len(levels)} levels")
    return levels[:count]


def _write_levels(output: PyramidOutput, input: _Input, flags: Mapping[str, Any]) -> list[Level]:
    dtype = input.spec.dtype
    cuts = cuts_for(input.spec.shape, input.spatial_axes, input.chunk, dtype.itemsize)
    levels = _chosen_levels(input, cuts.chunk, flags["levels"] or output.label_levels or None)
    written_bytes, total_bytes = 0, sum(math.prod(level.shape) for level in levels) * dtype.itemsize

    def store(number: int, box: Box, cells: Cells) -> None:
        nonlocal written_bytes
        writer.write(folders[number], box, cells)
        written_bytes += cells.nbytes
        report("written", written_bytes, total_bytes)

    with pooling(input.spec, input.spatial_axes, input.description.nodata, flags) as pool:
        folders = output.create_levels(levels, dtype, cuts.chunk, input.description)
        with progress_bars("written") as report, ChunkWriter(cuts.chunk, output.blamed).writing() as writer:
            fill_levels(levels, cuts.box, input.read, pool, store)
    return levels


def make_pyramid(flags: Mapping[str, Any]) -> None:
    output = PyramidOutput(flags["output"], flags["input"], flags["overwrite"])
    with output.drafting():
        input = _Input(flags)
        try:
            levels = _write_levels(output, input, flags)
        except (ArgumentError, DeviceLostError) as error:
            raise Mistake(str(error)) from None
        output.finish({}, input.description)
    if output.label_levels and flags["method"] == "mean":
        note("a mean of labels makes up new ones; give --method mode.")
    output.say_what_is_dropped(input.description)
    name = output.text.rstrip("/")
    rows = [(f"{name}/{number}", input.spec.dtype, list(level.shape)) for number, level in enumerate(levels)]
    typer.echo("\n".join(table(rows)))
