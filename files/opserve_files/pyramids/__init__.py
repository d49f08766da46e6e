"""This package makes an OME-Zarr pyramid, from one reading of its input."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from opserve_core.arguments import integer
from opserve_core.arrays.dtypes import BFLOAT16, BOOL
from opserve_core.arrays.stored import chunk_shape
from opserve_core.devices import Device
from opserve_core.errors import ArgumentError, shown, suggestion
from opserve_core.graph import Graph, Step
from opserve_core.operators import OPERATORS

from .. import formats, palettes
from ..addresses import Address
from ..description import Source
from ..errors import FileError
from ..formats.zarr import Zarr, ome, spacings_by_level
from ..formats.zarr.groups import SIGNATURE, zarr
from ..graphs import with_nodata
from ..interrupts import uninterrupted
from ..overviews import METHODS
from ..replacing import Changes
from ..running import Progress, Writing, Written, writing
from . import axes
from .chunk_writer import array_options
from .filling import Pool, fill
from .labels import LabelledImage, add_to_list
from .levels import Cuts, Level, all_levels, cuts_for


class _PyramidOutput(Zarr):
    labelled: LabelledImage | None = None

    def check_place(self) -> None:
        super().check_place()
        if self.zarr_format != 3:
            raise ValueError("OME-Zarr 0.5 is Zarr 3, which a Zarr 2 group cannot hold")
        self.labelled = LabelledImage.around(self.path)

    def list_in_group(self, changes: Changes) -> None:
        if self.labelled:
            add_to_list(self.path, changes)


def make_pyramid(
    input: Address,
    output: Address,
    *,
    method: str | None,
    count: int | None,
    ops: Any,
    overwrite: bool,
    nodata: Any = None,
    data_format: str | None = None,
    device: Device = None,
    progress: Progress | None = None,
) -> Written:
    """Write an input's pyramid of `count` levels, and replace the output only by a complete new one."""
    if method is not None and (method := str(method).lower()) not in METHODS:
        raise ArgumentError(f"method {shown(method)} is unknown; {suggestion(method, METHODS)}", "method")
    count = None if count is None else integer(count, "levels", 1, 2**31)
    if formats.format_named_by(output) is not Zarr:
        raise FileError(f"{output}: a pyramid is OME-Zarr, so end the name with .ome.zarr", "output")
    with output.errors():
        target = _PyramidOutput(output)
    with writing(target, overwrite) as started:
        with contextlib.ExitStack() as resources:
            source = formats.read(input, resources, started.scratch)
            started.check_nothing_is_lost([source.path])
            is_labels = target.labelled is not None or source.description.is_labels or source.image.dtype == BOOL
            method = method or ("mode" if is_labels else "mean")
            with input.errors():
                notes = [] if data_format or target.labelled else axes.note_on_reading(source.image)
                source = _prepared(source, method, nodata, data_format, target.labelled)
            cuts, levels = _cuts_and_levels(source, count, target.labelled)
            folders = _create_levels(started, source, levels, cuts, target.labelled)
            fill(source.image, levels, cuts, folders, Pool(source.image, method, ops, device), started, progress)
            dtype, target.lost = source.image.stored.dtype, ome.lost_in_image(source.description)
            del source  # Windows replaces no file that is open.
        started.commit()
    if target.labelled and method == "mean":
        notes.append("a mean of labels makes up new ones; give --method mode.")
    arrays = [(f"{output.text.rstrip('/')}/{number}", dtype, level.shape) for number, level in enumerate(levels)]
    return Written(arrays, [*notes, *started.notes])


def _prepared(
    source: Source, method: str, nodata: Any, data_format: str | None, labelled: LabelledImage | None
) -> Source:
    """Return the input as the pyramid's first level."""
    source = with_nodata(source, nodata)
    if labelled is None:
        options = {"data_format": data_format, "nodata": nodata}
        step = Step("", OPERATORS[f"{METHODS[method]}2d"], {"input": "input"}, options)
        source, graph = palettes.for_graph(source, Graph([step]))
        source = axes.with_data_format(source, graph.steps[0].options["data_format"])
    elif data_format:
        source = axes.with_data_format(source, data_format)
    if source.image.dtype == BFLOAT16:
        raise ValueError("Zarr has no bfloat16; save the input as float32")
    if source.image.dtype == BOOL and method == "mean":
        raise ValueError("a mean of bool is no bool; for masks and labels give --method mode, or save them as floats")
    source = axes.in_ome_order(source)
    if labelled is None:
        return source
    # Labels lie where their image does, and their indices are what counts.
    description = replace(source.description, spacings={}, crs=None, colours=None, channels=())
    return source._replace(image=labelled.fit(source.image), description=description)


def _cuts_and_levels(source: Source, count: int | None, labelled: LabelledImage | None) -> tuple[Cuts, list[Level]]:
    image, shape = source.image, source.image.shape
    spatial_axes = [at for at, letter in enumerate(image.axes or "") if letter in "ZYX"]
    input_chunk = list(chunk_shape(image.cells) or [1] * len(shape))
    if image.alpha:  # A box must have its pixels' alpha.
        input_chunk[image.alpha.axis] = shape[image.alpha.axis]
    cuts = cuts_for(shape, spatial_axes, input_chunk, image.dtype.itemsize)
    if labelled:
        if count not in (None, len(labelled.shapes)):
            raise ArgumentError(
                f"labels need as many levels as their image, {len(labelled.shapes)}; leave out --levels", "levels"
            )
        try:
            return cuts, labelled.levels(shape)
        except ValueError as error:
            raise ArgumentError(f"the labels cannot be added: {error}", "output") from None
    levels = list(all_levels(shape, [source.description.spacing(at).size for at in spatial_axes]))
    if count is None:
        count = 1 + sum(any(level.shape[at] > cuts.chunk[at] for at in spatial_axes) for level in levels)
    if count > len(levels):
        raise ArgumentError(f"--levels {count}: {list(shape)} is down to one cell after {len(levels)} levels", "levels")
    return cuts, levels[:count]


def _create_levels(
    started: Writing, source: Source, levels: Sequence[Level], cuts: Cuts, labelled: LabelledImage | None
) -> list[Path]:
    """Make the group with its empty arrays, and return their folders."""
    image, description, letters = source.image, source.description, source.image.axes or ""
    paths = [str(number) for number in range(len(levels))]
    if labelled:
        pyramid = labelled.pyramid_for_labels()
    else:
        first = [description.spacing(at) for at in range(len(letters))]
        spacings = spacings_by_level(first, [level.steps for level in levels[1:]])
        pyramid = ome.Levels(letters, image.names or (), spacings, paths).pyramid()
    channel_count = image.shape[letters.index("C")] if "C" in letters else 1
    attributes = ome.group_attributes(
        pyramid, description, image.dtype, image.stored.nodata, channel_count, is_label_of_image=bool(labelled)
    )
    with started.output.address.errors(), uninterrupted():
        group = zarr().create_group(started.new, attributes=attributes)
        for path, level in zip(paths, levels, strict=True):
            naming = {"dimension_names": image.names, "attributes": SIGNATURE}
            group.create_array(path, shape=level.shape, dtype=image.dtype, **naming, **array_options(cuts.chunk))
    return [started.new / path for path in paths]
